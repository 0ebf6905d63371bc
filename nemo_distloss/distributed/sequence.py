"""Which positions of a sequence a context-parallel (CP) rank holds, and sums over whole sequences.

In Megatron's zigzag a sequence is cut into ``2 * CP`` equal pieces, and rank ``r`` holds pieces ``r``
and ``2 * CP - 1 - r``. Packed sequences are each cut on their own. In the contiguous layout the whole row is
cut into ``CP`` pieces, wherever its sequences end. ``cu_seqlens`` always means their padded cu_seqlens before
any split.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_choice, check_integer, check_values
from nemo_distloss.distributed.collectives import sum_over
from nemo_distloss.distributed.groups import rank_in, size_of


def checked_cu_seqlens(cu_seqlens: Tensor, batch: int, length: int, multiple: int = 1) -> Tensor:
    """``cu_seqlens`` as int64, once it is known to cut one row of ``length`` into multiples of ``multiple``."""
    check_integer("cu_seqlens", cu_seqlens)
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
        raise ValueError(f"cu_seqlens must have shape (sequences + 1,), got {tuple(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"with cu_seqlens the batch must be one packed row, got {batch} rows")
    cu_seqlens = cu_seqlens.long()
    sizes = cu_seqlens.diff()
    ordered = (cu_seqlens[0] == 0) & (cu_seqlens[-1] == length) & (sizes >= 0).all()
    check_values(ordered, f"cu_seqlens must rise from 0 to the whole row's length, {length}", cu_seqlens.tolist)
    rule = f"the lengths in cu_seqlens must be multiples of 2 * CP = {multiple}"
    check_values(sizes % multiple == 0, rule, sizes.tolist)
    return cu_seqlens


def zigzag_multiple(ranks: int) -> int:
    """What a sequence's length must be a multiple of."""
    return 1 if ranks == 1 else 2 * ranks


def local_positions(
    length: int,
    rank: int,
    ranks: int,
    device: torch.device,
    layout: str = "zigzag",
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """The positions, in a row of ``length``, that ``rank`` holds, in the order in which it holds them."""
    check_choice("layout", layout, ("zigzag", "contiguous"))
    multiple = zigzag_multiple(ranks) if layout == "zigzag" else ranks
    if length % multiple:
        raise ValueError(
            f"the sequence length must be a multiple of {multiple} for a {layout} split over {ranks} ranks, "
            f"got {length}"
        )
    local = torch.arange(length // ranks, device=device)
    if layout == "contiguous" or ranks == 1:
        return local + rank * (length // ranks)
    start: Tensor | int = 0
    piece: Tensor | int = length // multiple
    if cu_seqlens is not None:
        sequence = torch.searchsorted(cu_seqlens[1:] // ranks, local, right=True)
        start, piece = cu_seqlens[sequence], cu_seqlens.diff()[sequence] // multiple
    offset = local - start // ranks
    return start + offset + torch.where(offset < piece, rank, 2 * ranks - 2 - rank) * piece


def local_offsets(
    cu_seqlens: Tensor | None, batch: int, positions: int, group: ProcessGroup | None, layout: str = "zigzag"
) -> Tensor | None:
    """Where packed sequences begin and end among this rank's ``positions``."""
    if cu_seqlens is None:
        return None
    ranks = size_of(group)
    if layout == "contiguous":
        cu_seqlens = checked_cu_seqlens(cu_seqlens, batch, positions * ranks)
        return (cu_seqlens - rank_in(group) * positions).clamp(0, positions)
    return checked_cu_seqlens(cu_seqlens, batch, positions * ranks, zigzag_multiple(ranks)) // ranks


def sum_sequences(values: Tensor, offsets: Tensor | None, group: ProcessGroup | None) -> Tensor:
    """Sum this rank's ``[batch, positions, ...]`` into whole ``[sequences, ...]``, with one all-reduce."""
    if offsets is None:
        return sum_over(values.sum(1), group)
    # Unlike index_add this is deterministic on a GPU; unsafe only skips checks that would need a host sync.
    return sum_over(torch.segment_reduce(values[0], "sum", offsets=offsets.to(values.device), unsafe=True), group)


def cp_grad_factor(cp_grad: str, group: ProcessGroup | None) -> int:
    """What gradients must be multiplied by, given whether the trainer sums or averages them over CP."""
    check_choice("cp_grad", cp_grad, ("sum", "mean"))
    return size_of(group) if cp_grad == "mean" else 1
