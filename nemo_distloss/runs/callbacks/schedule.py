"""Lets a run that is resumed with another ``max_steps`` decay its learning rate to the new end."""

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss._storable import storable


@storable
class Stretch(pl.Callback, io.IOMixin):
    """NeMo restores the schedule's old end with the rest of its state, and would stay at ``min_lr`` from there."""

    def on_train_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        for config in trainer.lr_scheduler_configs:
            schedule = config.scheduler
            if trainer.global_step and schedule.max_steps != trainer.max_steps:
                schedule.decay_steps += trainer.max_steps - schedule.max_steps
                schedule.max_steps = trainer.max_steps
                schedule.last_epoch = trainer.global_step - 1
                schedule.step()
