"""The fused head's matrix products, a tile of logits at a time.

Shapes: R rows; H hidden size; V real columns on this rank. A block is a range of rows, and a slab a range
of columns. They meet in a tile.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_distloss._numbers import round_up
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import RowSpec, merge_stats, stat_dtype
from nemo_distloss.kernels.products import matmul_into
from nemo_distloss.vocab.plan import ALIGN, Tile, spans
from nemo_distloss.vocab.softmax import Softmax


@dataclass
class Gradients:
    """Where the products write. ``None`` is a gradient that nobody needs."""

    hidden: Tensor | None  # [R, H], overwritten
    weight: Tensor | None  # [at least V, H]
    bias: Tensor | None  # [at least V], added to
    add_to_weight: bool  # otherwise its first V rows are overwritten


class Projection:
    """``hidden @ weight.T + bias`` and its gradients, for ``hidden`` of ``[R, H]`` in the products' dtype.

    The methods take ``stored``, from ``new_storage``, to hold all the logits from one to the other.
    Without it, each makes the logits that it needs in one ``tile``'s worth of memory.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        softmax: Softmax,
        dtype: torch.dtype,
        logit_dtype: torch.dtype,
        tile: Tile,
    ) -> None:
        self.spec = softmax.spec
        self.weight = weight[: self.spec.valid].to(dtype)
        self.bias = None if bias is None else bias[: self.spec.valid].to(dtype)
        self.logit_dtype = logit_dtype
        self.tile = tile

    def new_storage(self, rows: int, columns: int | None = None) -> Tensor:
        """Memory for logits, with aligned rows."""
        return self.weight.new_empty(rows, round_up(columns or self.spec.valid, ALIGN), dtype=self.logit_dtype)

    def _cut(self, rows: int, stored: Tensor | None) -> tuple[list[slice], list[slice], Tensor]:
        """The blocks, the slabs, and the memory in which each tile replaces the last."""
        if stored is not None:
            return [slice(0, rows)], [slice(0, self.spec.valid)], stored
        blocks = spans(rows, self.tile.rows)
        slabs = spans(self.spec.valid, self.tile.columns)
        return blocks, slabs, self.new_storage(blocks[0].stop, slabs[0].stop)

    def _spec(self, slab: slice) -> RowSpec:
        return self.spec._replace(start=self.spec.start + slab.start, valid=slab.stop - slab.start)

    def _make_logits(self, hidden: Tensor, slab: slice, out: Tensor) -> None:
        if out.dtype != hidden.dtype:
            matmul_into(out, hidden, self.weight[slab].T, add=False, unrounded=True)
            if self.bias is not None:
                out += self.bias[slab]
        elif self.bias is None:
            torch.mm(hidden, self.weight[slab].T, out=out)
        else:
            torch.addmm(self.bias[slab], hidden, self.weight[slab].T, out=out)

    def stats(self, hidden: Tensor, labels: Tensor, stored: Tensor | None = None) -> Tensor:
        """The statistics of this rank's columns."""
        blocks, slabs, memory = self._cut(len(hidden), stored)
        merged = []
        for block in blocks:
            parts = []
            for slab in slabs:
                logits = _corner(memory, block, slab)
                self._make_logits(hidden[block], slab, logits)
                parts.append(ops.row_stats(logits, labels[block], *self._spec(slab)))
            merged.append(parts[0] if len(parts) == 1 else merge_stats(torch.stack(parts), self.spec.scale))
        return merged[0] if len(merged) == 1 else torch.cat(merged)

    def backward(
        self, hidden: Tensor, labels: Tensor, factors: Tensor, grads: Gradients, stored: Tensor | None = None
    ) -> None:
        """Turn each tile into its gradient, in place, and write what follows from it to ``grads``."""
        blocks, slabs, memory = self._cut(len(hidden), stored)
        hidden_grad = _Sum(grads.hidden, terms=len(slabs), add=False)
        for slab in slabs:
            target = None if grads.weight is None else grads.weight[slab]
            weight_grad = _Sum(target, terms=len(blocks), add=grads.add_to_weight)
            for block in blocks:
                tile = _corner(memory, block, slab)
                if stored is None:
                    self._make_logits(hidden[block], slab, tile)
                ops.row_grad_(tile, labels[block], factors[block], *self._spec(slab))
                tile = tile.to(hidden.dtype)
                hidden_grad.add_product(tile, self.weight[slab], first=slab.start == 0, rows=block)
                weight_grad.add_product(tile.T, hidden[block], first=block.start == 0)
                if grads.bias is not None:
                    grads.bias[slab] += tile.sum(0, dtype=grads.bias.dtype)
            weight_grad.finish()
        hidden_grad.finish()


def _corner(memory: Tensor, block: slice, slab: slice) -> Tensor:
    return memory[: block.stop - block.start, : slab.stop - slab.start]


class _Sum:
    """Sums matrix products into ``target``, by way of an fp32 tensor if ``target`` would round more than once."""

    def __init__(self, target: Tensor | None, terms: int, add: bool) -> None:
        self.target = self.total = target
        self.add = add
        if target is not None and terms > 1 and target.dtype != stat_dtype(target.dtype):
            self.total = target.float() if add else torch.empty_like(target, dtype=torch.float32)

    def add_product(self, left: Tensor, right: Tensor, first: bool, rows: slice = slice(None)) -> None:
        if self.total is not None:
            matmul_into(self.total[rows], left, right, add=self.add or not first)

    def finish(self) -> None:
        if self.target is not None and self.total is not None and self.total is not self.target:
            self.target.copy_(self.total)
