"""Model families, layers that need no Transformer Engine, LoRA, and weights to and from transformers. Internal."""
