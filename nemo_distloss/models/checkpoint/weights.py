"""Reads a Megatron distributed checkpoint, of any layout, in one process. It must have been vetted."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

_EMBEDDINGS = "module.embedding.word_embeddings.weight"
ADAPTER_IN = ".adapter.linear_in.weight"
ADAPTER_OUT = ".adapter.linear_out.weight"


def _index(weights: Path) -> dict[str, Any]:
    return dcp.FileSystemReader(weights).read_metadata().state_dict_metadata


def embedding_rows(weights: Path) -> int:
    """The vocabulary, with its padding."""
    if (entry := _index(weights).get(_EMBEDDINGS)) is None:
        raise ValueError(f"{weights} holds no word embeddings")
    return entry.size[0]


def _merge_adapters(tensors: dict[str, Tensor], scale: float) -> None:
    for key in [key for key in tensors if key.endswith(ADAPTER_IN)]:
        layer = key.removesuffix(ADAPTER_IN)
        weight = tensors[f"{layer}.weight"]
        parts = weight, tensors.pop(layer + ADAPTER_OUT), tensors.pop(key)
        for base, up, down in zip(*parts, strict=True) if weight.dim() == 3 else [parts]:
            base.copy_(torch.addmm(base.float(), up.float(), down.float(), alpha=scale))


def read_checkpoint(weights: Path, lora_scale: float | None = None) -> dict[str, Tensor]:
    """The model's whole tensors, with the layers stacked along the first axis.

    With ``lora_scale``, which is alpha over the rank, LoRA's adapters are added into the weights that they adapt.
    """
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in _index(weights).items()
        if key.startswith("module.") and isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, checkpoint_id=weights, no_dist=True)
    if lora_scale is not None:
        _merge_adapters(tensors, lora_scale)
    return {key.removeprefix("module."): tensor for key, tensor in tensors.items()}
