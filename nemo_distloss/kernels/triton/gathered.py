"""The kernels of a support. Each result belongs to one program, which gathers a few rows at a time for it."""

import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.kernels.triton.common import on_device_of

_ENTRIES = 8  # rows that a program gathers at once; most supports are small
_BLOCK = 512
_WARPS = 4


@triton.jit(do_not_specialize=["count"])
def dots_kernel(
    hidden, weight, columns, dots, count: tl.int32, width: tl.int32, ENTRIES: tl.constexpr, BLOCK: tl.constexpr
):
    real: tl.constexpr = dots.dtype.element_ty
    parts = tl.cdiv(count, ENTRIES)
    row = (tl.program_id(0) // parts).to(tl.int64)
    entries = tl.program_id(0) % parts * ENTRIES + tl.arange(0, ENTRIES)
    column = tl.load(columns + row * count + entries, mask=entries < count, other=-1)
    sums = tl.zeros((ENTRIES, BLOCK), real)
    start = tl.where(tl.max(column, 0) < 0, tl.cdiv(width, BLOCK), 0)
    while start * BLOCK < width:
        features = start * BLOCK + tl.arange(0, BLOCK)
        inside = features < width
        states = tl.load(hidden + row * width + features, mask=inside, other=0.0).to(real)
        is_read = (column >= 0)[:, None] & inside[None, :]
        rows = tl.load(weight + column[:, None] * width + features[None, :], mask=is_read, other=0.0).to(real)
        sums += rows * states[None, :]
        start += 1
    tl.store(dots + row * count + entries, tl.where(column >= 0, tl.sum(sums, 1), 0.0), mask=entries < count)


@triton.jit
def sums_kernel(
    out, source, index, scales, offsets, width: tl.int32, ADD: tl.constexpr, ENTRIES: tl.constexpr, BLOCK: tl.constexpr
):
    real: tl.constexpr = scales.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = features < width
    first = tl.load(offsets + row)
    end = tl.load(offsets + row + 1)
    sums = tl.zeros((ENTRIES, BLOCK), real)
    start = first
    while start < end:
        entries = start + tl.arange(0, ENTRIES)
        scale = tl.load(scales + entries, mask=entries < end, other=0.0)
        place = tl.load(index + entries, mask=entries < end, other=0)
        is_read = (scale != 0)[:, None] & inside[None, :]
        rows = tl.load(source + place[:, None] * width + features[None, :], mask=is_read, other=0.0).to(real)
        sums += scale[:, None] * rows
        start += ENTRIES
    total = tl.sum(sums, 0)
    target = out + row * width + features
    if ADD:
        inside &= end > first
        total += tl.load(target, mask=inside, other=0.0).to(real)
    tl.store(target, total.to(out.dtype.element_ty), mask=inside)


def gathered_dots(hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
    rows, count = columns.shape
    dots = hidden.new_empty(rows, count, dtype=stat_dtype(hidden.dtype))
    with on_device_of(hidden):
        launch = dots_kernel[(rows * triton.cdiv(count, _ENTRIES),)]
        launch(hidden, weight, columns, dots, count, hidden.shape[1], _ENTRIES, _BLOCK, num_warps=_WARPS)
    return dots


def gathered_sums(out: Tensor, source: Tensor, index: Tensor, scales: Tensor, offsets: Tensor, add: bool) -> None:
    rows, width = out.shape
    with on_device_of(out):
        launch = sums_kernel[rows, triton.cdiv(width, _BLOCK)]
        launch(out, source, index, scales, offsets, width, add, _ENTRIES, _BLOCK, num_warps=_WARPS)
