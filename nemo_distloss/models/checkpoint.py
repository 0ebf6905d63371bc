"""Reads a Megatron distributed checkpoint, of any layout, in one process."""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

_EMBEDDINGS = "module.embedding.word_embeddings.weight"


def _index(weights: Path) -> dict[str, Any]:
    return dcp.FileSystemReader(weights).read_metadata().state_dict_metadata


def embedding_rows(weights: Path) -> int:
    """The vocabulary, with its padding."""
    if (entry := _index(weights).get(_EMBEDDINGS)) is None:
        raise ValueError(f"{weights} holds no word embeddings")
    return entry.size[0]


def read_checkpoint(weights: Path) -> dict[str, Tensor]:
    """The model's whole tensors, with the layers stacked along the first axis."""
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in _index(weights).items()
        if key.startswith("module.") and isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, checkpoint_id=weights, no_dist=True)
    return {key.removeprefix("module."): tensor for key, tensor in tensors.items()}
