"""Reads and vets a NeMo checkpoint."""
