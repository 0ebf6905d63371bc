"""Chooses the fused head's schedule, and the sizes of the tiles in which it makes the logits.

With N unmasked rows, V columns on this rank and a hidden size of H:

=============  ========  ===========================================================  =====================
schedule       GEMMs     holds, beyond the gradients                                  serves
=============  ========  ===========================================================  =====================
``keep``       3         the N x V logits, which become their own gradient            any upstream gradient
``chunk``      3         a chunk of rows of logits, and the weight's gradient in fp32  a sum over tokens
``recompute``  4         a slab of columns, and N x H in fp32                         any upstream gradient
=============  ========  ===========================================================  =====================

Every chunk is a collective, so the choice and the chunks depend only on what all ranks of a group agree on.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

import torch

from nemo_distloss._checks import check_choice, check_count
from nemo_distloss._numbers import round_up
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.tiles import ALIGN, spans

Schedule: TypeAlias = Literal["auto", "keep", "chunk", "recompute"]

_MIB = 2**20
# Every chunk reads and writes the weight's whole gradient, so fewer chunks are faster.
_CPU_CHUNK_BYTES = 104 * _MIB
_GPU_CHUNK_BYTES = 768 * _MIB
_MAX_CHUNK_ROWS = 8192
# Every slab reads and writes the hidden states' whole gradient, so slabs must not get narrow.
_GPU_SLAB_BYTES = 256 * _MIB
_GPU_SLAB_ROWS = 32768


class Tile(NamedTuple):
    """The most rows and columns of logits that one GEMM makes."""

    rows: int
    columns: int


_CPU_TILE = Tile(rows=4096, columns=1024)


@dataclass(frozen=True)
class HeadOptions:
    """What a user may say about the fused head. ``linear_cross_entropy`` describes each."""

    schedule: Schedule = "auto"
    chunk_size: int | None = None
    skip_ignored: bool = True

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, get_args(Schedule))
        check_choice("skip_ignored", self.skip_ignored, (True, False))
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)


def check_fused(fused: object, options: HeadOptions) -> None:
    """Check an adapter's ``fused_head`` beside its other options."""
    check_choice("fused_head", fused, ("auto", True, False))
    if not fused and options != HeadOptions():
        raise ValueError("schedule, chunk_size and skip_ignored are options of the fused head, and fused_head is false")


@dataclass(frozen=True)
class Workload:
    """One use of the head."""

    tokens: int
    rows: int  # those of the tokens that are multiplied
    columns: int  # of the widest shard of real columns
    hidden_size: int
    dtype: torch.dtype  # of the GEMMs' factors
    logit_dtype: torch.dtype
    device: torch.device
    is_trained: bool  # backward may follow
    is_sum: bool  # over tokens
    copies_weight_grad: bool  # "chunk" would sum the weight's gradient in an fp32 tensor that is not the gradient
    needs_whole_rows: bool = False  # forward, so "recompute" makes chunks there and slabs only in backward
    teacher_bytes: int = 0  # held beside each logit

    @property
    def logit_bytes(self) -> int:
        """Wide logits also need their gradient in the factors' dtype."""
        return self.dtype.itemsize + (self.logit_dtype != self.dtype) * self.logit_dtype.itemsize


@dataclass(frozen=True)
class Plan:
    schedule: Schedule  # never "auto"
    rows: int
    chunk_rows: int
    tile: Tile  # for logits that are not stored
    nbytes: int  # about how much the schedule holds beyond the gradients


def make_plan(work: Workload, options: HeadOptions) -> Plan:
    """Choose the schedule, or raise if the one that was named cannot serve."""
    row_bytes = round_up(work.columns, ALIGN) * work.logit_bytes
    wide_row_bytes = work.hidden_size * stat_dtype(work.dtype).itemsize
    chunk_size = options.chunk_size or default_chunk_size(row_bytes, work.device)
    chunk_rows = spans(work.rows, chunk_size)[0].stop
    tile = _tile(work, chunk_size)
    held_row_bytes = row_bytes + round_up(work.columns, ALIGN) * work.teacher_bytes
    tile_bytes = chunk_rows * held_row_bytes if work.needs_whole_rows else tile.rows * tile.columns * work.logit_bytes
    nbytes = {
        "keep": work.rows * held_row_bytes,
        "chunk": chunk_rows * held_row_bytes + work.copies_weight_grad * work.columns * wide_row_bytes,
        "recompute": tile_bytes + work.rows * wide_row_bytes,
    }
    schedule = _choose(work, options, keep_is_smaller=nbytes["keep"] <= nbytes["chunk"])
    return Plan(schedule, work.rows, max(1, chunk_rows), tile, nbytes[schedule])


def _choose(work: Workload, options: HeadOptions, keep_is_smaller: bool) -> Schedule:
    if not work.is_trained:
        return "recompute"  # whose forward pass keeps nothing
    bound = options.chunk_size or work.tokens
    if options.schedule == "keep" and bound < work.tokens:
        raise ValueError(
            f"schedule='keep' holds the logits of all {work.tokens} tokens at once, and chunk_size={bound} forbids it"
        )
    if options.schedule == "chunk" and not work.is_sum:
        raise ValueError(
            "schedule='chunk' serves only a sum over tokens, and this call has a result for each token. "
            "Use 'keep' or 'recompute', or write the loss with sum_over_tokens."
        )
    if options.schedule != "auto":
        return options.schedule
    if keep_is_smaller and work.rows <= bound:
        return "keep"
    return "chunk" if work.is_sum else "recompute"


def default_chunk_size(row_bytes: int, device: torch.device) -> int:
    rows = (_CPU_CHUNK_BYTES if device.type == "cpu" else _GPU_CHUNK_BYTES) // row_bytes
    return min(_MAX_CHUNK_ROWS, max(ALIGN, rows // ALIGN * ALIGN))


def _tile(work: Workload, chunk_size: int) -> Tile:
    """A slab of columns with no more logits than a chunk has."""
    on_cpu = work.device.type == "cpu"
    limit = chunk_size * work.columns
    narrowest = min(ALIGN, work.columns)
    most_rows = min(_CPU_TILE.rows if on_cpu else _GPU_SLAB_ROWS, limit // narrowest)
    rows = max(1, spans(work.rows, most_rows)[0].stop)
    columns = min(_CPU_TILE.columns if on_cpu else _GPU_SLAB_BYTES // work.logit_bytes // rows, limit // rows)
    return Tile(rows, min(work.columns, max(narrowest, columns // ALIGN * ALIGN)))
