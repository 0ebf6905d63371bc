"""One file for each family of models, which holds its record as ``FAMILY``."""
