"""Completes the last validation batch with filler, because NeMo's sampler drops a partial one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from nemo.lightning import MegatronStrategy
from nemo.lightning.data import WrappedDataLoader
from torch.utils.data import Dataset

from nemo_distloss._numbers import round_up
from nemo_distloss.losses import Field, Loss
from nemo_distloss.losses.batch import COMMON_FIELDS, Batch


class Completed(Dataset[tuple[Any, bool]]):
    """A dataset's samples, each with whether it is real, and repeats up to a multiple of ``batch_size``."""

    def __init__(self, dataset: Sequence[Any], batch_size: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size

    def __len__(self) -> int:
        return round_up(len(self.dataset), self.batch_size)

    def __getitem__(self, index: int) -> tuple[Any, bool]:
        return self.dataset[index % len(self.dataset)], index < len(self.dataset)


def _collate(
    collate: Callable[[list[Any]], Batch], fields: Mapping[str, Field], items: list[tuple[Any, bool]]
) -> Batch:
    batch = dict(collate([sample for sample, _ in items]))
    real = torch.tensor([is_real for _, is_real in items])
    mask = batch.get("loss_mask")
    share_a_row = mask is not None and len(mask) % len(real)  # packed, so only sample_mask can tell them apart
    for key, field in fields.items():
        values = batch.get(key)
        if values is not None and field.per != "batch" and not share_a_row and len(values) % len(real) == 0:
            batch[key] = values.clone()
            batch[key][~real.repeat_interleave(len(values) // len(real))] = field.padding
    return batch | {"sample_mask": real}


def completed(strategy: MegatronStrategy, loss: Loss, loader: WrappedDataLoader) -> WrappedDataLoader:
    """A validation loader over whole global batches. In filler, ``loss_mask`` and the loss's fields are padding."""
    if getattr(loader, "mode", None) != "validation":
        return loader
    fields = {"loss_mask": COMMON_FIELDS["loss_mask"], **loss.batch_fields}
    return WrappedDataLoader(
        mode=loader.mode,
        dataset=Completed(loader.dataset, strategy.data_sampler.global_batch_size),
        collate_fn=partial(_collate, loader.collate_fn, fields),
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
    )
