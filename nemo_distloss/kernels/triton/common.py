"""What the Triton kernels share: the sizes of their programs, and a tanh."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_WARPS = 8
_PROGRAMS = 1024  # several for each multiprocessor of current GPUs


@triton.jit
def tanh(x):
    e = tl.exp(-2.0 * tl.abs(x))
    far = (1.0 - e) / (1.0 + e)
    # Near 0 the quotient cancels and the series does not. Its first omitted term sets the border.
    s = x * x
    near = x - x * s * (945.0 - s * (378.0 - s * (153.0 - s * 62.0))) / 2835.0
    border = 0.03125 if x.dtype == tl.float64 else 0.25
    return tl.where(tl.abs(x) < border, near, tl.where(x < 0, -far, far))


def block_size(width: int) -> int:
    return min(_BLOCK, max(128, triton.next_power_of_2(width)))


def warps_for(block: int) -> int:
    return max(1, _WARPS * block // _BLOCK)


def cut_rows(rows: int, blocks: int) -> tuple[int, int]:
    """How many of a row's blocks one program takes, and how many programs that makes for a row."""
    span = triton.cdiv(blocks, max(1, _PROGRAMS // rows))
    return span, triton.cdiv(blocks, span)


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()
