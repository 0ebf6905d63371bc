"""What a run adds to the trainer."""
