"""MKL's batched GEMM, which gives each thread whole GEMMs of any sizes and strides.

Torch calls it only for equal sizes and a contiguous result. So where torch is built with MKL, we call it directly.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss.kernels.backends import backend_of

_ROW_MAJOR = 101  # from cblas.h
_AS_IT_IS = 111
_TRANSPOSED = 112
_MKL = {torch.float32: ("cblas_sgemm_batch", ctypes.c_float), torch.float64: ("cblas_dgemm_batch", ctypes.c_double)}


class Matrices(NamedTuple):
    """One operand of each GEMM."""

    addresses: list[int]
    stride: int  # between its rows as they are stored
    is_transposed: bool = False


@cache
def _mkl_function(dtype: torch.dtype) -> Any:
    if dtype not in _MKL or not torch.backends.mkl.is_available():
        return None
    return getattr(ctypes.CDLL(torch._C.__file__), _MKL[dtype][0], None)


def has_batched_gemms(out: Tensor) -> bool:
    return out.is_cpu and backend_of(out) == "cpu" and _mkl_function(out.dtype) is not None


def batched_gemms(
    dtype: torch.dtype,
    shapes: list[tuple[int, int, int]],
    left: Matrices,
    right: Matrices,
    out: Matrices,
    adds_first: bool = False,
) -> None:
    """``shapes`` has each GEMM's height, width and inner size."""
    count = len(shapes)

    def array(kind: Any, values: Sequence[float]) -> Any:
        return (kind * count)(*values)

    def located(matrices: Matrices) -> tuple[Any, Any]:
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
