"""Completes the last validation batch with filler, because NeMo's sampler drops a partial one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from nemo.lightning.data import WrappedDataLoader
from torch.utils.data import Dataset

from nemo_distloss._numbers import round_up


class Completed(Dataset[tuple[Any, bool]]):
    """A dataset's samples, each with whether it is real, and repeats up to a multiple of ``batch_size``."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size

    def __len__(self) -> int:
        return round_up(len(self.dataset), self.batch_size)

    def __getitem__(self, index: int) -> tuple[Any, bool]:
        return self.dataset[index % len(self.dataset)], index < len(self.dataset)


def _collate(collate: Callable[[list[Any]], Any], items: list[tuple[Any, bool]]) -> dict[str, Any]:
    batch, real = dict(collate([sample for sample, _ in items])), torch.tensor([real for _, real in items])
    mask = batch.get("loss_mask")
    if mask is not None and len(mask) % len(real) == 0:  # otherwise the samples share a packed row
        batch["loss_mask"] = mask * real.repeat_interleave(len(mask) // len(real))[:, None]
    return batch | {"sample_mask": real}


def completed(loader: Any, global_batch_size: int) -> Any:
    """``loader`` over whole global batches. Filler has a zero ``loss_mask`` and a false ``sample_mask``."""
    return WrappedDataLoader(
        mode=loader.mode,
        dataset=Completed(loader.dataset, global_batch_size),
        collate_fn=partial(_collate, loader.collate_fn),
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
    )
