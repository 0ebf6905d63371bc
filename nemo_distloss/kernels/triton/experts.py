"""What stands between the experts' GEMMs, in Triton. activation.py and rows.py define what is computed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss.kernels.triton.common import on_device_of

_BLOCK = 1024  # with Triton's default of four warps, each thread then moves 16 bytes of bf16 at once


@triton.jit
def _activation(x, GATED: tl.constexpr):
    """SiLU or GELU, and its slope."""
    if GATED:
        share = tl.sigmoid(x)
        density = share * (1.0 - share)
    else:
        share = 0.5 + 0.5 * tl.erf(x * tl.full((), 0.7071067811865476, x.dtype))
        density = tl.exp(-0.5 * x * x) * tl.full((), 0.3989422804014327, x.dtype)
    return x * share, share + x * density


@triton.jit
def forward_kernel(pre, weights, hidden, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(weights + row)
    first = row * (2 * WIDTH if GATED else WIDTH) + columns
    value, _ = _activation(tl.load(pre + first, mask=inside, other=0.0).to(weight.dtype), GATED)
    if GATED:
        value *= tl.load(pre + first + WIDTH, mask=inside, other=0.0).to(weight.dtype)
    tl.store(hidden + row * WIDTH + columns, (value * weight).to(hidden.dtype.element_ty), mask=inside)


@triton.jit
def backward_kernel(
    pre, weights, hidden, pre_grad, weights_grad, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    totals = tl.zeros((BLOCK,), weight.dtype)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        first = row * (2 * WIDTH if GATED else WIDTH) + columns
        result = hidden + row * WIDTH + columns
        upstream = tl.load(result, mask=inside, other=0.0).to(weight.dtype)
        value, slope = _activation(tl.load(pre + first, mask=inside, other=0.0).to(weight.dtype), GATED)
        if GATED:
            up = tl.load(pre + first + WIDTH, mask=inside, other=0.0).to(weight.dtype)
            tl.store(pre_grad + first + WIDTH, (upstream * weight * value).to(pre_grad.dtype.element_ty), mask=inside)
            value *= up
            slope *= up
        totals += upstream * value
        tl.store(pre_grad + first, (upstream * weight * slope).to(pre_grad.dtype.element_ty), mask=inside)
        tl.store(result, (value * weight).to(hidden.dtype.element_ty), mask=inside)
    tl.store(weights_grad + row, tl.sum(totals, 0))


@triton.jit
def gather_sum_kernel(rows, places, out, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    for choice in tl.static_range(K):  # unrolled, so that all of a token's loads are in flight together
        place = tl.load(places + token * K + choice)
        total += tl.load(rows + place * WIDTH + columns, mask=inside & (place >= 0), other=0.0).to(total.dtype)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), mask=inside)


def _block(width: int) -> int:
    return min(_BLOCK, max(128, triton.next_power_of_2(width)))


def activate(pre: Tensor, weights: Tensor, hidden: Tensor) -> None:
    rows, width = hidden.shape
    block = _block(width)
    with on_device_of(pre):
        forward_kernel[rows, triton.cdiv(width, block)](pre, weights, hidden, width, pre.shape[1] > width, block)


def activate_backward(pre: Tensor, weights: Tensor, hidden: Tensor, pre_grad: Tensor) -> Tensor:
    rows, width = hidden.shape
    weights_grad = torch.empty_like(weights)
    is_gated = pre.shape[1] > width
    with on_device_of(pre):
        backward_kernel[(rows,)](pre, weights, hidden, pre_grad, weights_grad, width, is_gated, _block(width))
    return weights_grad


def gather_sum(rows: Tensor, places: Tensor) -> Tensor:
    tokens, k = places.shape
    width = rows.shape[1]
    block = _block(width)
    out = rows.new_empty(tokens, width)
    with on_device_of(rows):
        gather_sum_kernel[tokens, triton.cdiv(width, block)](rows, places, out, k, width, block)
    return out
