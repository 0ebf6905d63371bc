"""Large CPU tensors on huge pages.

Linux maps fresh memory one 4 KiB page at a time, on first touch. For a gradient that is written once,
those faults cost more than the arithmetic. Where transparent huge pages are off, the advice does nothing.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 2 * 2**20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = None if _ADVICE is None else ctypes.CDLL(None).madvise


def on_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages under a dense tensor that has not been written yet."""
    if _madvise and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _ADVICE)
    return tensor


def fresh(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty``, on huge pages."""
    return on_huge_pages(like.new_empty(like.shape if shape is None else shape, dtype=dtype))
