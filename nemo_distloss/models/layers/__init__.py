"""Layers, specs and LoRA that need no Transformer Engine."""
