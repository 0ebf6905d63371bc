"""An expert's activation times each row's routing weight, into buffers that the caller owns.

``pre`` is ``[rows, width]`` for GELU, or ``[rows, 2 * width]`` for SwiGLU with the gate first. ``hidden`` is
``[rows, width]``, and ``weights`` is ``[rows]``. All are contiguous. Of the two, the C++ backend has only SwiGLU.
"""

import ctypes

import torch
from torch import Tensor

from nemo_distloss._checks import FLOAT_DTYPES
from nemo_distloss.kernels.backends import backend_of
from nemo_distloss.kernels.cpu.build import load_library
from nemo_distloss.kernels.interface import stat_dtype

_aten = torch.ops.aten


class _Swiglu(ctypes.Structure):
    """Mirrors the one in swiglu.cpp."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("pre", "weights", "hidden", "pre_grad", "weights_grad")),
        *((name, ctypes.c_int64) for name in ("rows", "width")),
        *((name, ctypes.c_int32) for name in ("dtype", "threads")),
    )


def _call(function: str, **tensors: Tensor) -> None:
    hidden, pointers = tensors["hidden"], {name: tensor.data_ptr() for name, tensor in tensors.items()}
    (rows, width), dtype = hidden.shape, FLOAT_DTYPES.index(hidden.dtype)
    problem = _Swiglu(**pointers, rows=rows, width=width, dtype=dtype, threads=torch.get_num_threads())
    getattr(load_library(), function)(ctypes.byref(problem))


def activate(pre: Tensor, weights: Tensor, hidden: Tensor) -> Tensor:
    """Fill ``hidden``, and return it."""
    backend = backend_of(pre)
    if backend == "triton" and len(pre):
        from nemo_distloss.kernels.triton import experts as triton_experts

        triton_experts.activate(pre, weights.to(stat_dtype(pre.dtype)), hidden)
        return hidden
    if pre.shape == hidden.shape:
        return _aten.gelu.out(pre, out=hidden).mul_(weights[:, None])
    if backend == "cpu":
        _call("swiglu_forward", pre=pre, weights=weights.to(stat_dtype(pre.dtype)), hidden=hidden)
        return hidden
    gate, up = pre.chunk(2, dim=1)
    return _aten.silu.out(gate, out=hidden).mul_(up).mul_(weights[:, None])


def activate_backward(pre: Tensor, weights: Tensor, hidden: Tensor, pre_grad: Tensor) -> Tensor:
    """``hidden`` comes holding its gradient, and gets its value back. Fill ``pre_grad``; return that of ``weights``."""
    weights = weights.to(stat_dtype(pre.dtype))
    backend = backend_of(pre)
    if backend == "triton" and len(pre):
        from nemo_distloss.kernels.triton import experts as triton_experts

        weights_grad = triton_experts.activate_backward(pre, weights, hidden, pre_grad)
    elif pre.shape == hidden.shape:
        unweighted = _aten.gelu(pre)
        weights_grad = torch.mul(hidden, unweighted, out=pre_grad).sum(1, dtype=weights.dtype)
        _aten.gelu_backward(hidden.mul_(weights[:, None]), pre, grad_input=pre_grad)
        torch.mul(unweighted, weights[:, None], out=hidden)
    elif backend == "cpu":
        weights_grad = torch.empty_like(weights)
        _call("swiglu_backward", pre=pre, weights=weights, hidden=hidden, pre_grad=pre_grad, weights_grad=weights_grad)
    else:
        (gate, up), (gate_grad, up_grad) = pre.chunk(2, dim=1), pre_grad.chunk(2, dim=1)
        silu = _aten.silu(gate)
        weights_grad = torch.mul(torch.mul(hidden, silu, out=up_grad), up, out=gate_grad).sum(1, dtype=weights.dtype)
        up_grad.mul_(weights[:, None])
        silu.mul_(torch.mul(up, weights[:, None], out=gate_grad))
        _aten.silu_backward(hidden.mul_(gate_grad), gate, grad_input=gate_grad)
        hidden.copy_(silu)
    return weights_grad
