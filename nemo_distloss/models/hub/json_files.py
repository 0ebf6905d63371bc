"""Reads the settings files of a model in a folder or on the hub, and writes those of an export."""

import json
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import HFValidationError

Json = dict[str, Any]


def read_json(name: str, file: str, kind: type = dict) -> Any:
    """``None`` if the model has no such file."""
    try:
        path = transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except HFValidationError:
        raise ValueError(f"{name} is no folder, and no name of a model on the hub") from None
    if path is None:
        return None
    problem = f"{path} is not a JSON {'object' if kind is dict else 'list'}"
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None
    if not isinstance(content, kind):
        raise ValueError(problem)
    return content


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")
