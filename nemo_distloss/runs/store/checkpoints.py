"""Finds a run's checkpoints, and says which of them are kept. It imports no NeMo."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from nemo_distloss.runs.store import files


def step_of(checkpoint: Path) -> int:
    """The last step that it holds, counted from 0 like those of the metrics."""
    match = re.search(r"step=(\d+)", checkpoint.name)
    return int(match[1]) if match else 0


def _whole(paths: Iterable[Path]) -> list[Path]:
    """NeMo keeps a marker beside a checkpoint while it writes or removes it."""
    return sorted((path for path in paths if path.is_dir() and not Path(f"{path}-unfinished").exists()), key=step_of)


def own_checkpoints(run: Path) -> list[Path]:
    """Oldest first. A folder under any other name, such as a copy, is the user's."""
    return _whole(path for path in run.glob("checkpoints/*") if re.fullmatch(r"step=\d+-last", path.name))


def last_checkpoint(run: Path) -> Path | None:
    """The newest whole one, of ours or else under a name that NeMo was told to give."""
    found = own_checkpoints(run) or _whole(run.glob("checkpoints/*-last"))
    return found[-1] if found else None


def validation_losses(run: Path) -> dict[int, float]:
    return {int(row["step"]): row.get("val_loss", math.nan) for row in files.read_lines(run / files.VALIDATION)}


def _known_losses(run: Path) -> dict[int, float]:
    return {step: loss for step, loss in validation_losses(run).items() if not math.isnan(loss)}


def _best_first(run: Path) -> list[Path]:
    """Those without a ``val_loss`` come last. Among equals, the newer comes first."""
    losses = _known_losses(run)
    return sorted(own_checkpoints(run), key=lambda path: (losses.get(step_of(path), math.inf), -step_of(path)))


def surplus_checkpoints(run: Path, keep: int) -> list[Path]:
    """All but the last one and the ``keep`` best."""
    last = last_checkpoint(run)
    return [path for path in _best_first(run)[keep:] if path != last]


def _required_checkpoint(run: Path) -> Path:
    if (checkpoint := last_checkpoint(run)) is None:
        raise ValueError(f"the run in {run} has no whole checkpoint")
    return checkpoint


def _best_checkpoint(run: Path) -> Path:
    losses = _known_losses(run)
    kept = [path for path in _best_first(run) if step_of(path) in losses]
    if not kept:
        raise ValueError(f"no checkpoint in {run} has been validated, so none is the best")
    best = min(losses, key=losses.__getitem__)
    if losses[best] < losses[step_of(kept[0])]:
        raise ValueError(
            f"{run} was best at step {best}, which only trainer.keep_checkpoints would have kept. "
            f"The best that it still has is --checkpoint {step_of(kept[0])}."
        )
    return kept[0]


def _named_checkpoint(run: Path, which: str) -> Path:
    last = _required_checkpoint(run)
    if which == "last":
        return last
    if which == "best":
        return _best_checkpoint(run)
    kept = own_checkpoints(run)
    for path in kept:
        if which in (str(step_of(path)), f"step={step_of(path)}", path.name):
            return path
    steps = ", ".join(str(step_of(path)) for path in kept)
    raise ValueError(f"--checkpoint must be last, best or a step that {run} has kept ({steps}), got {which!r}")


def run_and_checkpoint(path: Path, which: str | None) -> tuple[Path, Path]:
    """``path`` is a run's ``out_dir``, or a checkpoint inside one."""
    path = path.expanduser()
    if path.absolute().parent.name != "checkpoints" or (path / files.RECORD).exists():
        files.read_record(path)
        return path, _named_checkpoint(path, (which or "last").strip().lower())
    if which is not None:
        raise ValueError(f"{path} is a checkpoint, so --checkpoint cannot choose another")
    if not _whole([path]):
        raise ValueError(f"there is no whole checkpoint {path}")
    return path.absolute().parents[1], path


def nemo_checkpoint(path: Path) -> Path | None:
    """``path`` if it is a NeMo checkpoint, or its last one if it is a run."""
    path = path.expanduser()
    if (path / "weights").is_dir():
        return path
    return _required_checkpoint(path) if (path / files.RECORD).exists() else last_checkpoint(path)


def run_of(checkpoint: Path) -> Path | None:
    """The ``out_dir`` that holds it, if it is in one."""
    run = checkpoint.resolve().parents[1]
    return run if (run / files.RECORD).exists() else None
