"""Makes sequences of different lengths into one micro-batch: as padded rows, or packed into one row."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.losses.batch import COMMON_FIELDS


def padded(rows: Sequence[np.ndarray], length: int, fill: float = 0) -> Tensor:
    table = np.full((len(rows), length), fill, np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)


def collate_sequences(
    columns: Mapping[str, Sequence[np.ndarray]], padded_length: Callable[[int], int], packed: bool
) -> dict[str, Tensor]:
    """``columns`` has each sequence's per-token fields. ``padded_length`` gives a length that can be split."""
    columns = {**columns, "padding_mask": [np.zeros_like(row) for row in columns["tokens"]]}
    lengths = torch.tensor([padded_length(len(row)) for row in columns["tokens"]])
    positions = torch.arange(int(lengths.max()))
    batch = {key: padded(rows, len(positions), COMMON_FIELDS[key].padding) for key, rows in columns.items()}
    batch["padding_mask"] = batch["padding_mask"].bool()
    if packed:
        batch = {key: rows[positions < lengths[:, None]][None] for key, rows in batch.items()}
        batch["cu_seqlens"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()[None]
    return batch


def collate_next_tokens(
    sequences: Sequence[tuple[np.ndarray, np.ndarray]], padded_length: Callable[[int], int], packed: bool
) -> dict[str, Tensor]:
    """A GPT's batch, from each sequence's ids and which of them are scored."""
    columns = {
        "tokens": [ids[:-1] for ids, _ in sequences],
        "labels": [ids[1:] for ids, _ in sequences],
        "loss_mask": [scored[1:] for _, scored in sequences],
        "position_ids": [np.arange(len(ids) - 1) for ids, _ in sequences],
    }
    return collate_sequences(columns, padded_length, packed)
