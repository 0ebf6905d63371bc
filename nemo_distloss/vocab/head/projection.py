"""The fused head's GEMMs, a tile of logits at a time.

Shapes: R rows; H hidden size; V real columns on this rank. A block is a range of rows, and a slab a range
of columns. They meet in a tile.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_distloss._numbers import round_up
from nemo_distloss.kernels.gemm import matmul_into
from nemo_distloss.kernels.interface import merge_stats, stat_dtype
from nemo_distloss.vocab.head.hidden import HiddenPart
from nemo_distloss.vocab.head.plan import Tile
from nemo_distloss.vocab.tiles import ALIGN, Linear, corner, spans


@dataclass
class Gradients:
    """Where the GEMMs write. ``None`` is a gradient that nobody needs."""

    hidden: HiddenPart | None  # [R, H]; it is stored before the weight's last GEMM, which hides the sum over TP
    weight: Tensor | None  # [at least V, H]
    bias: Tensor | None  # [at least V], added to
    add_to_weight: bool  # otherwise its first V rows are overwritten


class Projection:
    """Walks a ``Linear`` in tiles, each of which replaces the last in memory."""

    def __init__(self, linear: Linear, tile: Tile) -> None:
        self.linear = linear
        self.tile = tile

    def _cut(self, rows: int, stored: Tensor | None = None) -> tuple[list[slice], list[slice], Tensor]:
        """The blocks, the slabs, and their memory."""
        if stored is not None:
            return [slice(0, rows)], [self.linear.columns], stored
        blocks = spans(rows, self.tile.rows)
        slabs = spans(self.linear.columns.stop, self.tile.columns)
        return blocks, slabs, self.linear.new_storage(blocks[0].stop, slabs[0].stop)

    def stats(self, hidden: Tensor, stats_of: Callable[[Tensor, slice, slice], Tensor], scale: float) -> Tensor:
        """The statistics of this rank's columns, from those of each tile."""
        blocks, slabs, memory = self._cut(len(hidden))
        merged = []
        for block in blocks:
            parts = [stats_of(self.linear.logits(hidden[block], memory, slab), block, slab) for slab in slabs]
            merged.append(parts[0] if len(parts) == 1 else merge_stats(torch.stack(parts), scale))
        return merged[0] if len(merged) == 1 else torch.cat(merged)

    def backward(
        self,
        hidden: Tensor,
        write_grad: Callable[[Tensor, slice, slice], None],
        grads: Gradients,
        stored: Tensor | None = None,
    ) -> None:
        """Turn each tile into its gradient, in place, and write what follows from it to ``grads``.

        ``stored`` holds all the logits already, as one tile.
        """
        blocks, slabs, memory = self._cut(len(hidden), stored)
        hidden_grad = _Sum(None if grads.hidden is None else grads.hidden.memory, terms=len(slabs), add=False)
        for slab in slabs:
            columns = self.linear.with_padding(slab)
            target = None if grads.weight is None else grads.weight[columns]
            weight_grad = _Sum(target, terms=len(blocks), add=grads.add_to_weight)
            for block in blocks:
                if stored is None:
                    self.linear.logits(hidden[block], memory, slab)
                height = block.stop - block.start
                write_grad(real := corner(memory, height, slab), block, slab)
                _clear_past(real, memory, is_padded=columns != slab)
                tile = corner(memory, height, columns).to(hidden.dtype)
                for number, factors in enumerate(self.linear.hidden_grad_factors(tile, slab)):
                    hidden_grad.add_gemm(*factors, first=slab.start == 0 and number == 0, rows=block)
                if grads.hidden is not None and slab is slabs[-1] and block is blocks[-1]:
                    hidden_grad.finish()
                    grads.hidden.store()
                weight_grad.add_gemm(tile.T, hidden[block], first=block.start == 0)
                if grads.bias is not None:
                    grads.bias[columns] += tile.sum(0, dtype=grads.bias.dtype)
            weight_grad.finish()


def _clear_past(tile: Tensor, memory: Tensor, is_padded: bool) -> None:
    """Padding has no gradient. With AMX, a bf16 GEMM multiplies what follows each row by 0, so it must be finite."""
    rows, width = tile.shape
    if is_padded or (tile.is_cpu and width % ALIGN):
        memory[:rows, width : round_up(width, ALIGN)] = 0


class _Sum:
    """Sums GEMMs into ``target``, by way of an fp32 tensor if ``target`` would round more than once."""

    def __init__(self, target: Tensor | None, terms: int, add: bool) -> None:
        self.target = self.total = target
        self.add = add
        if target is not None and terms > 1 and target.dtype != stat_dtype(target.dtype):
            self.total = target.float() if add else torch.empty_like(target, dtype=torch.float32)

    def add_gemm(self, left: Tensor, right: Tensor, first: bool, rows: slice = slice(None)) -> None:
        if self.total is not None:
            matmul_into(self.total[rows], left, right, add=self.add or not first)

    def finish(self) -> None:
        if self.target is not None and self.total is not None and self.total is not self.target:
            self.target.copy_(self.total)
