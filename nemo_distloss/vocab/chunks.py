"""Walks a linear head a chunk of rows at a time, so that the logits never exist all at once.

Shapes: N rows, of which R count; C rows in a chunk; H hidden size; V real columns on this rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from nemo_distloss.distributed.groups import size_of
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import NUM_STATS, stat_dtype
from nemo_distloss.kernels.memory import fresh
from nemo_distloss.vocab.geometry import Shard, round_up
from nemo_distloss.vocab.softmax import Softmax

# Every chunk reads and writes the weight's whole gradient, so fewer chunks are faster.
_CHUNK_BYTES = {"cpu": 104 * 2**20}
_DEVICE_CHUNK_BYTES = 768 * 2**20
_MAX_CHUNK_ROWS = 8192
_ALIGN = 64
# A CPU's matrix product passes over its result several times, which is faster while that stays in cache.
_CPU_BLOCK_COLUMNS = 1024


def default_chunk_size(shard: Shard, dtype: torch.dtype, device: torch.device) -> int:
    """Rows in a chunk. Every chunk is a collective, so this uses only what all ranks of a group agree on."""
    ranks = size_of(shard.group)
    row_bytes = round_up(max(1, -(-shard.size // ranks)), _ALIGN) * dtype.itemsize
    rows = _CHUNK_BYTES.get(device.type, _DEVICE_CHUNK_BYTES) // row_bytes
    return min(_MAX_CHUNK_ROWS, max(_ALIGN, rows // _ALIGN * _ALIGN))


@cache
def _can_add_into_fp32(device: torch.device) -> bool:
    """Whether cuBLAS is reachable for that. Some builds of torch have ``out_dtype`` and still refuse it."""
    total, factor = (torch.zeros(8, 8, device=device, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except (TypeError, RuntimeError):
        return False
    return True


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """``total += left @ right``, where ``total`` may be wider than the factors. ``first`` overwrites it."""
    beta = 0 if first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda and _can_add_into_fp32(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        if first:
            total.zero_()
        step = max(1, 2**22 // max(1, *right.shape))
        for rows, factor in zip(total.split(step), left.split(step), strict=True):
            rows += factor @ right


@dataclass
class Gradients:
    hidden: Tensor | None  # [N, H], in the dtype of hidden
    weight: Tensor | None  # at least fp32, like bias
    bias: Tensor | None


@dataclass
class Chunk:
    span: slice  # its place among the rows that count
    hidden: Tensor  # [C, H]
    labels: Tensor  # [C]
    logits: Tensor  # [C, at least V], reused by the next chunk


@dataclass(frozen=True)
class Plan:
    """Everything about one use of the head that is not differentiable."""

    softmax: Softmax
    labels: Tensor  # [R]
    rows: Tensor | None  # [R] indices into the N rows; None: all of them, in order
    dtype: torch.dtype  # of the products
    chunk_size: int

    def spans(self) -> list[slice]:
        """Chunks of about equal size. With no rows there is still one, in which the widths are checked."""
        count = len(self.labels)
        chunks = max(1, -(-count // self.chunk_size))
        size = max(1, min(self.chunk_size, round_up(-(-count // chunks), _ALIGN)))
        return [slice(start, min(count, start + size)) for start in range(0, max(count, 1), size)]


class Walk:
    """One pass over the chunks of a plan."""

    def __init__(self, plan: Plan, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.plan, self.hidden, self.shape = plan, hidden, weight.shape
        self.valid = plan.softmax.shard.valid
        self.weight = weight[: self.valid].to(plan.dtype)
        self.bias = None if bias is None else bias[: self.valid].to(plan.dtype)

    def _project(self, hidden: Tensor, logits: Tensor) -> None:
        step = _CPU_BLOCK_COLUMNS if hidden.is_cpu else max(1, self.valid)
        for start in range(0, self.valid, step):
            block = slice(start, start + step)
            if self.bias is None:
                torch.mm(hidden, self.weight[block].T, out=logits[:, block])
            else:
                torch.addmm(self.bias[block], hidden, self.weight[block].T, out=logits[:, block])

    def chunks(self) -> Iterator[Chunk]:
        plan, spans = self.plan, self.plan.spans()
        buffer = fresh(self.weight, (spans[0].stop, round_up(self.valid, _ALIGN)))  # rows stay aligned
        for span in spans:
            labels = plan.labels[span]
            if plan.rows is None:  # a NaN in a row that does not count must not reach the weight's gradient
                hidden = torch.where(labels[:, None] < 0, 0, self.hidden[span]).to(plan.dtype)
            else:
                hidden = self.hidden.index_select(0, plan.rows[span]).to(plan.dtype)
            logits = buffer[: len(labels)]
            self._project(hidden, logits[:, : self.valid])
            yield Chunk(span, hidden, labels, logits)

    def stats(self, chunk: Chunk) -> Tensor:
        """On a wrong split the ranks' chunks may differ, so the first message, which finds that out, has one size."""
        room = min(len(self.plan.labels), _MAX_CHUNK_ROWS) if chunk.span.start == 0 else 0
        return self.plan.softmax.stats(chunk.logits, chunk.labels, room)

    def new_stats(self) -> Tensor:
        """One tensor for all chunks: a small one kept from each would pin the heap between their temporaries."""
        return self.weight.new_empty(len(self.plan.labels), NUM_STATS, dtype=stat_dtype(self.plan.dtype))

    def new_gradients(self, hidden: bool, weight: bool, bias: bool) -> Gradients:
        wide = stat_dtype(self.plan.dtype)
        grads = Gradients(
            self.hidden.new_zeros(self.hidden.shape) if hidden else None,
            fresh(self.weight, self.shape, wide) if weight else None,  # the first chunk fills it
            self.weight.new_zeros(self.shape[0], dtype=wide) if bias else None,
        )
        if grads.weight is not None:
            grads.weight[self.valid :] = 0
        return grads

    def backward(self, chunk: Chunk, factors: Tensor, grads: Gradients) -> None:
        """Turn the chunk's logits into their gradient, in place, and add what follows from it to ``grads``."""
        ops.row_grad_(chunk.logits, chunk.labels, factors, *self.plan.softmax.spec)
        grad = chunk.logits[:, : self.valid]
        if grads.hidden is not None:
            rows = chunk.span if self.plan.rows is None else self.plan.rows[chunk.span]
            grads.hidden[rows] = (grad @ self.weight).to(grads.hidden.dtype)
        if grads.weight is not None:
            _add_product(grads.weight[: self.valid], grad.T, chunk.hidden, first=chunk.span.start == 0)
        if grads.bias is not None:
            grads.bias[: self.valid] += grad.sum(0, dtype=grads.bias.dtype)
