"""One file for each recipe, which holds its record. ``factories`` offers them to NeMo."""
