"""The row ops, each of which reduces a row of logits to a few differentiable numbers."""
