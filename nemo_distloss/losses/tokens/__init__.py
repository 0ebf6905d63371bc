"""The cross-entropy losses of language models."""
