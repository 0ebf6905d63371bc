"""The experts on a CPU: a loop over tiles of sorted rows, with a hand-written backward.

Gathering, weighing and scattering happen a tile of rows at a time, in scratch buffers that stay in cache.
Only the result of the first GEMM is saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order, no_autocast
from nemo_distloss.kernels.experts import small_gemms as small_gemms
from nemo_distloss.kernels.experts.activation import activate, activate_backward
from nemo_distloss.kernels.experts.rows import RowSums, take_rows
from nemo_distloss.moe.dispatch import Work

_CPU_TILE = 1280  # rows


class Tile(NamedTuple):
    span: slice  # of the sorted rows
    experts: list[int]
    sizes: list[int]
    continued: bool  # its first expert also had rows in the tile before

    def multiply(self, rows: Tensor, stacked: Tensor, out: Tensor, transposed: bool = False) -> Tensor:
        return small_gemms.multiply(rows, stacked, self.experts, self.sizes, out, transposed=transposed)

    def add_weight_grads(self, upstream: Tensor, inputs: Tensor, grads: Tensor) -> None:
        small_gemms.weight_grads(upstream, inputs, self.experts, self.sizes, grads, adds_first=self.continued)


def _tiles(counts: list[int], tokens: Tensor) -> list[Tile]:
    """Small experts share a tile, and a large one is cut unless that would add up gradients in 16 bits."""
    tiles: list[Tile] = []
    start = 0
    for expert, count in enumerate(counts):
        pieces = -(-count // _CPU_TILE) if tokens.dtype.itemsize > 2 else min(count, 1)
        for piece in range(pieces):
            size = count * (piece + 1) // pieces - count * piece // pieces
            if tiles and not piece and sum(tiles[-1].sizes) + size <= _CPU_TILE:
                span, experts, sizes, continued = tiles.pop()
                tiles.append(Tile(slice(span.start, start + size), [*experts, expert], [*sizes, size], continued))
            else:
                tiles.append(Tile(slice(start, start + size), [expert], [size], piece > 0))
            start += size
    return tiles


def _scratch(like: Tensor, tiles: list[Tile], *widths: int) -> list[Tensor]:
    height = max((sum(tile.sizes) for tile in tiles), default=0)
    parts = like.new_empty(height * sum(widths)).split([height * width for width in widths])
    return [part.view(height, width) for part, width in zip(parts, widths, strict=True)]


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor, plan: Any) -> Tensor:
        rows, ctx.counts, keep = plan
        (_, width, ffn), tiles = fc2.shape, _tiles(ctx.counts, tokens)
        out = RowSums(tokens)
        buffers = _scratch(tokens, tiles, width, ffn, 0 if keep else fc1.shape[1])
        saved = tokens.new_empty(len(rows) * keep, fc1.shape[1])
        for tile in tiles:
            x, hidden, pre = (buffer[: sum(tile.sizes)] for buffer in buffers)
            take_rows(tokens, rows[tile.span], x)
            pre = tile.multiply(x, fc1, saved[tile.span] if keep else pre, transposed=True)
            tile.multiply(activate(pre, weights[tile.span], hidden), fc2, x, transposed=True)
            out.add(rows[tile.span], x)
        ctx.save_for_backward(tokens, weights, fc1, fc2, rows, saved)
        return out.result()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        with no_autocast(grad.device):
            return *_backward(grad.contiguous(), ctx.counts, ctx.needs_input_grad[:4], *ctx.saved_tensors), None


def _backward(grad: Tensor, counts: list[int], needed: tuple[bool, ...], *tensors: Tensor) -> list[Tensor | None]:
    tokens, weights, fc1, fc2, rows, saved = tensors
    (_, width, ffn), tiles, trained = fc2.shape, _tiles(counts, tokens), needed[2] or needed[3]
    tokens_grad = RowSums(tokens)
    weights_grad = torch.empty_like(weights)
    fc1_grad, fc2_grad = (fc.new_empty(fc.shape if trained else (len(fc), 0, fc.shape[2])) for fc in (fc1, fc2))
    for expert, count in enumerate(counts):
        if not count:
            fc1_grad[expert] = fc2_grad[expert] = 0
    buffers = _scratch(tokens, tiles, width, ffn, fc1.shape[1])
    for tile in tiles:
        x, hidden, pre_grad = (buffer[: sum(tile.sizes)] for buffer in buffers)
        span = tile.span
        upstream = take_rows(grad, rows[span], x)
        tile.multiply(upstream, fc2, hidden)
        weights_grad[span] = activate_backward(saved[span], weights[span], hidden, pre_grad)
        if trained:
            tile.add_weight_grads(upstream, hidden, fc2_grad)
            tile.add_weight_grads(pre_grad, take_rows(tokens, rows[span], x), fc1_grad)
        if needed[0]:
            tokens_grad.add(rows[span], tile.multiply(pre_grad, fc1, x))
    grads = tokens_grad.result() if needed[0] else None, weights_grad, fc1_grad, fc2_grad
    return [result if wanted else None for result, wanted in zip(grads, needed, strict=True)]


def looped(work: Work, fc1: Tensor, fc2: Tensor) -> Tensor:
    counts = work.permutation.counts()
    permutation = work.permutation.trimmed(counts)
    plan = permutation.tokens, counts, torch.is_grad_enabled()
    tensors = work.tokens, permutation.sort(work.weights), fc1, fc2
    with no_autocast(fc1.device):
        return _Looped.apply(*(tensor.contiguous() for tensor in tensors), plan)
