"""Chooses the kernel for a device. ``DISTLOSS_BACKEND`` forces the choice."""

import os
import warnings
from collections.abc import Callable
from functools import cache

import torch

from nemo_distloss._checks import check_choice
from nemo_distloss.kernels.cpu.build import BuildError
from nemo_distloss.kernels.cpu.kernel import CppKernel
from nemo_distloss.kernels.interface import Kernel
from nemo_distloss.kernels.torch import kernel as torch_kernel


def _triton() -> Kernel:
    from nemo_distloss.kernels.triton import kernel as triton_kernel

    return triton_kernel


_LOADERS: dict[str, Callable[[], Kernel]] = {"cpu": CppKernel, "triton": _triton, "torch": lambda: torch_kernel}
_FASTEST = {"cpu": "cpu", "cuda": "triton"}


@cache
def _load(device_type: str, wanted: str) -> tuple[str, Kernel]:
    check_choice("DISTLOSS_BACKEND", wanted, ("auto", *_LOADERS))
    name = _FASTEST.get(device_type, "torch") if wanted == "auto" else wanted
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name not in ("torch", _FASTEST.get(device_type)) and not interpreted:
        raise ValueError(f"DISTLOSS_BACKEND={name} cannot run on {device_type} tensors; unset it, or use torch")
    try:
        return name, _LOADERS[name]()
    except (BuildError, ImportError) as error:
        if wanted != "auto":
            raise RuntimeError(f"DISTLOSS_BACKEND={name} is not available: {error}") from error
        warnings.warn(f"nemo_distloss uses its slower torch kernel on {device_type}: {error}", stacklevel=2)
        return "torch", torch_kernel


def select(device: torch.device) -> tuple[str, Kernel]:
    """The name of the backend that serves ``device``, and its kernel."""
    return _load(device.type, os.environ.get("DISTLOSS_BACKEND") or "auto")


def backend_of(tensor: torch.Tensor) -> str:
    return select(tensor.device)[0]
