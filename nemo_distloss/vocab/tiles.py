"""Cuts the logits into tiles, and computes one tile with a GEMM."""

import torch
from torch import Tensor

from nemo_distloss._numbers import round_up
from nemo_distloss.kernels.gemm import matmul_into

ALIGN = 64  # GEMMs are fastest when their rows and columns are multiples of this


def spans(count: int, limit: int) -> list[slice]:
    """Cut ``range(count)`` into at least one span, all of about equal length and none longer than ``limit``."""
    pieces = max(1, -(-count // limit))
    length = max(1, min(limit, round_up(-(-count // pieces), ALIGN)))
    return [slice(start, min(count, start + length)) for start in range(0, max(count, 1), length)]


def corner(memory: Tensor, rows: int, slab: slice) -> Tensor:
    return memory[:rows, : slab.stop - slab.start]


class Linear:
    """``hidden @ weight.T + bias`` over the first ``valid`` columns, for ``hidden`` of ``[R, H]`` in ``dtype``."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, valid: int, dtype: torch.dtype, logit_dtype: torch.dtype
    ) -> None:
        self.parameters = weight, bias
        self.weight = weight[:valid].to(dtype)
        self.bias = None if bias is None else bias[:valid].to(dtype)
        self.columns = slice(0, valid)
        self.dtype = dtype
        self.logit_dtype = logit_dtype

    def new_storage(self, rows: int, columns: int | None = None) -> Tensor:
        """Memory for logits, with aligned rows."""
        return self.weight.new_empty(rows, round_up(columns or len(self.weight), ALIGN), dtype=self.logit_dtype)

    def logits(self, hidden: Tensor, memory: Tensor, slab: slice | None = None) -> Tensor:
        """Those of a slab, or of every column, in a corner of ``memory``."""
        slab = slab or self.columns
        out = corner(memory, len(hidden), slab)
        if out.dtype != hidden.dtype:
            matmul_into(out, hidden, self.weight[slab].T, add=False, unrounded=True)
            return out if self.bias is None else out.add_(self.bias[slab])
        if self.bias is None:
            return torch.mm(hidden, self.weight[slab].T, out=out)
        return torch.addmm(self.bias[slab], hidden, self.weight[slab].T, out=out)
