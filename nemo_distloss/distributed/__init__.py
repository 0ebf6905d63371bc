"""Process groups, differentiable collectives and sequence layouts. Internal."""
