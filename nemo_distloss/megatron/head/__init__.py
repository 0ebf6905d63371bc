"""Puts our head on a Megatron model."""
