"""Gives a trainer its number of steps once the data are known."""

import math

import lightning.pytorch as pl

from nemo_distloss._checks import SIZE_LIMIT

UNSET = -1  # Lightning's max_steps for no limit


def set_steps(trainer: pl.Trainer | None, epochs: float | None, steps_per_epoch: float) -> None:
    """A ``max_steps`` that NeMo-Run's own override has set stays."""
    if trainer is None or epochs is None or trainer.max_steps != UNSET:
        return
    steps = max(1, math.ceil(round(epochs * steps_per_epoch, 6)))
    if steps >= SIZE_LIMIT:
        raise ValueError(f"trainer.epochs = {epochs:g} makes {steps:,} steps, and the limit is {SIZE_LIMIT - 1:,}")
    trainer.fit_loop.epoch_loop.max_steps = steps
