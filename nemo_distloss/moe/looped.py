"""The experts' products one expert at a time, with a hand-written backward.

Gathering, weighing and scattering happen a tile of rows at a time, in scratch buffers that stay in cache.
Only the result of the first product is saved.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order, no_autocast
from nemo_distloss.kernels.activation import activate, activate_backward
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.moe.dispatch import Work

_CPU_TILE = 1280  # rows


class Tile(NamedTuple):
    span: slice  # of the sorted rows
    experts: list[int]
    sizes: list[int]
    continued: bool  # its first expert also had rows in the tile before

    def multiply(self, left: Tensor, stacked: tuple[Tensor, ...], out: Tensor) -> Tensor:
        for expert, rows, result in zip(self.experts, left.split(self.sizes), out.split(self.sizes), strict=True):
            torch.mm(rows, stacked[expert], out=result)
        return out

    def add_weight_grads(self, upstream: Tensor, inputs: Tensor, grads: Tensor) -> None:
        parts = zip(self.experts, upstream.T.split(self.sizes, 1), inputs.split(self.sizes), strict=True)
        for index, (expert, left, right) in enumerate(parts):
            grads[expert].addmm_(left, right, beta=int(self.continued and not index))


def _tiles(counts: list[int], tokens: Tensor) -> list[Tile]:
    """On a CPU, small experts share a tile, and a large one is cut unless that would add up gradients in 16 bits."""
    limit, tiles, start = _CPU_TILE if tokens.is_cpu else 0, list[Tile](), 0
    for expert, count in enumerate(counts):
        pieces = -(-count // limit) if limit and tokens.dtype.itemsize > 2 else min(count, 1)
        for piece in range(pieces):
            size = count * (piece + 1) // pieces - count * piece // pieces
            if tiles and not piece and sum(tiles[-1].sizes) + size <= limit:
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
        out = tokens.new_zeros(tokens.shape, dtype=stat_dtype(tokens.dtype))
        buffers = _scratch(tokens, tiles, width, ffn, 0 if keep else fc1.shape[1])
        saved = tokens.new_empty(len(rows) * keep, fc1.shape[1])
        first, second = fc1.mT.unbind(), fc2.mT.unbind()
        for tile in tiles:
            x, hidden, pre = (buffer[: sum(tile.sizes)] for buffer in buffers)
            torch.index_select(tokens, 0, rows[tile.span], out=x)
            pre = tile.multiply(x, first, saved[tile.span] if keep else pre)
            tile.multiply(activate(pre, weights[tile.span], hidden), second, x)
            out.index_add_(0, rows[tile.span], x.to(out.dtype))
        ctx.save_for_backward(tokens, weights, fc1, fc2, rows, saved)
        return out.to(tokens.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        with no_autocast(grad.device):
            return *_backward(grad, ctx.counts, ctx.needs_input_grad[:4], *ctx.saved_tensors), None


def _backward(grad: Tensor, counts: list[int], needed: tuple[bool, ...], *tensors: Tensor) -> list[Tensor | None]:
    tokens, weights, fc1, fc2, rows, saved = tensors
    (_, width, ffn), tiles, trained = fc2.shape, _tiles(counts, tokens), needed[2] or needed[3]
    tokens_grad = tokens.new_zeros(tokens.shape, dtype=stat_dtype(tokens.dtype))
    weights_grad = torch.empty_like(weights)
    fc1_grad, fc2_grad = (fc.new_empty(fc.shape if trained else (len(fc), 0, fc.shape[2])) for fc in (fc1, fc2))
    for expert, count in enumerate(counts):
        if not count:
            fc1_grad[expert] = fc2_grad[expert] = 0
    buffers, first, second = _scratch(tokens, tiles, width, ffn, fc1.shape[1]), fc1.unbind(), fc2.unbind()
    for tile in tiles:
        x, hidden, pre_grad = (buffer[: sum(tile.sizes)] for buffer in buffers)
        span = tile.span
        upstream = torch.index_select(grad, 0, rows[span], out=x)
        tile.multiply(upstream, second, hidden)
        weights_grad[span] = activate_backward(saved[span], weights[span], hidden, pre_grad)
        if trained:
            tile.add_weight_grads(upstream, hidden, fc2_grad)
            tile.add_weight_grads(pre_grad, torch.index_select(tokens, 0, rows[span], out=x), fc1_grad)
        if needed[0]:
            tokens_grad.index_add_(0, rows[span], tile.multiply(pre_grad, first, x).to(tokens_grad.dtype))
    grads = tokens_grad, weights_grad, fc1_grad, fc2_grad
    return [result if wanted else None for result, wanted in zip(grads, needed, strict=True)]


def looped(work: Work, fc1: Tensor, fc2: Tensor) -> Tensor:
    plan = work.rows, work.counts, torch.is_grad_enabled()
    with no_autocast(fc1.device):
        return _Looped.apply(work.tokens, work.weights.contiguous(), fc1, fc2, plan)
