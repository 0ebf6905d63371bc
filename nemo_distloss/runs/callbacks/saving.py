"""Writes a run's checkpoints, and removes those that are not kept."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import torch
from nemo import lightning as nl
from nemo.collections import llm
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from nemo_distloss._files import check_room
from nemo_distloss._storable import storable
from nemo_distloss.runs.store.checkpoints import surplus_checkpoints
from nemo_distloss.runs.store.files import HAS_SAVED


@contextmanager
def _shielding_new_processes() -> Iterator[None]:
    """Slurm signals every process of a job, and Megatron's writers must outlive that. They inherit this mask."""
    resource_tracker.ensure_running()  # which would lift the mask if it started later
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@storable
class Checkpoints(nl.ModelCheckpoint):
    """Keeps the last one, and the ``keep`` best by ``val_loss``.

    NeMo's own ranking writes a checkpoint only after its validation, writes the last one twice, and takes every
    folder that it finds for one of its own.
    """

    def __init__(self, keep: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.keep = keep

    def nemo_topk_check_previous_run(self) -> None:
        if self.monitor is not None:
            super().nemo_topk_check_previous_run()

    def on_train_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        self._last_global_step_saved = trainer.global_step
        super().on_train_start(trainer, pl_module)

    def on_train_batch_end(self, trainer: nl.Trainer, *args: Any) -> None:
        super().on_train_batch_end(trainer, *args)
        if trainer.global_step == trainer.max_steps:
            save_now(trainer)

    def on_validation_end(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        super().on_validation_end(trainer, pl_module)
        self._remove_surplus(trainer)

    def on_train_end(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        save_now(trainer)
        self._remove_surplus(trainer)

    def _monitor_candidates(self, trainer: nl.Trainer) -> dict[str, Tensor]:
        return super()._monitor_candidates(trainer) | {"step": torch.tensor(trainer.global_step - 1)}

    def _save_last_checkpoint(self, trainer: nl.Trainer, monitor_candidates: dict[str, Tensor]) -> None:
        try:
            with _shielding_new_processes():
                super()._save_last_checkpoint(trainer, monitor_candidates)
        except (RuntimeError, CheckpointException):
            check_room(Path(self.dirpath).parent)  # for a full disk, torch's writer says "unexpected pos"
            raise
        if trainer.is_global_zero:
            Path(self.dirpath).with_name(HAS_SAVED).touch()
        self._remove_surplus(trainer)

    def _should_remove_checkpoint(self, trainer: nl.Trainer, previous: str, current: str) -> bool:
        is_ours = self.filename == "{step}" and "-last" in Path(current).name
        return not is_ours and super()._should_remove_checkpoint(trainer, previous, current)

    def _remove_surplus(self, trainer: nl.Trainer) -> None:
        surplus = surplus_checkpoints(Path(self.dirpath).parent, self.keep) if trainer.is_global_zero else None
        for checkpoint in trainer.strategy.broadcast(surplus):
            self._remove_checkpoint(trainer, str(checkpoint), override_async=True)


def save_now(trainer: nl.Trainer) -> None:
    """Unless this step has been saved."""
    saver = trainer.checkpoint_callback
    if not saver._should_skip_saving_checkpoint(trainer):
        saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
