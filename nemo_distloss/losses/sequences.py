"""Per-sequence quantities inside a ``Loss``, whether the batch is packed, split over CP, or both."""

import torch
from torch import Tensor

from nemo_distloss.distributed.collectives import scale_grad
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.distributed.sequence import local_offsets, sum_sequences
from nemo_distloss.losses.batch import Batch, MicroBatch


def packed_boundaries(batch: Batch) -> Tensor | None:
    """The batch's ``cu_seqlens``, without the leading dimension and the trailing -1s that NeMo gives it.

    On a GPU, counting the -1s would be a wait. So their place is read from NeMo's ``cu_seqlens_argmin`` on the host,
    which ``Objective`` adds to a batch that lacks it. Without it they become empty sequences.
    """
    boundaries = batch.get("cu_seqlens")
    if boundaries is None:
        return None
    if boundaries.dim() > 1 and len(boundaries) > 1:
        raise ValueError(f"a packed micro-batch must be one row, got cu_seqlens of shape {tuple(boundaries.shape)}")
    if boundaries.is_cpu:
        return boundaries[boundaries >= 0]
    boundaries = boundaries.flatten()
    if has_boundary_count(batch):
        return boundaries[: int(batch["cu_seqlens_argmin"]) or None]  # without a -1, the least is the first
    return torch.where(boundaries < 0, boundaries.max(), boundaries)


def has_boundary_count(batch: Batch) -> bool:
    count = batch.get("cu_seqlens_argmin")
    return isinstance(count, Tensor) and count.is_cpu


def _offsets(values: Tensor, batch: MicroBatch) -> Tensor | None:
    return local_offsets(packed_boundaries(batch), len(values), values.shape[1], batch.groups.cp)


def sequence_sums(values: Tensor, batch: Batch) -> Tensor:
    """Sum per-token ``[rows, positions]`` values over each whole sequence of ``batch``.

    Every CP rank gets every sequence's sum, so a term made from them is added up CP times, and so is its
    count. The gradient here is that of all those copies together, which keeps the mean exact.
    """
    batch = MicroBatch.of(batch)
    group = batch.groups.cp
    values = values if values.is_floating_point() else values.double()
    return scale_grad(sum_sequences(values, _offsets(values, batch), group), size_of(group))


def per_token(sequence_values: Tensor, like: Tensor, batch: Batch) -> Tensor:
    """Each sequence's value at each of its positions on this rank."""
    offsets = _offsets(like, MicroBatch.of(batch))
    if offsets is None:
        return sequence_values[:, None].expand_as(like)
    return sequence_values.repeat_interleave(offsets.diff().to(like.device), output_size=like.shape[1])[None]
