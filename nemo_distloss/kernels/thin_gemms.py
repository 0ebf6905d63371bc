"""A few rows times a large weight, on a CPU.

MKL shares such a GEMM out by rows, so every thread repacks the whole weight. Here each takes a part of the weight.
"""

import torch
from torch import Tensor

from nemo_distloss.kernels.mkl import Matrices, batched_gemms, has_batched_gemms

_MOST_ROWS = 1024
_PART_BYTES = 2**24  # the least of the weight that is worth a GEMM of its own


def _parts(right: Tensor) -> int:
    return min(torch.get_num_threads(), right.nbytes // _PART_BYTES)


def is_thin(out: Tensor, left: Tensor, right: Tensor) -> bool:
    """Whether ``thin_matmul`` can do ``left @ right``, and gains by it."""
    if not (out.is_cpu and 0 < len(left) <= _MOST_ROWS and _parts(right) > 1 and out.dtype == left.dtype):
        return False
    has_rows = all(each.stride(1) == 1 and each.stride(0) >= each.shape[1] for each in (out, left))
    return has_rows and (right.is_contiguous() or right.T.is_contiguous()) and has_batched_gemms(out)


def _located(parts: tuple[Tensor, ...]) -> Matrices:
    is_transposed = parts[0].stride(1) != 1
    return Matrices([part.data_ptr() for part in parts], parts[0].stride(int(is_transposed)), is_transposed)


def thin_matmul(out: Tensor, left: Tensor, right: Tensor) -> None:
    """``out[:] = left @ right``, with the longer side of ``right`` cut into parts."""
    count = _parts(right)
    if right.shape[1] >= len(right):
        sums = None
        operands = (left,) * count, right.tensor_split(count, 1), out.tensor_split(count, 1)
    else:
        sums = out.new_empty(count, *out.shape)
        operands = left.tensor_split(count, 1), right.tensor_split(count), sums.unbind()
    shapes = [(len(left), part.shape[1], len(part)) for part in operands[1]]
    batched_gemms(out.dtype, shapes, _located(operands[0]), _located(operands[1]), _located(operands[2]))
    if sums is not None:
        torch.sum(sums, 0, out=out)
