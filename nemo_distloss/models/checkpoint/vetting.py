"""Looks through a checkpoint's weights before anything loads them, for damage and for code. It imports no Megatron.

torch and Megatron unpickle the index and all that is no tensor, and have no hook to restrict that. So each pickle is
first read here, in a way that can call nothing.
"""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

_DCP = "torch.distributed.checkpoint"
_INDEX_NAMES = {
    "collections": "OrderedDict defaultdict",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "torch": " ".join(["Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))]),
    f"{_DCP}.filesystem": "_StorageInfo",
    f"{_DCP}.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
    "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    f"{_DCP}.planner": "BytesIOWriteData SavePlan TensorWriteData WriteItem WriteItemType",
    "torch.serialization": "_get_layout",
}
# NeMo would unpickle the first, and load whichever checkpoint the second names.
_FOREIGN_FILES = ("modelopt_state", "adapter_metadata.json")


class Untrusted(ValueError):
    def __init__(self, place: Path, what: str) -> None:
        super().__init__(
            f"{place} holds {what}, which could run code and is refused. If you trust whoever made it, "
            "set model.trust_checkpoint=true (for export: --trust-checkpoint)."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A damaged file makes its parser raise nearly anything."""
    try:
        yield
    except Untrusted:
        raise
    except FileNotFoundError as error:
        raise ValueError(f"the checkpoint is damaged: {error.filename or path} is missing") from None
    except OSError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(f"the checkpoint is damaged: {path} cannot be read ({cause})") from None


class _StandIn:
    """Takes the place of whatever a pickle names, and only keeps its fields."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Locator(_StandIn):
    """For what says where bytes lie. Those that are vetted must be those that load, so it takes nothing but fields."""

    def __init__(self) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(**state)


class _Reader(pickle.Unpickler):
    def __init__(self, path: Path, content: bytes, trusted: bool = False) -> None:
        super().__init__(io.BytesIO(content))
        self.path = path
        self.trusted = trusted

    def find_class(self, module: str, name: str) -> type:
        if not (self.trusted or name in _INDEX_NAMES.get(module, "").split()):
            raise Untrusted(self.path, f"{module}.{name}")
        return _Locator if name in ("_StorageInfo", "MetadataIndex", "Metadata", "MCoreMetadata") else _StandIn


class Entry(NamedTuple):
    """What one ``torch.save`` wrote."""

    key: str
    is_tensor: bool
    file: Path
    offset: int
    length: int


def _entries(weights: Path, trusted: bool) -> Iterator[Entry]:
    path = weights / ".metadata"
    for index, place in _Reader(path, path.read_bytes(), trusted).load().storage_data.items():
        if getattr(place, "transform_descriptors", None):
            raise ValueError(f"{index.fqn} is stored through {place.transform_descriptors}")
        is_tensor = getattr(index, "offset", None) is not None
        yield Entry(index.fqn, is_tensor, weights / place.relative_path, int(place.offset), int(place.length))


def check_index(weights: Path, trusted: bool) -> list[Entry]:
    """The quick part, after which ``.metadata`` may be unpickled."""
    for name in _FOREIGN_FILES:
        if (weights / name).exists() and not trusted:
            raise Untrusted(weights, name)
    with reading(weights / "metadata.json"):
        backend = json.loads((weights / "metadata.json").read_bytes())["sharded_backend"]
    if backend != "torch_dist":
        if trusted:
            return []
        raise Untrusted(weights, f"Megatron's format {backend!r}")
    with reading(weights / ".metadata"):
        entries = sorted(_entries(weights, trusted), key=lambda entry: (entry.file, entry.offset))
    for file, end in {entry.file: entry.offset + entry.length for entry in entries}.items():
        with reading(file):
            if (size := file.stat().st_size) < end:
                raise EOFError(f"it has {size:,} of its {end:,} bytes")
    with reading(weights / "common.pt"):
        if not zipfile.is_zipfile(io.BytesIO((weights / "common.pt").read_bytes())):
            check_common(weights, trusted)
    return entries


def _check_sums(content: bytes) -> None:
    """torch writes them, and does not check them."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise ValueError("a checksum differs")


def _check_saved(path: Path, content: bytes, is_extra_state: bool = False) -> None:
    known = io.BytesIO in torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([] if known else [io.BytesIO]):
            value = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            raise Untrusted(path, name[1]) from None
        _Reader(path, content).load()  # which names what a bare pickle calls
        raise ValueError("it is not what torch.save writes") from None
    _check_nested(path, value, is_extra_state)


def _check_nested(path: Path, value: object, is_extra_state: bool) -> None:
    """Transformer Engine unpickles the bytes of a layer's extra state in turn."""
    if isinstance(value, dict):
        for key, inner in value.items():
            _check_nested(path, inner, is_extra_state or "_extra_state" in str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            _check_nested(path, inner, is_extra_state)
    elif isinstance(value, io.BytesIO):
        _check_saved(path, value.getvalue())
    elif is_extra_state and isinstance(value, torch.Tensor) and value.numel():
        _Reader(path, value.contiguous().flatten().view(torch.uint8).numpy().tobytes()).load()


def check_entries(entries: Iterable[Entry], trusted: bool) -> None:
    """The part that reads every byte, and that ranks can share. torch loads a tensor without running code."""
    for entry in entries:
        with reading(entry.file), entry.file.open("rb") as file:
            file.seek(entry.offset)
            content = file.read(entry.length)
            if not (entry.is_tensor or trusted):
                _check_saved(entry.file, content, "_extra_state" in entry.key)
            _check_sums(content)


def check_common(weights: Path, trusted: bool) -> None:
    """Megatron's import has told torch which of its classes are safe here."""
    with reading(weights / "common.pt"):
        content = (weights / "common.pt").read_bytes()
        if not trusted:
            _check_saved(weights / "common.pt", content)
        _check_sums(content)


def check_model_weights(weights: Path, trusted: bool) -> None:
    """All that one process reads to get the model's tensors."""
    entries = check_index(weights, trusted)
    check_entries((entry for entry in entries if entry.is_tensor and entry.key.startswith("module.")), trusted)
