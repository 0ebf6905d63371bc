"""Composes and checks a run's config. Nothing here imports NeMo."""
