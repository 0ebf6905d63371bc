"""Reads a Hugging Face model, from the hub or from a folder."""
