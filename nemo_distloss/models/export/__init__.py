"""Writes a run's model for transformers or peft."""
