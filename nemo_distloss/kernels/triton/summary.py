"""The Triton kernel's two small steps, one launch each. The torch kernel has the same formulas in torch."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss.kernels.interface import NUM_FACTORS, SUM_UNIT, empty_finished_rows
from nemo_distloss.kernels.triton.common import on_device_of

_ROWS = 128  # for each program
_SUM_UNIT = tl.constexpr(SUM_UNIT)


@triton.jit
def _is_known_split(widths, stride, ranks, size):
    pitch = tl.cdiv(size, ranks)
    first = tl.load(widths)
    are_equal = first >= pitch
    have_short_tail = first == pitch
    rank = 1
    while rank < ranks:
        width = tl.load(widths + rank * stride)
        are_equal &= width == first
        have_short_tail &= width == tl.minimum(tl.maximum(size - rank * pitch, 0), pitch)
        rank += 1
    return are_equal | have_short_tail


@triton.jit(do_not_specialize=["rows", "num_parts", "part_stride", "width_stride", "size"])
def finish_kernel(
    parts,
    labels,
    widths,
    stats,
    log_prob,
    log_sum_exp,
    mean_log_prob,
    entropy,
    argmax,
    rows: tl.int64,
    num_parts: tl.int32,
    part_stride: tl.int64,
    width_stride: tl.int64,
    size: tl.int32,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
):
    real: tl.constexpr = stats.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = row < rows
    label = tl.load(labels + row, mask=inside, other=-1)
    counts = label >= 0
    if widths is not None:
        tl.device_assert(
            _is_known_split(widths, width_stride, num_parts, size),
            "the shards of the vocabulary must have equal widths that cover it, or with Vocab.size a short tail",
        )
    tl.device_assert(label < size, "labels must be in the vocabulary or equal ignore_index")

    maximum = tl.load(parts + row * 6, mask=counts, other=0.0)
    best = tl.load(parts + row * 6 + 5, mask=counts, other=0.0)
    part = 1
    while part < num_parts:
        source = parts + part * part_stride + row * 6
        top = tl.load(source, mask=counts, other=0.0)
        best = tl.where(top > maximum, tl.load(source + 5, mask=counts, other=0.0), best)
        maximum = tl.where(top > maximum, top, maximum)
        part += 1

    sum_exp = tl.zeros((ROWS,), real)
    target = tl.zeros((ROWS,), real)
    total = tl.zeros((ROWS,), real)
    sum_ed = tl.zeros((ROWS,), real)
    part = 0
    while part < num_parts:
        source = parts + part * part_stride + row * 6
        top = tl.load(source, mask=counts, other=0.0)
        exps = tl.load(source + 1, mask=counts, other=0.0)
        shift = (top - maximum) * SCALE
        weight = tl.where(top == float("-inf"), 0.0, tl.exp(shift))
        sum_exp += weight * exps
        target += tl.load(source + 2, mask=counts, other=0.0)
        total += tl.load(source + 3, mask=counts, other=0.0)
        sum_ed += weight * (tl.load(source + 4, mask=counts, other=0.0) + tl.where(weight == 0, 0.0, shift) * exps)
        part += 1

    tl.store(stats + row * 6, maximum, mask=inside)
    tl.store(stats + row * 6 + 1, sum_exp, mask=inside)
    tl.store(stats + row * 6 + 2, target, mask=inside)
    tl.store(stats + row * 6 + 3, total, mask=inside)
    tl.store(stats + row * 6 + 4, sum_ed, mask=inside)
    tl.store(stats + row * 6 + 5, best, mask=inside)

    sum_exp = tl.where(counts, sum_exp, 1.0)
    log_sum = tl.log(sum_exp)
    tl.store(log_prob + row, (target - maximum) * SCALE - log_sum, mask=inside)
    tl.store(log_sum_exp + row, maximum * SCALE + log_sum, mask=inside)
    tl.store(mean_log_prob + row, (total / (size * _SUM_UNIT) - maximum) * SCALE - log_sum, mask=inside)
    tl.store(entropy + row, log_sum - sum_ed / sum_exp, mask=inside)
    tl.store(argmax + row, tl.where(counts, best.to(tl.int64), -1), mask=inside)


@triton.jit(
    do_not_specialize=["log_prob_stride", "log_sum_exp_stride", "mean_stride", "entropy_stride", "rows", "size"]
)
def factors_kernel(
    stats,
    labels,
    factors,
    log_prob,
    log_sum_exp,
    mean_log_prob,
    entropy,
    log_prob_stride: tl.int64,
    log_sum_exp_stride: tl.int64,
    mean_stride: tl.int64,
    entropy_stride: tl.int64,
    rows: tl.int64,
    size: tl.int32,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = row < rows
    counts = tl.load(labels + row, mask=inside, other=-1) >= 0
    sum_exp = tl.load(stats + row * 6 + 1, mask=counts, other=1.0)

    a = tl.zeros_like(sum_exp)
    b = tl.zeros_like(sum_exp)
    c = tl.zeros_like(sum_exp)
    t = tl.zeros_like(sum_exp)
    if log_prob is not None:
        t = tl.load(log_prob + row * log_prob_stride, mask=counts, other=0.0)
        a -= t
    if log_sum_exp is not None:
        a += tl.load(log_sum_exp + row * log_sum_exp_stride, mask=counts, other=0.0)
    if mean_log_prob is not None:
        grad = tl.load(mean_log_prob + row * mean_stride, mask=counts, other=0.0)
        a -= grad
        c = grad / size
    if entropy is not None:
        grad = tl.load(entropy + row * entropy_stride, mask=counts, other=0.0)
        a += grad * tl.load(stats + row * 6 + 4, mask=counts, other=0.0) / sum_exp
        b = -grad / sum_exp

    tl.store(factors + row * 5, tl.load(stats + row * 6, mask=counts, other=0.0), mask=inside)
    tl.store(factors + row * 5 + 1, a / sum_exp * SCALE, mask=inside)
    tl.store(factors + row * 5 + 2, b * SCALE, mask=inside)
    tl.store(factors + row * 5 + 3, c * SCALE, mask=inside)
    tl.store(factors + row * 5 + 4, t * SCALE, mask=inside)


def finish_rows(
    parts: Tensor, labels: Tensor, scale: float, size: int, widths: Tensor | None = None
) -> tuple[Tensor, ...]:
    rows = len(labels)
    results = empty_finished_rows(parts)
    layout = rows, len(parts), parts.stride(0), 0 if widths is None else widths.stride(0), size
    with on_device_of(parts):
        launch = finish_kernel[(triton.cdiv(rows, _ROWS),)]
        launch(parts, labels, widths, *results, *layout, SCALE=scale, ROWS=_ROWS, debug=True)  # which keeps assertions
    return results


def grad_factors(stats: Tensor, labels: Tensor, grads: Sequence[Tensor | None], scale: float, size: int) -> Tensor:
    rows = len(labels)
    factors = stats.new_empty(rows, NUM_FACTORS)
    strides = [0 if grad is None else grad.stride(0) for grad in grads]  # that of a sum's gradient is 0 too
    with on_device_of(stats):
        launch = factors_kernel[(triton.cdiv(rows, _ROWS),)]
        launch(stats, labels, factors, *grads, *strides, rows, size, SCALE=scale, ROWS=_ROWS)
    return factors
