"""What our hand-written backward passes share: autocast on any device, and no second derivatives."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype in which autocast would now run a GEMM, if it is on."""
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def first_order(backward: Callable[..., Any]) -> Any:
    """Refuse ``create_graph``. Under a scalar loss, torch's ``once_differentiable`` drops the second order silently."""

    def guarded(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("nemo_distloss has no second derivatives, so create_graph=True is not supported")
        return backward(ctx, *grads)

    return guarded


def not_compiled(function: Callable[..., Any]) -> Any:
    """``torch.compiler.disable``, which as a decorator would load the whole compiler on import."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return run
