"""Cuts a step anew for ``max_tokens``: it leaves out what is not needed, and shares the rest out evenly.

It all happens on the host. Every rank of a replica has the same micro-batches, so only DP ranks talk to each other.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss.distributed.collectives import exchange_objects, gather_objects
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch, required
from nemo_distloss.losses.sequences import cu_seqlens_of
from nemo_distloss.megatron.batch.balance import Bins, share_out
from nemo_distloss.megatron.batch.examples import Examples, join
from nemo_distloss.megatron.batch.masks import masks_more_than_the_future
from nemo_distloss.megatron.batch.packer import Packer
from nemo_distloss.megatron.batch.packing import MeanSizes, as_one_row


class Needs(NamedTuple):
    """Two masks over a whole micro-batch's tokens."""

    read: Tensor  # a sequence ends with its last such token
    trained: Tensor  # an example without any does not run


@dataclass
class Recut:
    micro_batches: list[MicroBatch]  # this DP rank's
    left_out: MicroBatch | None  # its examples that do not run, packed so that they can be counted
    skipped: dict[str, float]  # the shares of the whole step


class _Offer(NamedTuple):
    """What a DP rank tells the others of its examples."""

    sizes: list[int]  # of those that run
    filler: Examples | None  # one without tokens, for a micro-batch that would be empty
    counts: Tensor  # the positions and sequences that were given, those that run, and the tokens that are no padding


def on_the_host(batches: Iterable[Batch], packer: Packer) -> list[MicroBatch]:
    """Those that have any row."""
    found = []
    for batch in batches:
        values = {key: value.detach().cpu() if isinstance(value, Tensor) else value for key, value in batch.items()}
        if len(required(values, "tokens")):
            found.append(as_one_row(MicroBatch(values, packer.groups, packer.fields)).without_cp())
    return found


def _check_mask(batch: MicroBatch, read: Tensor, packer: Packer) -> None:
    """Packed attention takes no mask, so the batch's must change nothing up to each row's last token that is read."""
    mask = batch.get("attention_mask")
    if mask is None or cu_seqlens_of(batch) is not None:
        return
    kept = read.flip(1).cumsum(1).flip(1) > 0
    if mask.dim() == 4:
        hides_more = masks_more_than_the_future(packer.core, batch.updated({"loss_mask": kept}))
    else:  # a tokenizer's, which is 0 at padding
        hides_more = mask.shape != kept.shape or not mask[kept].all()
    if hides_more:
        raise ValueError(
            "max_tokens packs sequences, so a batch can have no attention_mask but a causal one. "
            "Pad on the right, and give documents as cu_seqlens."
        )


def _split(
    batches: Iterable[MicroBatch], needs_of: Callable[[MicroBatch], Needs], per_example: int, packer: Packer
) -> tuple[Examples | None, Examples | None, _Offer]:
    """This rank's examples that run, and those that do not."""
    running = []
    left_out = []
    filler = None
    counts = torch.zeros(5, dtype=torch.int64)
    for batch in batches:
        examples = Examples.of(batch, per_example)
        needs = needs_of(batch)
        _check_mask(batch, needs.read, packer)
        lengths = examples.lengths_up_to_last(needs.read)
        runs = examples.lengths_up_to_last(needs.read & needs.trained).any(1)
        running.append(examples.take(runs.nonzero()[:, 0], lengths))
        left_out.append(examples.take((~runs).nonzero()[:, 0], lengths))
        if filler is None:
            filler = examples.take([0], torch.zeros_like(lengths))
        padding = running[-1].per_token.get("padding_mask", torch.zeros(0)).count_nonzero()
        given = [examples.lengths.sum(), examples.lengths.count_nonzero()]
        kept = [lengths[runs].sum(), lengths[runs].count_nonzero()]
        counts += torch.stack([*given, *kept, kept[0] - padding])
    if not running:
        return None, None, _Offer([], None, counts)
    ours = join(running)
    return ours, join(left_out), _Offer(packer.sizes(ours), filler, counts)


def _fetch(ours: Examples | None, first: int, wanted: Bins, packer: Packer) -> list[Examples]:
    """Give each DP rank those of our examples that it wants. Ours are numbered from ``first``."""
    parts: list[Examples | None] = [None] * len(wanted)
    for rank, numbers in enumerate(wanted):
        if ours is not None and (held := [number - first for number in numbers if 0 <= number - first < len(ours)]):
            parts[rank] = ours.take(held)
    received = exchange_objects(parts, packer.groups.dp, torch.cuda.current_device())
    return [part for part in received if part is not None]


def recut(
    batches: Sequence[MicroBatch], needs_of: Callable[[MicroBatch], Needs], per_example: int, packer: Packer
) -> Recut | None:
    """``batches`` are from ``on_the_host``. The result is ``None`` if no DP rank has any example."""
    group = packer.groups.dp
    ours, left_out, offer = _split(batches, needs_of, per_example, packer)
    offers = gather_objects(offer, group)
    if not (fillers := [each.filler for each in offers if each.filler is not None]):
        return None
    filler = join(fillers).take([0])
    sizes = [size for each in offers for size in each.sizes]
    packer.check_fits(max([*sizes, *packer.sizes(filler)]))
    plan = share_out(sizes, size_of(group), packer.capacity, packer.count_multiple)
    first = [0, *accumulate(len(each.sizes) for each in offers)][rank_in(group)]
    # One round for each micro-batch bounds what passes through the device.
    parts = [join(_fetch(ours, first, list(wanted), packer) or [filler]) for wanted in zip(*plan, strict=True)]
    length = max(sum(packer.sizes(part)) for part in parts) if packer.needs_one_length(len(parts)) else 0

    totals = torch.stack([each.counts for each in offers]).sum(0)
    positions, sequences, kept_positions, kept_sequences, tokens = totals.tolist()
    count = len(parts) * size_of(group)
    means = {"mean_sizes": MeanSizes(max(1, tokens) / count, max(1, kept_sequences) / count)}
    return Recut(
        [packer.pack(part, length).updated(means) for part in parts],
        packer.pack(left_out) if left_out else None,
        {
            "skipped_tokens": 1 - kept_positions / max(1, positions),
            "skipped_sequences": 1 - kept_sequences / max(1, sequences),
        },
    )
