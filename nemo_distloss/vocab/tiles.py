"""Cuts the logits into tiles, and computes one tile with a GEMM."""

import torch
from torch import Tensor

from nemo_distloss._numbers import round_up
from nemo_distloss.kernels.gemm import matmul_into, uses_apex
from nemo_distloss.kernels.thin_gemms import is_thin, thin_linear

ALIGN = 64  # GEMMs are fastest when their rows and columns are multiples of this
_VECTOR = 8  # and a GPU's fast GEMMs need multiples of this, which is 16 bytes of a 16-bit dtype


def spans(count: int, limit: int) -> list[slice]:
    """Cut ``range(count)`` into at least one span, all of about equal length and none longer than ``limit``."""
    pieces = max(1, -(-count // limit))
    length = max(1, min(limit, round_up(-(-count // pieces), ALIGN)))
    return [slice(start, min(count, start + length)) for start in range(0, max(count, 1), length)]


def corner(memory: Tensor, rows: int, slab: slice) -> Tensor:
    return memory[:rows, : slab.stop - slab.start]


class Linear:
    """``hidden @ weight.T + bias`` over the first ``valid`` columns, for ``hidden`` of ``[R, H]`` in ``dtype``.

    If the weight has padding rows, the GEMMs run on as many of them as make the columns a multiple of 8.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, valid: int, dtype: torch.dtype, logit_dtype: torch.dtype
    ) -> None:
        padded = round_up(valid, _VECTOR)
        used = padded if padded <= len(weight) else valid
        self.parameters = weight, bias
        self.weight = weight[:used].to(dtype)
        self.bias = None if bias is None else bias[:used].to(dtype)
        self.columns = slice(0, valid)
        self.dtype = dtype
        self.logit_dtype = logit_dtype

    def new_storage(self, rows: int, columns: int | None = None) -> Tensor:
        """Memory for logits, with aligned rows."""
        width = round_up(columns or len(self.weight), _VECTOR if uses_apex(self.weight) else ALIGN)
        return self.weight.new_empty(rows, width, dtype=self.logit_dtype)

    def with_padding(self, slab: slice) -> slice:
        """The columns that the GEMMs take for a slab."""
        is_last = slab.stop == self.columns.stop and slab.start % _VECTOR == 0
        return slice(slab.start, len(self.weight)) if is_last else slab

    def logits(self, hidden: Tensor, memory: Tensor, slab: slice | None = None) -> Tensor:
        """Those of a slab, or of every column, in a corner of ``memory``."""
        slab = slab or self.columns
        columns = self.with_padding(slab)
        out = corner(memory, len(hidden), columns)
        if out.dtype != hidden.dtype:
            matmul_into(out, hidden, self.weight[columns].T, add=False)
            if self.bias is not None:
                out.add_(self.bias[columns])
        elif self.bias is None and is_thin(out, hidden, self.weight[columns]):
            thin_linear(out, hidden, self.weight[columns])
        elif self.bias is None:
            torch.mm(hidden, self.weight[columns].T, out=out)
        else:
            torch.addmm(self.bias[columns], hidden, self.weight[columns].T, out=out)
        return corner(memory, len(hidden), slab)

    def hidden_grad_factors(self, tile: Tensor, slab: slice) -> list[tuple[Tensor, Tensor]]:
        """The GEMMs that add up to ``tile @ weight[slab]``, for a tile of the columns ``with_padding(slab)``.

        A padding row may hold a NaN, so the last 8 rows are multiplied apart, from a copy whose padding is 0.
        """
        weight = self.weight[slab]
        if tile.shape[1] == len(weight):
            return [(tile, weight)]
        cut = tile.shape[1] - _VECTOR
        tail = torch.nn.functional.pad(weight[cut:], (0, 0, 0, tile.shape[1] - len(weight)))
        return [(tile[:, cut:], tail), (tile[:, :cut], weight[:cut])]
