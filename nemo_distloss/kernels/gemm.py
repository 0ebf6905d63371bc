"""GEMMs into memory that exists, which may be wider than the factors. Autocast leaves those alone."""

from functools import cache

import torch
from torch import Tensor

from nemo_distloss._autograd import no_autocast

_BLOCK_ELEMENTS = 2**22  # of the temporaries, where the GEMM cannot be written in place


@cache
def _has_out_dtype(device: torch.device) -> bool:
    """Whether cuBLAS can write an fp32 result here. Some builds of torch have ``out_dtype`` and still refuse it."""
    total = torch.zeros(8, 8, device=device, dtype=torch.float32)
    factor = total.bfloat16()
    try:
        torch.addmm(total, factor, factor, out_dtype=torch.float32, out=total)
    except (TypeError, RuntimeError):
        return False
    return True


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool, unrounded: bool = False) -> None:
    """``out += left @ right`` if ``add``, otherwise ``out[:] = left @ right``.

    On a GPU whose torch cannot write a wider result, a bf16 GEMM is rounded to bf16, unless ``unrounded``.
    """
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
        return
    if out.is_cuda and out.dtype == torch.float32 and left.numel() and _has_out_dtype(out.device):
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
        return
    # An fp16 result could overflow where ``out`` does not. On a CPU, widening costs little.
    if unrounded or left.dtype == torch.float16 or left.is_cpu:
        right = right.float()
    step = max(1, _BLOCK_ELEMENTS // max(1, *right.shape))
    for rows, factor in zip(out.split(step), left.split(step), strict=True):
        with no_autocast(out.device):
            result = factor.to(right.dtype) @ right
        if add:
            rows += result
        else:
            rows.copy_(result)
