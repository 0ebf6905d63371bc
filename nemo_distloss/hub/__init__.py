"""Weights to and from Hugging Face models. Internal."""
