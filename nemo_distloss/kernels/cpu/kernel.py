"""The C++ kernel's Python side. The structures mirror those in the .cpp files."""

import ctypes

import torch
from torch import Tensor

from nemo_distloss._checks import FLOAT_DTYPES
from nemo_distloss.kernels.cpu.build import load_library
from nemo_distloss.kernels.interface import DIVERGENCES, NUM_STATS, PairSpec, RowSpec, stat_dtype
from nemo_distloss.kernels.torch import kernel as torch_kernel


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


class _Logits(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("stride", ctypes.c_int64),
        ("softcap", ctypes.c_double),
        ("dtype", ctypes.c_int32),
    )


class _Pair(ctypes.Structure):
    _fields_ = (
        *((name, _Logits) for name in ("student", "teacher")),
        *((name, ctypes.c_void_p) for name in ("labels", "numbers", "sums")),
        *((name, ctypes.c_int64) for name in ("rows", "width", "numbers_per_row")),
        *((name, ctypes.c_double) for name in ("scale", "beta")),
        *((name, ctypes.c_int32) for name in ("kind", "threads")),
    )


def _pair(logits: Tensor, teacher: Tensor, labels: Tensor, numbers: Tensor, spec: PairSpec) -> _Pair:
    return _Pair(
        student=_Logits(logits.data_ptr(), logits.stride(0), spec.softcap, FLOAT_DTYPES.index(logits.dtype)),
        teacher=_Logits(teacher.data_ptr(), teacher.stride(0), spec.teacher_softcap, FLOAT_DTYPES.index(teacher.dtype)),
        labels=labels.data_ptr(),
        numbers=numbers.data_ptr(),
        rows=len(logits),
        width=logits.shape[1],
        numbers_per_row=numbers.shape[1],
        scale=spec.scale,
        beta=spec.beta,
        kind=DIVERGENCES.index(spec.kind),
        threads=torch.get_num_threads(),
    )


class _Dots(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("hidden", "weight", "columns", "dots")),
        *((name, ctypes.c_int64) for name in ("rows", "count", "width")),
        *((name, ctypes.c_int32) for name in ("dtype", "threads")),
    )


class _Sums(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", "source", "scales", "index", "offsets")),
        *((name, ctypes.c_int64) for name in ("rows", "width")),
        *((name, ctypes.c_int32) for name in ("dtype", "out_dtype", "threads", "add")),
    )


class CppKernel:
    # A few numbers a row, and no launch to save.
    mask_tokens = staticmethod(torch_kernel.mask_tokens)
    unmasked_first = staticmethod(torch_kernel.unmasked_first)
    finish_rows = staticmethod(torch_kernel.finish_rows)
    grad_factors = staticmethod(torch_kernel.grad_factors)
    wide_matmul = staticmethod(torch_kernel.wide_matmul)

    def __init__(self) -> None:
        self._library = load_library()

    def row_stats(self, logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor:
        stats = logits.new_empty(len(labels), NUM_STATS, dtype=stat_dtype(logits.dtype))
        self._library.row_stats(ctypes.byref(_problem(logits, labels, stats, logits, spec)))
        return stats

    def row_grad(self, logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None:
        self._library.row_grad(ctypes.byref(_problem(logits, labels, factors, out, spec)))

    def divergence_sums(
        self, logits: Tensor, teacher: Tensor, labels: Tensor, normalizers: Tensor, spec: PairSpec
    ) -> Tensor:
        sums = normalizers.new_empty(len(logits), 2)
        pair = _pair(logits, teacher, labels, normalizers, spec)
        pair.sums = sums.data_ptr()
        self._library.divergence_sums(ctypes.byref(pair))
        return sums

    def divergence_grad(self, logits: Tensor, teacher: Tensor, labels: Tensor, factors: Tensor, spec: PairSpec) -> None:
        self._library.divergence_grad(ctypes.byref(_pair(logits, teacher, labels, factors, spec)))

    def gathered_dots(self, hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
        dots = hidden.new_empty(columns.shape, dtype=stat_dtype(hidden.dtype))
        pointers = [tensor.data_ptr() for tensor in (hidden, weight, columns, dots)]
        dtype = FLOAT_DTYPES.index(hidden.dtype)
        problem = _Dots(*pointers, *columns.shape, hidden.shape[1], dtype, torch.get_num_threads())
        self._library.gathered_dots(ctypes.byref(problem))
        return dots

    def gathered_sums(
        self, out: Tensor, source: Tensor, index: Tensor, scales: Tensor, offsets: Tensor, add: bool
    ) -> None:
        pointers = [tensor.data_ptr() for tensor in (out, source, scales, index, offsets)]
        dtypes = FLOAT_DTYPES.index(source.dtype), FLOAT_DTYPES.index(out.dtype)
        self._library.gathered_sums(ctypes.byref(_Sums(*pointers, *out.shape, *dtypes, torch.get_num_threads(), add)))
