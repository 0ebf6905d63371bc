"""Hydra config groups. This file lets Hydra find them inside an installed package."""
