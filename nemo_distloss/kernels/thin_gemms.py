"""The logits of a few rows, on a CPU.

Threads that share such a GEMM spend a tenth of it on repacking the weight. Here each takes whole parts of the weight.
"""

import torch
from torch import Tensor

from nemo_distloss.kernels.mkl import Matrices, batched_gemms, has_batched_gemms

_MOST_ROWS = 1024
_PART_BYTES = 3 * 2**20
_LEAST_PARTS = 4  # for each thread


def _parts(weight: Tensor) -> int:
    """The same number for each thread, or 0 if there would be too few."""
    threads = torch.get_num_threads()
    each = min(len(weight), weight.nbytes // _PART_BYTES) // threads
    return each * threads if threads > 1 and each >= _LEAST_PARTS else 0


def is_thin(out: Tensor, hidden: Tensor, weight: Tensor) -> bool:
    """Whether ``thin_linear`` can take these, and gains by it."""
    if not (out.is_cpu and 0 < len(hidden) <= _MOST_ROWS and _parts(weight) and out.dtype == hidden.dtype):
        return False
    return hidden.is_contiguous() and weight.is_contiguous() and has_batched_gemms(out)


def thin_linear(out: Tensor, hidden: Tensor, weight: Tensor) -> None:
    """``out[:] = hidden @ weight.T``, where ``out`` has unit stride along a row."""
    rows, width = hidden.shape
    parts = weight.tensor_split(_parts(weight))
    batched_gemms(
        out.dtype,
        [(rows, len(part), width) for part in parts],
        Matrices([hidden.data_ptr()] * len(parts), width),
        Matrices([part.data_ptr() for part in parts], width, is_transposed=True),
        Matrices([part.data_ptr() for part in out.tensor_split(len(parts), 1)], out.stride(0)),
    )
