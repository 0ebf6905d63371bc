"""The GPU kernel, in Triton.

The statistics take one program a row, which keeps a running maximum as it walks. When there are too
few rows to fill the device, each row is cut into spans whose statistics are merged like those of
ranks. The gradient takes one program a tile. There are no atomics, so runs repeat exactly.

Nothing that depends on the number of tokens is a compile-time constant or a specialised argument.
Alignment is declared through ``ALIGN`` instead of being inferred from the strides for that reason.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss._numbers import round_up
from nemo_distloss.kernels.interface import MAX_VOCABULARY, NUM_STATS, SUM_UNIT, RowSpec, stat_dtype
from nemo_distloss.kernels.triton.common import block_size, cut_rows, on_device_of, tanh, warps_for
from nemo_distloss.kernels.triton.divergence import divergence_grad, divergence_sums
from nemo_distloss.kernels.triton.gathered import gathered_dots, gathered_sums
from nemo_distloss.kernels.triton.matmul import wide_matmul
from nemo_distloss.kernels.triton.summary import finish_rows, grad_factors
from nemo_distloss.kernels.triton.tokens import mask_tokens, unmasked_first

__all__ = [
    "divergence_grad",
    "divergence_sums",
    "finish_rows",
    "gathered_dots",
    "gathered_sums",
    "grad_factors",
    "mask_tokens",
    "row_grad",
    "row_stats",
    "unmasked_first",
    "wide_matmul",
]

_SUM_UNIT = tl.constexpr(SUM_UNIT)


@triton.jit
def _row_offset(row, inner, outer_stride, inner_stride, ALIGN: tl.constexpr):
    """The strides come divided by ALIGN, so the compiler can see that the offset is a multiple of it."""
    return (row // inner * outer_stride + row % inner * inner_stride) * ALIGN


@triton.jit(do_not_specialize=["inner", "outer_stride", "inner_stride", "span"])
def stats_kernel(
    logits,
    labels,
    stats,
    inner: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    span: tl.int32,
    start: tl.int32,
    valid: tl.int32,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WITH_SUM: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    WITH_ARGMAX: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    real: tl.constexpr = stats.dtype.element_ty
    label = tl.load(labels + row)
    x_row = logits + _row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    readable = tl.cdiv(valid, ALIGN) * ALIGN  # a mask that is constant over a vector keeps the loads wide
    first = part * span
    last = tl.where(label < 0, first, tl.minimum(first + span, tl.cdiv(valid, BLOCK)))

    top = tl.full((), float("-inf"), real)  # before the cap
    maximum = tl.full((), float("-inf"), real)
    top_block = first
    sum_exp = tl.zeros((BLOCK,), real)
    sum_ed = tl.zeros((BLOCK,), real)
    total = tl.zeros((BLOCK,), real)
    block = first
    while block < last:
        columns = block * BLOCK + tl.arange(0, BLOCK)
        inside = columns < valid
        u = tl.where(inside, tl.load(x_row + columns, mask=columns < readable).to(real), float("-inf"))
        block_top = tl.max(u, 0)
        top_block = tl.where(block_top > top, block, top_block)
        top = tl.maximum(top, block_top)
        raised = top
        if SOFTCAP != 0:
            u = tl.where(inside, SOFTCAP * tanh(u / SOFTCAP), float("-inf"))
            raised = SOFTCAP * tanh(top / SOFTCAP)
        shift = tl.where(raised == float("-inf"), 0.0, raised)
        moved = (maximum - shift) * SCALE
        weight = tl.exp(moved)
        d = (u - shift) * SCALE
        e = tl.exp(d)
        if WITH_ENTROPY:
            sum_ed = weight * (sum_ed + tl.where(weight == 0, 0.0, moved) * sum_exp)
            sum_ed += e * tl.where(e == 0, 0.0, d)
        if WITH_SUM:
            total += tl.where(inside, u * _SUM_UNIT, 0.0)
        sum_exp = sum_exp * weight + e
        maximum = raised
        block += 1

    column = label - start
    here = (column >= first * BLOCK) & (column < tl.minimum(last * BLOCK, valid))
    target = tl.load(x_row + column, mask=here, other=0.0).to(real)
    if SOFTCAP != 0:
        target = SOFTCAP * tanh(target / SOFTCAP)
    best = tl.zeros((), real)
    if WITH_ARGMAX:  # only the block that holds the maximum is read again
        candidates = top_block * BLOCK + tl.arange(0, BLOCK)
        again = tl.load(x_row + candidates, mask=(candidates < readable) & (label >= 0)).to(real)
        best = (start + tl.min(tl.where(again == top, candidates, valid - 1), 0)).to(real)

    out = stats + (part * tl.num_programs(0).to(tl.int64) + row) * 6
    tl.store(out + 0, tl.where(label < 0, 0.0, maximum))
    tl.store(out + 1, tl.sum(sum_exp, 0))
    tl.store(out + 2, target)
    tl.store(out + 3, tl.sum(total, 0))
    tl.store(out + 4, tl.sum(sum_ed, 0))
    tl.store(out + 5, tl.where(label < 0, 0.0, best))


@triton.jit
def _write_grad(
    x_row,
    out_row,
    factors,
    columns,
    stored,
    label,
    start,
    valid,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
):
    maximum = tl.load(factors)
    a = tl.load(factors + 1)
    c = tl.load(factors + 3)
    t = tl.load(factors + 4)
    u = tl.load(x_row + columns, mask=stored & (label >= 0), other=0.0).to(factors.dtype.element_ty)
    if SOFTCAP != 0:
        squashed = tanh(u / SOFTCAP)
        u = SOFTCAP * squashed
    d = (u - tl.where(maximum == float("-inf"), 0.0, maximum)) * SCALE
    e = tl.exp(d)
    grad = e * a
    if WITH_ENTROPY:
        grad += e * tl.load(factors + 2) * tl.where(e == 0, 0.0, d)
    grad += tl.where(columns == (label - start).to(tl.int32), c + t, c)
    if SOFTCAP != 0:
        grad *= 1.0 - squashed * squashed
    grad = tl.where((columns < valid) & (label >= 0), grad, 0.0)
    tl.store(out_row + columns, grad.to(out_row.dtype.element_ty), mask=stored)


@triton.jit(do_not_specialize=["inner", "outer_stride", "inner_stride", "out_outer_stride", "out_inner_stride"])
def grad_kernel(
    logits,
    labels,
    factors,
    out,
    inner: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    out_outer_stride: tl.int64,
    out_inner_stride: tl.int64,
    width: tl.int32,
    start: tl.int32,
    valid: tl.int32,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_TAIL: tl.constexpr,
):
    tiles = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    label = tl.load(labels + row)
    x_row = logits + _row_offset(row, inner, outer_stride, inner_stride, ALIGN)
    out_row = out + _row_offset(row, inner, out_outer_stride, out_inner_stride, ALIGN)
    own = factors + row * 5
    in_vectors = width // ALIGN * ALIGN
    columns = tile * BLOCK + tl.arange(0, BLOCK)
    _write_grad(x_row, out_row, own, columns, columns < in_vectors, label, start, valid, SCALE, SOFTCAP, WITH_ENTROPY)
    if HAS_TAIL:  # noqa: SIM102 (the compiler makes this test, and the kernel the next)
        if tile == tiles - 1:
            rest = in_vectors + tl.arange(0, ALIGN)
            _write_grad(x_row, out_row, own, rest, rest < width, label, start, valid, SCALE, SOFTCAP, WITH_ENTROPY)


def _alignment(*tensors: Tensor) -> int:
    """How many elements every row's start is a multiple of: 16 bytes' worth, or 1.

    The statistics read a row's last vector whole, so the last row's must lie in the tensor's memory.
    """
    vector = 16 // tensors[0].element_size()
    for tensor in tensors:
        outer, inner, width = tensor.shape
        outer_stride, inner_stride, _ = tensor.stride()
        end = (
            tensor.storage_offset() + (outer - 1) * outer_stride + (inner - 1) * inner_stride + round_up(width, vector)
        )
        if outer_stride % vector or inner_stride % vector or end * tensor.itemsize > tensor.untyped_storage().nbytes():
            return 1
    return vector


def _strides(tensor: Tensor, align: int) -> tuple[int, int]:
    return tensor.stride(0) // align, tensor.stride(1) // align


def _constants(spec: RowSpec, align: int, block: int) -> dict[str, Any]:
    return {
        "SCALE": spec.scale,
        "SOFTCAP": spec.softcap,
        "WITH_ENTROPY": spec.with_entropy,
        "ALIGN": align,
        "BLOCK": block,
        "num_warps": warps_for(block),
    }


def row_stats(logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor:
    rows, align, block = len(labels), _alignment(logits), block_size(logits.shape[2])
    span, parts = cut_rows(rows, triton.cdiv(spec.valid, block))
    stats = logits.new_empty(parts, rows, NUM_STATS, dtype=stat_dtype(logits.dtype))
    shape = (logits.shape[1], *_strides(logits, align), span, spec.start, spec.valid)
    wanted = {"WITH_SUM": spec.with_sum, "WITH_ARGMAX": spec.with_argmax}
    with on_device_of(logits):
        stats_kernel[rows, parts](logits, labels, stats, *shape, **wanted, **_constants(spec, align, block))
    return stats[0] if parts == 1 else finish_rows(stats, labels, spec.scale, MAX_VOCABULARY)[0]


def row_grad(logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None:
    _, inner, width = logits.shape
    align, block = _alignment(logits, out), block_size(width)
    shape = (inner, *_strides(logits, align), *_strides(out, align), width, spec.start, spec.valid)
    with on_device_of(logits):
        launch = grad_kernel[(len(labels) * triton.cdiv(width, block),)]
        launch(logits, labels, factors, out, *shape, HAS_TAIL=width % align > 0, **_constants(spec, align, block))
