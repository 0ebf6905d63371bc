"""Several experts' GEMMs on a CPU, each on its own run of rows. Every tensor is contiguous.

Threads share one small GEMM badly. MKL's batched GEMM gives each thread whole ones, of any sizes, but torch calls
it only for equal sizes. So where torch is built with MKL, fp32 and fp64 call it directly.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss.kernels.backends import backend_of

_ROW_MAJOR = 101  # from cblas.h
_AS_IT_IS = 111
_TRANSPOSED = 112
_MKL = {torch.float32: ("cblas_sgemm_batch", ctypes.c_float), torch.float64: ("cblas_dgemm_batch", ctypes.c_double)}


class _Matrices(NamedTuple):
    """One operand of each GEMM."""

    addresses: list[int]
    stride: int  # between its rows as they are stored
    is_transposed: bool = False


@cache
def _mkl_function(dtype: torch.dtype) -> Any:
    if dtype not in _MKL or not torch.backends.mkl.is_available():
        return None
    return getattr(ctypes.CDLL(torch._C.__file__), _MKL[dtype][0], None)


def _is_batched(out: Tensor, sizes: Sequence[int]) -> bool:
    return len(sizes) > 1 and backend_of(out) == "cpu" and _mkl_function(out.dtype) is not None


def _runs(rows: Tensor, sizes: Sequence[int], is_transposed: bool = False) -> _Matrices:
    width = rows.shape[1]
    steps = (size * width * rows.itemsize for size in sizes[:-1])
    return _Matrices(list(accumulate(steps, initial=rows.data_ptr())), width, is_transposed)


def _of_experts(stacked: Tensor, experts: Sequence[int], is_transposed: bool = False) -> _Matrices:
    _, height, width = stacked.shape
    start = stacked.data_ptr()
    step = height * width * stacked.itemsize
    return _Matrices([start + expert * step for expert in experts], width, is_transposed)


def _batched(
    dtype: torch.dtype,
    shapes: list[tuple[int, int, int]],
    left: _Matrices,
    right: _Matrices,
    out: _Matrices,
    adds_first: bool = False,
) -> None:
    """``shapes`` has each GEMM's height, width and inner size."""
    count = len(shapes)

    def array(kind: Any, values: Sequence[float]) -> Any:
        return (kind * count)(*values)

    def located(matrices: _Matrices) -> tuple[Any, Any]:
        return array(ctypes.c_void_p, matrices.addresses), array(ctypes.c_int, [matrices.stride] * count)

    real = _MKL[dtype][1]
    _mkl_function(dtype)(
        _ROW_MAJOR,
        *(array(ctypes.c_int, [_TRANSPOSED if each.is_transposed else _AS_IT_IS] * count) for each in (left, right)),
        *(array(ctypes.c_int, sizes) for sizes in zip(*shapes, strict=True)),
        array(real, [1] * count),
        *located(left),
        *located(right),
        array(real, [adds_first, *[0] * (count - 1)]),
        *located(out),
        count,
        array(ctypes.c_int, [1] * count),
    )


def multiply(
    rows: Tensor, stacked: Tensor, experts: Sequence[int], sizes: Sequence[int], out: Tensor, *, transposed: bool
) -> Tensor:
    """Fill ``out`` with each run of ``rows`` times its expert's matrix, or that ``transposed``. Return it."""
    if _is_batched(out, sizes):
        shapes = [(size, out.shape[1], rows.shape[1]) for size in sizes]
        _batched(out.dtype, shapes, _runs(rows, sizes), _of_experts(stacked, experts, transposed), _runs(out, sizes))
        return out
    stacked = stacked.mT if transposed else stacked
    for expert, part, result in zip(experts, rows.split(list(sizes)), out.split(list(sizes)), strict=True):
        torch.mm(part, stacked[expert], out=result)
    return out


def weight_grads(
    upstream: Tensor, inputs: Tensor, experts: Sequence[int], sizes: Sequence[int], grads: Tensor, *, adds_first: bool
) -> None:
    """Write each run's ``upstream.T @ inputs`` to its expert's matrix of ``grads``. The first may be added instead."""
    if _is_batched(grads, sizes):
        shapes = [(upstream.shape[1], inputs.shape[1], size) for size in sizes]
        operands = _runs(upstream, sizes, is_transposed=True), _runs(inputs, sizes), _of_experts(grads, experts)
        _batched(grads.dtype, shapes, *operands, adds_first)
        return
    parts = zip(experts, upstream.T.split(list(sizes), 1), inputs.split(list(sizes)), strict=True)
    for index, (expert, left, right) in enumerate(parts):
        grads[expert].addmm_(left, right, beta=int(adds_first and not index))
