"""Opens Megatron's ``.bin`` and ``.idx`` files. It imports no NeMo."""

import struct
from pathlib import Path

from megatron.core.datasets.indexed_dataset import IndexedDataset


def open_corpus(prefix: str) -> IndexedDataset:
    try:
        corpus = IndexedDataset(prefix)
    except (AssertionError, ValueError, KeyError, struct.error) as error:
        raise ValueError(f"{prefix}.idx is damaged, or {prefix}.bin is empty: {error}") from None
    needed = int(corpus.sequence_lengths.sum(dtype="int64")) * corpus.index.dtype_size
    if (size := Path(f"{prefix}.bin").stat().st_size) < needed:
        raise ValueError(f"{prefix}.bin is damaged: it has {size:,} bytes, and its index describes {needed:,}")
    return corpus
