"""Each recipe's samples. Nothing here imports NeMo."""
