"""A teacher's output layer as ``DistillationLoss`` is given it, and its part for this rank's columns of the student."""

import os
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from nemo_distloss._checks import check_float
from nemo_distloss.distributed.collectives import exchange, gather_objects
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.vocab.geometry import Shard

MOST_PADDING = 128 * 64  # Megatron pads to a multiple of 128 for each TP rank


def checked_weight(weight: Tensor) -> Tensor:
    check_float("teacher_weight", weight)
    if weight.dim() != 2:
        raise ValueError(f"teacher_weight must have shape (vocabulary, H), got {tuple(weight.shape)}")
    return weight


def read_weight(path: str | os.PathLike[str]) -> Tensor:
    """The file is memory-mapped."""
    if not os.path.isfile(path):
        raise ValueError(f"teacher_weight names no file: {path}")
    return checked_weight(torch.load(str(path), map_location="cpu", mmap=True, weights_only=True))


def last_stage(model: nn.Module | Sequence[nn.Module]) -> Any:
    """This rank's last virtual stage of a Megatron model, without its wrappers."""
    part: Any = model[-1] if isinstance(model, Sequence) and model else model
    while hasattr(part, "module"):
        part = part.module
    if not hasattr(part, "shared_embedding_or_output_weight"):
        raise TypeError(f"teacher_weight must be a tensor, a path or a Megatron model, got {type(part).__name__}")
    return part


def weight_of(stage: Any) -> Tensor:
    is_tied = stage.share_embeddings_and_output_weights
    return stage.shared_embedding_or_output_weight() if is_tied else stage.output_layer.weight


def _check_vocabulary(student: Shard, size: int, is_split: bool) -> None:
    """A larger teacher is taken to be padded only if the student has been told where the real vocabulary ends."""
    padded = max(student.width, student.pitch) * size_of(student.group)
    may_be_padding = 0 < size - student.size < MOST_PADDING
    if size in (student.size, padded) or (may_be_padding and student.size_given):
        return
    padding = "" if padded == student.size else f" (padded to {padded})"
    hint = ""
    if may_be_padding:
        hint = f". If the teacher's further columns are padding, give the student vocab_size={student.size}."
    elif student.group is not None and not is_split:
        hint = ". If that is one rank's part, set teacher_is_split=True."
    raise ValueError(
        f"the teacher and the student must have one vocabulary, got {size} for the teacher "
        f"and {student.size}{padding} for the student{hint}"
    )


def part_of_whole(values: Tensor, dim: int, student: Shard) -> Tensor:
    """For a teacher whose vocabulary every rank holds."""
    _check_vocabulary(student, values.shape[dim], is_split=False)
    return values.narrow(dim, min(student.start, values.shape[dim]), student.valid)


def _overlap(one: range, other: range) -> int:
    return max(0, min(one.stop, other.stop) - max(one.start, other.start))


class Resplit:
    """For a teacher that is split over the student's group. With another padding, its parts begin at other ids.

    Making one is a host sync. ``real_size`` is the teacher's vocabulary without its padding, if that is known.
    """

    def __init__(self, width: int, student: Shard, real_size: int | None) -> None:
        ours = width, range(student.start, student.start + student.valid)
        widths, wanted = zip(*gather_objects(ours, student.group), strict=True)
        _check_vocabulary(student, min(sum(widths), real_size or sum(widths)), is_split=True)
        held = [range(end - its_width, end) for its_width, end in zip(widths, accumulate(widths), strict=True)]
        rank = rank_in(student.group)
        self.send = [_overlap(held[rank], ids) for ids in wanted]
        self.receive = [_overlap(ids, wanted[rank]) for ids in held]
        self.moves_any = any(_overlap(has, needs) < len(needs) for has, needs in zip(held, wanted, strict=True))

    def __call__(self, values: Tensor, dim: int, student: Shard) -> Tensor:
        """The columns move at every call, because a teacher may be trained too."""
        real = values.detach().narrow(dim, 0, sum(self.send))
        if not self.moves_any:
            return real
        return exchange(real.movedim(dim, 0), self.send, self.receive, student.group).movedim(0, dim).contiguous()
