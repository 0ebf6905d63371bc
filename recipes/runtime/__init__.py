"""The callbacks and logger that the recipes run with. Checkpoints name these classes, so they do not move."""
