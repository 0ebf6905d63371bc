"""Finds the rows that have a gradient, so that backward's GEMMs multiply no other.

The factors of a row's gradient are the same on every TP rank, so all ranks find the same rows.
"""

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss.vocab.ops.row_op import RowOp
from nemo_distloss.vocab.tiles import spans

_CPU_PIECE_BYTES = 2**20  # of logits that are copied at a time
_GPU_PIECE_BYTES = 2**25


def check_no_gradient(op: RowOp, factors: Tensor) -> None:
    """For the rows that the loss has said are not trained."""
    if len(factors):
        has_gradient = op.grad_bounds(factors) > 0
        rule = "a token outside the mask of trained_at must get no gradient"
        check_values(~has_gradient, rule, lambda: f"one at {int(has_gradient.sum())} such tokens")


def rows_with_gradient(op: RowOp, factors: Tensor, logits: Tensor | None) -> Tensor | None:
    """Their places among the rows of ``factors``, or ``None`` if they are all of them. This is a host sync.

    Their ``logits`` are moved to the front, in that order. A row stays where it is if it can, and the later rows fill
    the gaps. A NaN counts as a gradient, so that it comes through.
    """
    has_gradient = (op.grad_bounds(factors) != 0).cpu()
    count = int(has_gradient.sum())
    if count == len(factors):
        return None
    gaps = (~has_gradient[:count]).nonzero()[:, 0]
    places = torch.arange(count, device="cpu")
    places[gaps] = count + has_gradient[count:].nonzero()[:, 0]
    gaps = gaps.to(factors.device, non_blocking=True)
    places = places.to(factors.device, non_blocking=True)
    if logits is not None and len(gaps) and logits.numel():
        piece_bytes = _CPU_PIECE_BYTES if logits.is_cpu else _GPU_PIECE_BYTES
        later = places[gaps]
        for piece in spans(len(gaps), max(1, piece_bytes // logits[0].nbytes)):
            logits.index_copy_(0, gaps[piece], logits.index_select(0, later[piece]))
    return places
