"""The C++ kernel's Python side. The structures mirror those in softmax.cpp."""

import ctypes

import torch
from torch import Tensor

from nemo_distloss._checks import FLOAT_DTYPES
from nemo_distloss.kernels import torch_kernel
from nemo_distloss.kernels.cpu_build import load_library
from nemo_distloss.kernels.interface import NUM_STATS, RowSpec, stat_dtype


class _Rows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("outer_stride", ctypes.c_int64), ("inner_stride", ctypes.c_int64))


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, _Rows) for name in ("logits", "out")),
        *((name, ctypes.c_void_p) for name in ("labels", "numbers")),
        *((name, ctypes.c_int64) for name in ("outer", "inner", "width", "start", "valid")),
        *((name, ctypes.c_double) for name in ("scale", "softcap")),
        *((name, ctypes.c_int32) for name in ("dtype", "threads", "with_sum", "with_entropy", "with_argmax")),
    )


def _problem(logits: Tensor, labels: Tensor, numbers: Tensor, out: Tensor, spec: RowSpec) -> _Problem:
    outer, inner, width = logits.shape
    return _Problem(
        logits=_Rows(logits.data_ptr(), *logits.stride()[:2]),
        out=_Rows(out.data_ptr(), *out.stride()[:2]),
        labels=labels.data_ptr(),
        numbers=numbers.data_ptr(),
        outer=outer,
        inner=inner,
        width=width,
        dtype=FLOAT_DTYPES.index(logits.dtype),
        threads=torch.get_num_threads(),
        **spec._asdict(),
    )


class CppKernel:
    # A few numbers a row, and no launch to save.
    finish_rows = staticmethod(torch_kernel.finish_rows)
    grad_factors = staticmethod(torch_kernel.grad_factors)

    def __init__(self) -> None:
        self._library = load_library()

    def row_stats(self, logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor:
        stats = logits.new_empty(len(labels), NUM_STATS, dtype=stat_dtype(logits.dtype))
        self._library.row_stats(ctypes.byref(_problem(logits, labels, stats, logits, spec)))
        return stats

    def row_grad(self, logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None:
        self._library.row_grad(ctypes.byref(_problem(logits, labels, factors, out, spec)))
