"""The files of a run's folder. Nothing here imports NeMo."""
