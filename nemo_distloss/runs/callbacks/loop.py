"""Lightning's loops, made to stop at a checkpoint when asked to, and to make up for what a kill has cut off.

Lightning's own answer to SIGTERM saves nothing. NeMo's ``PreemptionCallback`` hears only the first rank. Both exit
with 0, which a scheduler takes for a finished run.
"""

import os
import signal
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.loops import _FitLoop
from nemo import lightning as nl
from nemo.lightning.pytorch.trainer import NoValOnRestartTrainingLoop

from nemo_distloss import _console
from nemo_distloss.nemo.instances import change_sampled_loaders
from nemo_distloss.runs.callbacks.folder import out_dir
from nemo_distloss.runs.callbacks.saving import save_now
from nemo_distloss.runs.callbacks.workers import with_shielded_workers
from nemo_distloss.runs.store.checkpoints import validation_losses


def die_at_signals(trainer: nl.Trainer) -> None:
    """For when there is nothing to save. Lightning's handler may have taken one already."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if trainer.received_sigterm:
        signal.raise_signal(signal.SIGTERM)


class _Steps(NoValOnRestartTrainingLoop):
    received = 0  # the signal

    def listen(self, number: int, _: object) -> None:
        """A scheduler may send SIGTERM more than once, so only a second Ctrl-C stops at once."""
        if not self.received and _console.is_first_rank():
            with suppress(OSError):  # print is not safe in a handler
                os.write(_console.terminal().fileno(), b"\nStopping at a checkpoint. Ctrl-C now stops at once.\n")
        self.received = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _stop_if_asked(self) -> None:
        """Any rank's signal stops them all, after the same step."""
        trainer = self.trainer
        number = torch.tensor(self.received, device=trainer.strategy.root_device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        if number and trainer.global_step < trainer.max_steps:
            save_now(trainer)
            _console.say(f"Interrupted, and saved after {trainer.global_step} steps. The same command resumes the run.")
            trainer.strategy.barrier()
            raise SystemExit(128 + int(number))

    def on_advance_end(self, data_fetcher: Any) -> None:
        self._stop_if_asked()
        validates = self._should_check_val_fx(data_fetcher)
        super().on_advance_end(data_fetcher)
        if validates:
            self._stop_if_asked()


class _Fit(_FitLoop):
    epoch_loop: _Steps

    @property
    def skip(self) -> bool:
        """A run that was killed after its last checkpoint has no step left, but may not have been scored."""
        return False

    def setup_data(self) -> None:
        strategy: nl.MegatronStrategy = self.trainer.strategy
        change_sampled_loaders(strategy.data_sampler, with_shielded_workers)
        super().setup_data()

    def on_run_start(self) -> None:
        die_at_signals(self.trainer)
        super().on_run_start()
        if self._misses_a_validation():
            self._validate()
        self.epoch_loop._batches_that_stepped = self.trainer.global_step  # at which loggers show a validation
        for number in (signal.SIGINT, signal.SIGTERM):  # until Lightning's teardown restores the former handlers
            signal.signal(number, self.epoch_loop.listen)

    def _misses_a_validation(self) -> bool:
        trainer = self.trainer
        done = trainer.global_step
        is_due = done and trainer.enable_validation and (done % trainer.val_check_batch == 0 or done == self.max_steps)
        return bool(is_due) and trainer.strategy.broadcast(done - 1 not in validation_losses(out_dir()))

    def _validate(self) -> None:
        self.epoch_loop._batches_that_stepped = self.trainer.global_step - 1
        self.epoch_loop.val_loop.restarting = False
        self.trainer.validating = True
        self.epoch_loop.val_loop.run()
        self.trainer.training = True


def use_our_loops(trainer: nl.Trainer) -> None:
    loop = _Fit(trainer, trainer.min_epochs, trainer.max_epochs)
    loop.epoch_loop = _Steps(trainer, trainer.min_steps, trainer.max_steps)
    trainer.fit_loop = loop
