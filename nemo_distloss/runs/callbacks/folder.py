"""Ties a run to its ``out_dir``: it locks the folder, and sends output and loggers there."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers import WandbLogger
from nemo import lightning as nl
from nemo.utils import AppState

from nemo_distloss import _console
from nemo_distloss._storable import storable
from nemo_distloss.runs.store import lock


def out_dir() -> Path:
    return Path(AppState().log_dir)


def _leave(trainer: nl.Trainer, failed: bool) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger) and logger._experiment is not None:
            logger.experiment.finish(int(failed))  # Lightning leaves this to the exit, which a launcher cuts short
    lock.release()
    if failed:
        _console.restore()  # so that the traceback is seen


@contextmanager
def leaving_on_error(trainer: nl.Trainer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        _leave(trainer, failed=True)
        raise


class _Leaving(pl.Callback):
    def teardown(self, trainer: nl.Trainer, *_: object, **__: object) -> None:
        _leave(trainer, failed=False)

    def on_exception(self, trainer: nl.Trainer, *_: object) -> None:
        _leave(trainer, failed=True)


def _connect(logger: WandbLogger) -> None:
    import wandb

    try:
        logger.experiment  # noqa: B018  (the first use starts its run)
    except wandb.Error as error:
        raise ValueError(f"trainer.wandb: {str(error).splitlines()[0]} (WANDB_MODE=offline needs no account)") from None


@storable
class RunFolder(nl.NeMoLogger):
    """From here on, what NeMo and Megatron print goes to ``logs/``."""

    def setup(self, trainer: nl.Trainer, *args: Any, **kwargs: Any) -> AppState:
        folder = Path(self.explicit_log_dir)
        if trainer.global_rank == 0:
            lock.acquire(folder)
        _console.divert(folder / "logs" / f"rank-{trainer.global_rank}.log")
        atexit.register(_console.restore)
        trainer.callbacks.append(_Leaving())
        with leaving_on_error(trainer):
            state = super().setup(trainer, *args, **kwargs)
            if self.wandb is not None and trainer.global_rank == 0:
                _connect(self.wandb)
        return state

    def _setup_file_logging(self, log_dir: Path) -> None:
        """NeMo's own log files would only repeat ours."""

    def _setup_files_to_move(self, log_dir: Path, app_state: AppState) -> None:
        app_state.files_to_move = []
        app_state.files_to_copy = self.files_to_copy  # NeMo would move the metrics aside
