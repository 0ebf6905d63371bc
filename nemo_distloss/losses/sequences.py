"""Per-sequence quantities inside a ``Loss``, whether the batch is packed, split over CP, or both."""

import torch
from torch import Tensor

from nemo_distloss.distributed.collectives import all_gather, scale_grad
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.distributed.sequence import (
    checked_cu_seqlens,
    local_offsets,
    local_positions,
    sum_sequences,
    zigzag_multiple,
)
from nemo_distloss.losses.batch import Batch, MicroBatch, required

# Megatron-Bridge's keys, then Megatron-LM's and NeMo's. The first that a batch has is the one meant.
_PADDED_KEYS = ("cu_seqlens_q_padded", "cu_seqlens_q", "cu_seqlens_padded", "cu_seqlens")
_UNPADDED_KEYS = ("cu_seqlens_q", "cu_seqlens_unpadded", "cu_seqlens")


def cu_seqlens_key(batch: Batch, padded: bool = True) -> str | None:
    """The key of a packed batch's cu_seqlens: with the padding that follows each sequence, or without."""
    return next((key for key in (_PADDED_KEYS if padded else _UNPADDED_KEYS) if batch.get(key) is not None), None)


def cu_seqlens_of(batch: Batch, padded: bool = True) -> Tensor | None:
    """The batch's cu_seqlens, without the leading dimension and the trailing -1s that NeMo gives them.

    Counting the -1s would be a host sync. So their place is read from NeMo's ``cu_seqlens_argmin`` on the host,
    which ``Objective`` adds to a batch that lacks it. Without it they become empty sequences.
    """
    if batch.get("packed_seq_params") is not None:
        batch = vars(batch["packed_seq_params"])
    if (key := cu_seqlens_key(batch, padded)) is None:
        return None
    cu_seqlens = batch[key] if batch[key].is_signed() else batch[key].long()
    if cu_seqlens.dim() > 1 and len(cu_seqlens) > 1:
        raise ValueError(f"a packed micro-batch must be one row, got {key} of shape {tuple(cu_seqlens.shape)}")
    if cu_seqlens.is_cpu:
        return cu_seqlens[cu_seqlens >= 0]
    cu_seqlens = cu_seqlens.flatten()
    if key == "cu_seqlens" and has_cu_seqlens_argmin(batch):
        return cu_seqlens[: int(batch["cu_seqlens_argmin"]) or None]  # without a -1, the least is the first
    return torch.where(cu_seqlens < 0, cu_seqlens.max(), cu_seqlens)


def has_cu_seqlens_argmin(batch: Batch) -> bool:
    count = batch.get("cu_seqlens_argmin")
    return isinstance(count, Tensor) and count.is_cpu


def positions_held(batch: MicroBatch, rows: int, length: int, device: torch.device, rank: int | None = None) -> Tensor:
    """Which of a whole row's ``length`` positions this CP rank holds, or another."""
    group = batch.groups.cp
    layout = batch.groups.cp_layout
    cu_seqlens = cu_seqlens_of(batch) if layout == "zigzag" else None
    if cu_seqlens is not None:
        cu_seqlens = checked_cu_seqlens(cu_seqlens, rows, length, zigzag_multiple(size_of(group))).to(device)
    return local_positions(length, rank_in(group) if rank is None else rank, size_of(group), device, layout, cu_seqlens)


def _offsets(values: Tensor, batch: MicroBatch) -> Tensor | None:
    groups = batch.groups
    return local_offsets(cu_seqlens_of(batch), len(values), values.shape[1], groups.cp, groups.cp_layout)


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


def at_each_token(batch: Batch, key: str, like: Tensor) -> Tensor:
    """A field that may have a value for each token, sequence or row, in the shape of this rank's tokens."""
    values = torch.as_tensor(required(batch, key)).to(like.device)
    cu_seqlens = cu_seqlens_of(batch)
    sequences = len(like) if cu_seqlens is None else len(cu_seqlens) - 1
    whole = getattr(batch, "whole", None) or {}
    ranks = size_of(MicroBatch.of(batch).groups.cp)
    was_not_cut = ranks > 1 and getattr(whole.get(key), "shape", None) == like.shape  # so it only seems to fit
    if values.shape == like.shape and not was_not_cut:
        return values
    if values.shape == (len(like),):  # a row's, even if it is packed
        return values[:, None].expand_as(like)
    if cu_seqlens is not None and values.shape in ((sequences,), (1, sequences)):
        return per_token(values.flatten(), like, batch)
    raise ValueError(
        f"{key} must have shape ({sequences},), for each sequence, or {(len(like), like.shape[1] * ranks)}, "
        f"for each token, got {tuple(values.shape)}"
    )


def last_tokens(mask: Tensor, batch: Batch) -> Tensor:
    """True at the last token of each whole sequence that ``mask`` has, on the one CP rank that holds it."""
    batch = MicroBatch.of(batch)
    group = batch.groups.cp
    rows, length = mask.shape
    places = torch.where(mask, positions_held(batch, rows, length * size_of(group), mask.device), -1).double()
    if (offsets := _offsets(mask, batch)) is None:
        last = places.amax(1)
    else:
        last = torch.segment_reduce(places[0], "max", offsets=offsets.to(mask.device), unsafe=True, initial=-1)
    return mask & (places == per_token(all_gather(last[None], group).amax(0), mask, batch))
