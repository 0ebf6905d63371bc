"""The files of a run's ``out_dir``. It imports no NeMo."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nemo_distloss.upgrade import FORMAT, upgrade

RECORD = "run.json"
METRICS = "metrics.jsonl"
VALIDATION = "validation.jsonl"
HAS_SAVED = ".has-saved"  # tells a run that has lost its checkpoints from one that never had any
_REQUIRED: dict[str, Any] = {
    "format": int,
    "recipe": str,
    "model.class": str,
    "model.source": str | None,
    "model.position_embedding_type": str,
    **{
        f"model.{name}": int
        for name in ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "vocab_size")
    },
    "loss.class": str,
    "data.class": str,
    "trainer.lr": int | float,
}


def read_lines(path: Path) -> list[dict[str, float]]:
    """The objects of a JSONL file of ours, without a last line that was cut off."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, TypeError, KeyError):
            raise ValueError(f"{path} is damaged: line {number} is not the metrics of a step") from None
    return rows


def append_line(path: Path, row: dict[str, float]) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def _damage(record: object) -> str | None:
    for key, kind in _REQUIRED.items():
        value = record
        for name in key.split("."):
            value = value.get(name, ...) if isinstance(value, dict) else ...
        if not isinstance(value, kind):
            return f"{key} is {'missing' if value is ... else repr(value)}"
    return None


def read_record(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    if not path.is_file():
        raise ValueError(f"{folder} is not the out_dir of a run: it has no {RECORD}")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if isinstance(record, dict) and isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise ValueError(f"{folder} was written by a newer nemo-distloss, in format {record['format']}")
    if damage := _damage(record):
        raise ValueError(f"{path} is damaged: {damage}")
    return upgrade(record)


def started_run(folder: Path) -> dict[str, Any] | None:
    """The record of the run that has trained in this folder, if one has."""
    if not (read_lines(folder / METRICS) or any(folder.glob("checkpoints/*"))):
        return None
    if not (folder / RECORD).exists():
        raise ValueError(f"{folder} holds a run's files but no {RECORD}: restore that, or choose another out_dir")
    return read_record(folder)


def format_in(folder: Path) -> int:
    return (started_run(folder) or {}).get("format", FORMAT)


def check_same_run(
    folder: Path, stored: dict[str, Any], identity: dict[str, dict[str, Any]], passed_over: Collection[str]
) -> None:
    """Refuse a folder whose record is of another run. Keys that only one release records are passed over too."""
    differences = [
        f"{group}.{key} was {stored[group][key]!r} and is now {value!r}"
        if key != "content"
        else "the tokenised data differ"
        for group, values in json.loads(json.dumps(identity)).items()
        for key, value in values.items()
        if stored.get(group, {}).get(key, value) != value and key not in passed_over
    ]
    if differences:
        raise ValueError(f"{folder} holds a different run: {'; '.join(differences[:4])}. Choose another out_dir.")
