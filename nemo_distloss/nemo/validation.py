"""Completes a last, partial batch with filler, because NeMo would drop it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from nemo.lightning import MegatronDataSampler, Trainer
from nemo.lightning.data import WrappedDataLoader
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from nemo_distloss._numbers import round_up
from nemo_distloss.losses import Loss
from nemo_distloss.losses.batch import COMMON_FIELDS, Batch, required


class Completed(Dataset[tuple[Any, bool]]):
    """A dataset's samples, each with whether it is real, and repeats up to a multiple of ``batch_size``."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        self.dataset = dataset
        self.batch_size = batch_size

    def __len__(self) -> int:
        return round_up(len(self.dataset), self.batch_size)

    def __getitem__(self, index: int) -> tuple[Any, bool]:
        return self.dataset[index % len(self.dataset)], index < len(self.dataset)


def _counted_labels(batch: Batch) -> Tensor:
    return required(batch, "labels")[batch["loss_mask"] != 0]


def _mask_without_filler(batch: Batch, of_real_samples: Batch | None) -> Tensor:
    """For samples that share a row. Filler comes last, so the unmasked tokens begin with the real samples'."""
    mask = batch["loss_mask"]
    if of_real_samples is None:
        return torch.zeros_like(mask)
    labels = _counted_labels(of_real_samples)
    if not torch.equal(labels, _counted_labels(batch)[: len(labels)]):
        raise ValueError(
            "the filler of the last validation batch cannot be found in its packed row, because the collate function "
            "does not keep the samples' order. Give DistLoss val_drop_last=True."
        )
    return mask.masked_fill((mask != 0).flatten().cumsum(0).view_as(mask) > len(labels), 0)


def collate_with_filler(collate: Callable[[list[Any]], Batch], loss: Loss, items: list[tuple[Any, bool]]) -> Batch:
    """Each item is a sample and whether it is real. In filler, ``loss_mask`` and the loss's fields are padding."""
    batch = dict(collate([sample for sample, _ in items]))
    real = torch.tensor([is_real for _, is_real in items])
    mask = batch.get("loss_mask")
    share_a_row = mask is not None and len(mask) % len(real)
    if share_a_row and not real.all() and "sample_mask" not in loss.batch_keys:
        samples = [sample for sample, is_real in items if is_real]
        batch["loss_mask"] = _mask_without_filler(batch, collate(samples) if samples else None)
    for key, field in {"loss_mask": COMMON_FIELDS["loss_mask"], **loss.batch_fields}.items():
        values = batch.get(key)
        if values is not None and field.per != "batch" and not share_a_row and len(values) % len(real) == 0:
            batch[key] = values.clone()
            batch[key][~real.repeat_interleave(len(values) // len(real))] = field.padding
    return batch | {"sample_mask": real}


def _mode(trainer: Trainer, loader: DataLoader[Any]) -> str:
    """Many of NeMo's data modules do not mark their loaders."""
    unmarked = "test" if trainer.testing else "validation" if trainer.validating or trainer.sanity_checking else "train"
    return getattr(loader, "mode", unmarked)


def _is_cut_into_whole_batches(sampler: Any, loader: DataLoader[Any]) -> bool:
    """A sampler with a transform of its own may let a loader keep its own batches."""
    if not isinstance(sampler, MegatronDataSampler):
        return False
    if type(sampler).transform_dataloader is MegatronDataSampler.transform_dataloader:
        return True
    return hasattr(getattr(sampler.transform_dataloader(loader), "batch_sampler", None), "micro_batch_size")


def completed(trainer: Trainer, loss: Loss, modes: Collection[str], loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader of one of these modes, over whole global batches."""
    sampler = trainer.strategy.data_sampler
    if (mode := _mode(trainer, loader)) not in modes or not _is_cut_into_whole_batches(sampler, loader):
        return loader
    return WrappedDataLoader(
        mode=mode,
        dataset=Completed(loader.dataset, sampler.global_batch_size),
        collate_fn=partial(collate_with_filler, loader.collate_fn, loss),
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        persistent_workers=loader.persistent_workers,
    )
