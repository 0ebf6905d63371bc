"""GEMMs into memory that exists, which may be wider than the factors. Autocast leaves those alone."""

import importlib
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from nemo_distloss.kernels import ops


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


@cache
def _apex_gemm() -> Callable[[Tensor, Tensor, Tensor], None] | None:
    """The GEMM with which Megatron adds to ``main_grad``: ``total += left.T @ right``, given ``right`` first."""
    try:
        return importlib.import_module("fused_weight_gradient_mlp_cuda").wgrad_gemm_accum_fp32
    except ImportError:
        return None


def uses_apex(like: Tensor) -> bool:
    """Whether a weight's gradient on this device is added by Apex, which takes only contiguous matrices."""
    return like.is_cuda and _apex_gemm() is not None and not _has_out_dtype(like.device)


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool) -> None:
    """``out += left @ right`` if ``add``, otherwise ``out[:] = left @ right``. Only ``out``'s dtype is rounded to."""
    is_for_cublas = out.is_cuda and out.dtype == torch.float32 and left.numel() > 0
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
    elif is_for_cublas and _has_out_dtype(out.device):
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    elif is_for_cublas and (apex := _apex_gemm()) and all(each.is_contiguous() for each in (out, left.T, right)):
        apex(right, left.T, out if add else out.zero_())
    else:
        ops.wide_matmul_(out, left, right, add)
