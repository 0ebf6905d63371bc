"""The divergence kernel in Triton. It cuts its work as ``triton_kernel`` does, and has no atomics either.

Only a row's last block is masked, so the other loads are wide at any size of the vocabulary.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nemo_distloss.kernels.interface import PairSpec
from nemo_distloss.kernels.triton.common import block_size, cut_rows, on_device_of, tanh, warps_for


@triton.jit
def _log_probs(row, first, width, normalizer, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr):
    """Of the block that begins at column ``first``, with -inf past the row's end; and the slope of the cap."""
    real: tl.constexpr = normalizer.dtype.element_ty
    columns = first + tl.arange(0, BLOCK)
    if first + BLOCK <= width:  # noqa: SIM108
        u = tl.load(row + columns)
    else:
        u = tl.load(row + columns, mask=columns < width, other=0.0)
    u = u.to(real)
    slope = tl.full((BLOCK,), 1.0, real)
    if SOFTCAP != 0:
        squashed = tanh(u / SOFTCAP)
        u = SOFTCAP * squashed
        slope -= squashed * squashed
    log_probs = (u - tl.load(normalizer)) * SCALE - tl.load(normalizer + 1)
    return tl.where(columns < width, log_probs, float("-inf")), slope


@triton.jit
def _log_mixture(log_q, log_p, KIND: tl.constexpr, BETA: tl.constexpr):
    if KIND == "forward_kl":
        log_m = log_q
    elif KIND == "reverse_kl":
        log_m = log_p
    else:
        mixture = BETA * tl.exp(log_p) + (1 - BETA) * tl.exp(log_q)
        log_m = tl.log(tl.where(mixture < 1.2e-38, 1.2e-38, mixture))
    return log_m


@triton.jit
def _weighted(log_probs, subtracted):
    probs = tl.exp(log_probs)
    return probs * (tl.where(probs == 0, 0.0, log_probs) - tl.where(probs == 0, 0.0, subtracted))


@triton.jit(do_not_specialize=["stride", "teacher_stride", "span"])
def sums_kernel(
    logits,
    teacher,
    labels,
    normalizers,
    sums,
    stride: tl.int64,
    teacher_stride: tl.int64,
    width: tl.int32,
    span: tl.int32,
    KIND: tl.constexpr,
    BETA: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    student_row = logits + row * stride * ALIGN
    teacher_row = teacher + row * teacher_stride * ALIGN
    normalizer = normalizers + row * 4
    block = part * span
    last = tl.where(tl.load(labels + row) < 0, block, tl.minimum(block + span, tl.cdiv(width, BLOCK)))

    of_teacher = tl.zeros((BLOCK,), sums.dtype.element_ty)
    of_student = tl.zeros((BLOCK,), sums.dtype.element_ty)
    while block < last:
        log_q = _log_probs(student_row, block * BLOCK, width, normalizer, SCALE, SOFTCAP, BLOCK)[0]
        log_p = _log_probs(teacher_row, block * BLOCK, width, normalizer + 2, SCALE, TEACHER_SOFTCAP, BLOCK)[0]
        log_m = _log_mixture(log_q, log_p, KIND, BETA)
        if KIND != "reverse_kl":
            of_teacher += _weighted(log_p, log_m)
        if KIND != "forward_kl":
            of_student += _weighted(log_q, log_m)
        block += 1

    out = sums + (part * tl.num_programs(0).to(tl.int64) + row) * 2
    tl.store(out, tl.sum(of_teacher, 0))
    tl.store(out + 1, tl.sum(of_student, 0))


@triton.jit(do_not_specialize=["stride", "teacher_stride"])
def grad_kernel(
    logits,
    teacher,
    labels,
    factors,
    stride: tl.int64,
    teacher_stride: tl.int64,
    width: tl.int32,
    KIND: tl.constexpr,
    BETA: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    TEACHER_SOFTCAP: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tiles = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    first = tl.program_id(0) % tiles * BLOCK
    student_row = logits + row * stride * ALIGN
    teacher_row = teacher + row * teacher_stride * ALIGN
    numbers = factors + row * 6

    grad = tl.zeros((BLOCK,), factors.dtype.element_ty)
    if tl.load(labels + row) >= 0:
        log_q, slope = _log_probs(student_row, first, width, numbers, SCALE, SOFTCAP, BLOCK)
        log_p = _log_probs(teacher_row, first, width, numbers + 2, SCALE, TEACHER_SOFTCAP, BLOCK)[0]
        if KIND == "forward_kl":
            grad = tl.exp(log_q) - tl.exp(log_p)
        else:
            grad = _weighted(log_q, _log_mixture(log_q, log_p, KIND, BETA) + tl.load(numbers + 4))
        grad *= tl.load(numbers + 5) * slope

    columns = first + tl.arange(0, BLOCK)
    if first + BLOCK <= width:
        tl.store(student_row + columns, grad.to(logits.dtype.element_ty))
    else:
        tl.store(student_row + columns, grad.to(logits.dtype.element_ty), mask=columns < width)


def _arguments(logits: Tensor, teacher: Tensor, spec: PairSpec) -> dict[str, Any]:
    """The strides go divided by ALIGN, so the compiler can see that every row starts at a multiple of it."""
    vector = 16 // min(logits.element_size(), teacher.element_size())
    align = 1 if logits.stride(0) % vector or teacher.stride(0) % vector else vector
    block = block_size(logits.shape[1])
    return {
        "stride": logits.stride(0) // align,
        "teacher_stride": teacher.stride(0) // align,
        "width": logits.shape[1],
        **{name.upper(): value for name, value in spec._asdict().items()},
        "ALIGN": align,
        "BLOCK": block,
        "num_warps": warps_for(block),
    }


def divergence_sums(logits: Tensor, teacher: Tensor, labels: Tensor, normalizers: Tensor, spec: PairSpec) -> Tensor:
    rows, width = logits.shape
    arguments = _arguments(logits, teacher, spec)
    span, parts = cut_rows(rows, triton.cdiv(width, arguments["BLOCK"]))
    sums = normalizers.new_empty(parts, rows, 2)
    with on_device_of(logits):
        sums_kernel[rows, parts](logits, teacher, labels, normalizers, sums, span=span, **arguments)
    return sums[0] if parts == 1 else sums.sum(0)


def divergence_grad(logits: Tensor, teacher: Tensor, labels: Tensor, factors: Tensor, spec: PairSpec) -> None:
    rows, width = logits.shape
    arguments = _arguments(logits, teacher, spec)
    with on_device_of(logits):
        grad_kernel[(rows * triton.cdiv(width, arguments["BLOCK"]),)](logits, teacher, labels, factors, **arguments)
