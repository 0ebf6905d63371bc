"""The steps on labels and weights that come before any logits. In torch, each would take about ten launches.

Both need a sum over all the tokens before they can write, so one program walks over them twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss.kernels.interface import LABEL_WRAP
from nemo_distloss.kernels.triton.common import on_device_of

_BLOCK = 2048
_WARPS = 16
_LABEL_WRAP = tl.constexpr(LABEL_WRAP)


@triton.jit
def _load_tokens(labels, weights, places, rows, ignore_index, real: tl.constexpr):
    inside = places < rows
    label = tl.load(labels + places, mask=inside, other=0)
    unmasked = inside & (label != ignore_index)
    weight = unmasked.to(real)
    if weights is not None:
        given = tl.load(weights + places, mask=inside, other=0)
        unmasked &= given != 0
        weight = tl.where(unmasked, given.to(real), 0.0)
    label %= _LABEL_WRAP  # which keeps the label's sign
    return tl.where(unmasked, tl.where(label < 0, label + _LABEL_WRAP, label), -1), weight


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def mask_kernel(
    labels,
    weights,
    new_labels,
    new_weights,
    rows: tl.int64,
    ignore_index: tl.int64,
    FOR_MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    real: tl.constexpr = new_weights.dtype.element_ty
    divisor = tl.full((), 1, real)
    if FOR_MEAN:
        sums = tl.zeros((BLOCK,), real)
        start = tl.zeros((), tl.int64)
        while start < rows:
            sums += _load_tokens(labels, weights, start + tl.arange(0, BLOCK), rows, ignore_index, real)[1]
            start += BLOCK
        total = tl.sum(sums, 0)
        divisor = tl.where(total == 0, divisor, total)
    start = tl.zeros((), tl.int64)
    while start < rows:
        places = start + tl.arange(0, BLOCK)
        label, weight = _load_tokens(labels, weights, places, rows, ignore_index, real)
        if FOR_MEAN:
            weight /= divisor
        tl.store(new_labels + places, label, mask=places < rows)
        tl.store(new_weights + places, weight, mask=places < rows)
        start += BLOCK


@triton.jit(do_not_specialize=["rows"])
def partition_kernel(labels, order, new_labels, count, rows: tl.int64, BLOCK: tl.constexpr):
    total = tl.zeros((), tl.int64)
    start = tl.zeros((), tl.int64)
    while start < rows:
        places = start + tl.arange(0, BLOCK)
        total += tl.sum((tl.load(labels + places, mask=places < rows, other=-1) >= 0).to(tl.int32), 0)
        start += BLOCK
    tl.store(count, total)

    in_earlier_blocks = tl.zeros((), tl.int64)
    start = tl.zeros((), tl.int64)
    while start < rows:
        places = start + tl.arange(0, BLOCK)
        label = tl.load(labels + places, mask=places < rows, other=-1)
        unmasked = (label >= 0).to(tl.int32)
        unmasked_before = in_earlier_blocks + tl.cumsum(unmasked, 0) - unmasked
        target = tl.where(label >= 0, unmasked_before, total + places - unmasked_before)
        tl.store(order + target, places, mask=places < rows)
        tl.store(new_labels + target, label, mask=places < rows)
        in_earlier_blocks += tl.sum(unmasked, 0)
        start += BLOCK


def mask_tokens(
    labels: Tensor, weights: Tensor | None, ignore_index: int, dtype: torch.dtype, for_mean: bool
) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(labels), torch.empty_like(labels, dtype=dtype)
    with on_device_of(labels):
        mask_kernel[(1,)](labels, weights, *results, len(labels), ignore_index, for_mean, _BLOCK, num_warps=_WARPS)
    return results


def unmasked_first(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(labels), torch.empty_like(labels), labels.new_empty(())
    with on_device_of(labels):
        partition_kernel[(1,)](labels, *results, len(labels), _BLOCK, num_warps=_WARPS)
    return results
