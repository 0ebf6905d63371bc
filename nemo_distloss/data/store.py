"""Token sequences on disk: written once, and memory-mapped by every rank."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

Notes = list[str]  # what the person should hear about their data, each time that it is used


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, about = folder, json.loads((folder / "about.json").read_text())
        self.digest: str = about["digest"]
        self.notes: Notes = about["notes"]
        self.offsets = np.memmap(folder / "offsets.bin", np.int64, "r")
        self.tokens = np.memmap(folder / "tokens.bin", np.int32, "r")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]].astype(np.int64)

    def __reduce__(self) -> Any:
        return Store, (self.folder,)  # a data worker maps the files again


def _write(folder: Path, sequences: Iterable[Sequence[int]], notes: Notes, source: str) -> None:
    digest, end = hashlib.sha256(), 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(np.int64(0).tobytes())
        for sequence in sequences:
            end += len(sequence)
            for file, content in ((tokens, np.asarray(sequence, np.int32)), (offsets, np.int64(end))):
                file.write(content.tobytes())
                digest.update(content.tobytes())
    if not end:
        raise ValueError(f"{source} holds no data")
    (folder / "about.json").write_text(json.dumps({"source": source, "digest": digest.hexdigest(), "notes": notes}))


def cached(cache: Path, key: Any, source: str, tokenise: Callable[[Notes], Iterable[Sequence[int]]]) -> Store:
    """The store for ``key``. The first process to ask builds it, and the others wait for that one."""
    folder = cache / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                partial, notes = folder.with_suffix(".partial"), Notes()
                partial.mkdir(exist_ok=True)
                try:
                    _write(partial, tokenise(notes), notes, source)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return Store(folder)
