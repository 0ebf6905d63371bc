"""The files of a run's ``out_dir``. It imports no NeMo."""

import json
import re
from pathlib import Path
from typing import Any

RECORD = "run.json"
METRICS = "metrics.jsonl"
VALIDATION = "validation.jsonl"
FORMAT = 2  # a run keeps the format that it was started in, and with it the rules for its tokens


def step_of(checkpoint: Path) -> int:
    """The last step that it holds, counted from 0 like those of the metrics."""
    match = re.search(r"step=(\d+)", checkpoint.name)
    return int(match[1]) if match else 0


def last_checkpoint(folder: Path) -> Path | None:
    """The newest whole one. NeMo keeps a marker beside a checkpoint while it writes or removes it."""
    whole = [path for path in folder.glob("checkpoints/*-last") if not Path(f"{path}-unfinished").exists()]
    return max(whole, key=step_of, default=None)


def required_checkpoint(folder: Path) -> Path:
    if (checkpoint := last_checkpoint(folder)) is None:
        raise ValueError(f"the run in {folder} has no whole checkpoint yet")
    return checkpoint


def nemo_checkpoint(path: Path) -> Path | None:
    """``path`` if it is a NeMo checkpoint, or its last one if it is a run."""
    path = path.expanduser()
    if (path / "weights").is_dir():
        return path
    return required_checkpoint(path) if (path / RECORD).exists() else last_checkpoint(path)


def write_whole(path: Path, content: str | bytes) -> None:
    """A process that is killed here leaves the old file or the new one."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    partial.replace(path)


def read_lines(path: Path) -> list[dict[str, float]]:
    """The objects of a JSONL file of ours, without a last line that was cut off."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def append_line(path: Path, row: dict[str, float]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise ValueError(f"{folder} is not the out_dir of a run: it has no {RECORD}")
    record = json.loads((folder / RECORD).read_text())
    if record["format"] > FORMAT:
        raise ValueError(f"{folder} was written by a newer nemo-distloss, in format {record['format']}")
    record["model"].setdefault("lora", None)
    return record


def started_run(folder: Path) -> dict[str, Any] | None:
    """The record of the run that has trained in this folder, if one has."""
    if not (read_lines(folder / METRICS) or any(folder.glob("checkpoints/*"))):
        return None
    if not (folder / RECORD).exists():
        raise ValueError(f"{folder} holds the files of some other run; choose another out_dir")
    return read_record(folder)


def format_in(folder: Path) -> int:
    return (started_run(folder) or {}).get("format", FORMAT)


def check_same_run(folder: Path, identity: dict[str, dict[str, Any]]) -> None:
    """Refuse a folder in which anything else has trained. Keys that only one release records are passed over."""
    if (stored := started_run(folder)) is None:
        return
    differences = [
        f"{group}.{key} was {stored[group][key]!r} and is now {value!r}"
        if key != "content"
        else "the tokenised data differ"
        for group, values in json.loads(json.dumps(identity)).items()
        for key, value in values.items()
        if stored.get(group, {}).get(key, value) != value
    ]
    if differences:
        raise ValueError(f"{folder} holds a different run: {'; '.join(differences[:4])}. Choose another out_dir.")
