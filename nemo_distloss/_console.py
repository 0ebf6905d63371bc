"""The few lines that a person should see, apart from everything that NeMo and Megatron print."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

_logger = logging.getLogger("nemo_distloss")
_terminal: list[TextIO] = []  # while diverted: the real standard output and error


def _is_first_of_stage() -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    if state and state.model_parallel_is_initialized():
        return not state.get_tensor_and_data_parallel_group(with_context_parallel=True).rank()
    return is_first_rank()


def note(message: str) -> None:
    """Print a line from the library, on this rank. NeMo and Megatron would drop a log line of INFO."""
    with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and the run has yet to save
        print(message, file=terminal(), flush=True)


def warn(message: str, on_this_rank: bool = False) -> None:
    """Log a warning, once for a pipeline stage unless the caller has chosen the rank."""
    if on_this_rank or _is_first_of_stage():
        _logger.warning(message)
        if _terminal:
            note(message)


def terminal() -> TextIO:
    return _terminal[0] if _terminal else sys.stdout


def is_first_rank() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is None or not dist.is_initialized() or dist.get_rank() == 0


def say(message: str) -> None:
    """Print a line of a run's own, on the first rank."""
    if is_first_rank():
        note(message)


def progress(items: Any, title: str, **options: Any) -> Any:
    """A progress bar, which appears once the work has taken a moment. NeMo brings tqdm."""
    from tqdm import tqdm

    pace = 0.2 if terminal().isatty() else 10
    options = {"disable": not is_first_rank(), "mininterval": pace, "maxinterval": 60, "delay": 1} | options
    return tqdm(items, title, file=terminal(), leave=False, **options)


def divert(log: Path) -> None:
    """Send this process's output, and its children's, to ``log``."""
    log.parent.mkdir(parents=True, exist_ok=True)
    sys.stdout.flush()
    sys.stderr.flush()
    if not _terminal:
        _terminal.extend(os.fdopen(os.dup(descriptor), "w") for descriptor in (1, 2))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def restore() -> None:
    with suppress(OSError):  # the log's disk may be full, and that is yet to be said
        sys.stdout.flush()
        sys.stderr.flush()
    while _terminal:
        with suppress(BrokenPipeError), _terminal.pop() as stream:
            os.dup2(stream.fileno(), len(_terminal) + 1)


@contextmanager
def diverted(log: Path) -> Iterator[None]:
    """For importing NeMo or Megatron, which warn of each optional package that they miss."""
    divert(log)
    try:
        yield
    finally:
        restore()
