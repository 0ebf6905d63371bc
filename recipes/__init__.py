"""NeMo 2 recipes, built from the Hydra groups in ``configs``. The functions are in ``recipes.factories``."""
