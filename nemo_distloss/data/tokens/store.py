"""Token sequences on disk: written once, and memory-mapped by every rank."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from filelock import FileLock

from nemo_distloss._console import note
from nemo_distloss.data.tokens.findings import Chat, Findings
from nemo_distloss.distributed.collectives import gather_objects

Ids = np.ndarray | Iterator[np.ndarray]  # a sequence, whole or in parts
_FILES = ("tokens.bin", "offsets.bin")


def fingerprint(path: Path) -> str:
    """The size, and a hash of both ends: for tokens, which may be too many to read whole at each start."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(2**20)
        file.seek(max(0, size - 2**20))
        return f"{size}:{hashlib.sha256(start + file.read()).hexdigest()}"


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def digests(paths: Sequence[Path]) -> list[str]:
    """A hash of each file's whole content, for the key of a cache. Every rank calls it, and reads a share of them."""
    if not dist.is_initialized():
        return [_digest(path) for path in paths]
    ranks = dist.get_world_size()
    shares = gather_objects([_digest(path) for path in paths[dist.get_rank() :: ranks]], dist.group.WORLD)
    return [shares[index % ranks][index // ranks] for index in range(len(paths))]


class Store:
    def __init__(self, folder: Path) -> None:
        about = json.loads((folder / "about.json").read_text())
        self.folder = folder
        self.digest: str = about["digest"]
        self.notes: list[str] = about["notes"]
        self.chat: Chat = about["chat"]
        self.records: int = about["records"]
        self.cut_tokens: int = about["cut_tokens"]
        self.continuing = np.array(about["continuing"], np.int64)
        self.offsets = np.memmap(folder / "offsets.bin", np.int64, "r")
        self.tokens = np.memmap(folder / "tokens.bin", np.int32, "r")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]].astype(np.int64)

    def __reduce__(self) -> Any:
        return Store, (self.folder,)  # a data worker maps the files again


def _write(folder: Path, sequences: Iterable[Ids], findings: Findings, source: str) -> None:
    digest = hashlib.sha256()
    end = 0
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "offsets.bin").open("wb") as offsets:
        offsets.write(np.int64(0).tobytes())
        for sequence in sequences:
            for part in sequence if isinstance(sequence, Iterator) else [sequence]:
                content = np.ascontiguousarray(part, np.int32).data
                tokens.write(content)
                digest.update(content)
                end += len(part)
            offsets.write(np.int64(end).tobytes())
            digest.update(np.int64(end).tobytes())
        for file in (tokens, offsets):  # or a crash could leave holes in the middle
            file.flush()
            os.fsync(file.fileno())
    if not end:
        raise ValueError(f"{source} holds no data")
    about = {"source": source, "digest": digest.hexdigest(), **findings.stored()}
    (folder / "about.json").write_text(json.dumps(about | {"files": [fingerprint(folder / name) for name in _FILES]}))


def _is_whole(folder: Path) -> bool:
    try:
        return json.loads((folder / "about.json").read_bytes())["files"] == [
            fingerprint(folder / name) for name in _FILES
        ]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def cached(cache: Path, key: Any, source: str, sequences: Iterable[Ids], findings: Findings) -> Store:
    """The store for ``key``. The first process to ask draws the sequences, and the others wait for that one."""
    folder = cache / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]
    if not _is_whole(folder):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                if folder.exists():
                    note(f"The token cache {folder} is damaged, and is made again.")
                    shutil.rmtree(folder)
                partial = folder.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                try:
                    _write(partial, sequences, findings, source)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return Store(folder)
