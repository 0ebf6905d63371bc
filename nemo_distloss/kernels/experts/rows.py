"""Moves rows between ``[tokens, width]`` and the experts' order. Every tensor is contiguous."""

import ctypes

import torch
from torch import Tensor

from nemo_distloss._checks import FLOAT_DTYPES
from nemo_distloss.kernels.backends import backend_of
from nemo_distloss.kernels.cpu.build import load_library
from nemo_distloss.kernels.interface import stat_dtype


class _Rows(ctypes.Structure):
    """Mirrors the one in rows.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("tokens", "index", "tile", "started")),
        *((name, ctypes.c_int64) for name in ("rows", "width")),
        *((name, ctypes.c_int32) for name in ("dtype", "threads")),
    )


def _call(function: str, tokens: Tensor, index: Tensor, tile: Tensor, started: Tensor | None = None) -> None:
    pointers = (None if tensor is None else tensor.data_ptr() for tensor in (tokens, index, tile, started))
    problem = _Rows(*pointers, *tile.shape, FLOAT_DTYPES.index(tile.dtype), torch.get_num_threads())
    getattr(load_library(), function)(ctypes.byref(problem))


def take_rows(tokens: Tensor, index: Tensor, tile: Tensor) -> Tensor:
    """Fill ``tile`` with ``tokens[index]``, and return it."""
    if backend_of(tokens) != "cpu":
        return torch.index_select(tokens, 0, index, out=tile)
    _call("take_rows", tokens, index, tile)
    return tile


class RowSums:
    """Adds up tiles of rows by token, in fp32 or wider, on a CPU. A token's first row is written, and not added."""

    def __init__(self, like: Tensor) -> None:
        self.dtype = like.dtype
        self.is_native = backend_of(like) == "cpu"
        new = like.new_empty if self.is_native else like.new_zeros
        self.totals = new(like.shape, dtype=stat_dtype(like.dtype))
        self.started = like.new_full((len(like),), not self.is_native, dtype=torch.bool)

    def add(self, index: Tensor, tile: Tensor) -> None:
        if self.is_native:
            _call("add_rows", self.totals, index, tile, self.started)
        else:
            self.totals.index_add_(0, index, tile.to(self.totals.dtype))

    def result(self) -> Tensor:
        return self.totals.index_fill_(0, (~self.started).nonzero()[:, 0], 0).to(self.dtype)


def gather_sum(rows: Tensor, places: Tensor) -> Tensor:
    """For each token, the sum of the rows at its ``[tokens, k]`` places, taken in fp32. A place of -1 adds nothing."""
    if not (rows.numel() and places.numel()):
        return rows.new_zeros(len(places), rows.shape[1])
    if backend_of(rows) == "triton":
        from nemo_distloss.kernels.triton import experts as triton_experts

        return triton_experts.gather_sum(rows, places)
    total = rows.new_zeros(len(places), rows.shape[1], dtype=stat_dtype(rows.dtype))
    for place in places.unbind(1):
        total += rows.index_select(0, place.clamp(min=0)).masked_fill_(place[:, None] < 0, 0)
    return total.to(rows.dtype)
