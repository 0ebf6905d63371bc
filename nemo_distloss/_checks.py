"""Checks of arguments, worded the same way everywhere."""

import math
from collections.abc import Callable, Collection
from numbers import Real

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGER_DTYPES = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)
SIZE_LIMIT = 10**9  # every length, batch size and number of steps of a run is below it
_LONGEST_ASSERTION = 254  # bytes; CUDA's assertion refuses a longer message, even where its condition holds


def check_values(ok: Tensor, rule: str, found: Callable[[], object]) -> None:
    """Require every entry of ``ok``. Off the CPU this is a device assertion, so there is no host sync."""
    if ok.device.type != "cpu" or torch.compiler.is_compiling():
        torch._assert_async(ok.all() if ok.dim() else ok, rule[:_LONGEST_ASSERTION])
    elif not ok.all():
        raise ValueError(f"{rule}, got {found()}")


def is_dtensor(value: object) -> bool:
    """Without importing ``torch.distributed.tensor``, which is slow."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def _check_local(name: str, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} must be a plain tensor here, got a DTensor: pass its full_tensor(). Only logits and a head's "
            "weight may be one, and with such a weight its bias and the hidden states."
        )


def check_float(name: str, tensor: Tensor) -> None:
    _check_local(name, tensor)
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be an fp16, bf16, fp32 or fp64 tensor, got {_kind(tensor)}")


def check_integer(name: str, tensor: Tensor) -> None:
    _check_local(name, tensor)
    if not isinstance(tensor, Tensor) or tensor.dtype not in INTEGER_DTYPES:
        raise TypeError(f"{name} must be an integer tensor, got {_kind(tensor)}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    _check_local(name, tensor)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {_kind(tensor)}")
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def checked_mask(mask: Tensor | None, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """``mask`` as booleans, and all true for ``None``. Weights are refused, because they would not be applied."""
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device=device)
    check_shape("mask", mask, shape, device)
    if mask.dtype != torch.bool:
        ok = (mask == 0) | (mask == 1)
        check_values(ok, "mask must hold booleans, or 0 and 1", lambda: mask[~ok][0].item())
    return mask.bool()


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_number(name: str, value: float) -> None:
    """A tensor would pass the comparisons, and then get no gradient, or only part of it."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {'a tensor' if isinstance(value, Tensor) else repr(value)}")


def check_positive(name: str, value: float) -> None:
    check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")


def check_range(name: str, value: float, low: float, high: float | None = None) -> None:
    check_number(name, value)
    if high is None and not low <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least {low}, got {value!r}")
    if high is not None and not low <= value <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], got {value!r}")


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else type(value).__name__
