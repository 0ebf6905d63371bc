"""Tokenizers, and the cache of tokens."""
