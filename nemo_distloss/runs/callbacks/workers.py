"""Keeps a data loader's worker processes alive when a scheduler signals the whole job."""

import atexit
import multiprocessing
import signal
from typing import Any

from torch.utils.data import DataLoader


def _ignore_signals(_: int) -> None:
    """The rank needs this worker for the step that it finishes. It then ends the worker through the loader's queue."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _kill_remaining_workers() -> None:
    """Python is about to send them SIGTERM, and would wait for ever."""
    for child in multiprocessing.active_children():
        if child.daemon:
            child.kill()


def with_shielded_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    if loader.num_workers:
        loader.worker_init_fn = _ignore_signals
        atexit.unregister(_kill_remaining_workers)
        atexit.register(_kill_remaining_workers)
    return loader
