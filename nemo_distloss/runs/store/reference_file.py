"""The file of DPO's reference log-probs. It imports no NeMo."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
from torch import Tensor

from nemo_distloss._files import write_whole

REFERENCE = "reference.safetensors"
_PARTS = ("prompt", "chosen", "rejected")


class StoredReference(NamedTuple):
    log_probs: Tensor
    origin: dict[str, str]  # the tokens and the weights that made them
    first_pair: Sequence[Tensor]  # its tokens, by which those weights are known again; format 1 has none


def _checksum(log_probs: Tensor) -> str:
    return hashlib.sha256(log_probs.contiguous().numpy().tobytes()).hexdigest()


def write_reference(path: Path, reference: StoredReference) -> None:
    tensors = {"log_probs": reference.log_probs, **dict(zip(_PARTS, reference.first_pair, strict=True))}
    write_whole(path, safetensors.torch.save(tensors, reference.origin | {"sha256": _checksum(reference.log_probs)}))


def read_reference(path: Path) -> StoredReference | None:
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            log_probs = file.get_tensor("log_probs")
            origin = dict(file.metadata() or {})
            first_pair = [file.get_tensor(name) for name in _PARTS if name in set(file.keys())]
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}): restore it, or start again in another out_dir") from None
    if origin.pop("sha256", None) not in (None, _checksum(log_probs)):
        raise ValueError(f"{path} is damaged (its checksum differs): restore it, or start again in another out_dir")
    return StoredReference(log_probs, origin, first_pair)
