"""Makes torch answer Megatron's and NeMo's requests for CUDA with the CPU. None of their functions is replaced."""

import logging
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_mode: list[TorchFunctionMode] = []


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        if func is Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], _CPU, *args[2:])
        return func(*args, **kwargs)


class _Stream:
    """Work on the CPU is done when its call returns, so there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("wait", "record", "synchronize")):
            return _Stream  # which does nothing, and can also stand for the event that was recorded
        raise AttributeError(name)


def _inert() -> Any:
    """A new function each time: torch's tracer keeps a table by function, and refuses one that stands twice."""
    return lambda *_, **__: None


def _caller() -> Any:
    return sys._getframe(2)


def _current_device() -> Any:
    """The CPU, except for the few callers that build a ``torch.device("cuda", index)``."""
    return 0 if _caller().f_code.co_name in ("_fix_tensors_device", "_get_cached_emb") else _CPU


def _set_rng_state(state: Tensor, *_: Any, **__: Any) -> None:
    torch.set_rng_state(state)


def _patch_tensor() -> None:
    def tensor_type(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = torch._C.TensorBase.type(self, *args, **kwargs)
        megatron_asks = isinstance(result, str) and _caller().f_globals["__name__"].startswith("megatron.")
        return result.replace("torch.", "torch.cuda.") if megatron_asks else result

    for name, value in {"type": tensor_type, "cuda": _same, "pin_memory": _same}.items():
        setattr(Tensor, name, value)


def _same(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
    return tensor


def _patch_cuda() -> None:
    cuda: Any = torch.cuda
    properties = cuda.get_device_properties

    def get_device_properties(*args: Any) -> Any:
        """At TP or CP above 1, Megatron-LM and Megatron-Bridge ask which generation the GPU is."""
        megatron_asks = _caller().f_globals["__name__"].startswith("megatron.")
        return SimpleNamespace(major=9, minor=0) if megatron_asks else properties(*args)

    replacements = {
        "is_available": lambda: _caller().f_code.co_name == "initialize_megatron",  # which asserts it
        "get_device_properties": get_device_properties,
        "current_device": _current_device,
        "device_count": lambda: 1,
        "is_initialized": lambda: not _caller().f_globals["__name__"].startswith("torch."),
        "is_current_stream_capturing": lambda: False,
        "synchronize": _inert(),
        "set_device": _inert(),
        "Stream": _Stream,
        "current_stream": lambda *_: _Stream(),
        "default_stream": lambda *_: _Stream(),
        "stream": lambda _: nullcontext(),
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "set_rng_state": _set_rng_state,
        # Megatron's RNG tracker goes past the public functions, to these.
        "_lazy_call": lambda call, **_: call() if _caller().f_globals["__name__"].startswith("megatron.") else None,
        "default_generators": {_CPU: torch.default_generator, 0: torch.default_generator},
    }
    for kind in ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"):
        replacements[f"{kind}Tensor"] = getattr(torch, f"{kind}Tensor")
    for name, value in replacements.items():
        setattr(cuda, name, value)
    cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    for range_function in ("range_push", "range_pop"):
        setattr(cuda.nvtx, range_function, _inert())


def _patch_distributed() -> None:
    original = dist.all_to_all_single

    def all_to_all_single(output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        def listed(value: Any) -> Any:  # Megatron passes split sizes as arrays, which gloo refuses
            return value.tolist() if hasattr(value, "tolist") else value

        return original(output, input, *map(listed, args), **{k: listed(v) for k, v in kwargs.items()})

    dist.all_to_all_single = all_to_all_single


def enable() -> None:
    """Switch the CPU mode on for the rest of this process. Import Megatron and NeMo first."""
    if torch.cuda.is_available():
        raise RuntimeError("the CPU mode cannot run beside a GPU; to hide the GPU, set CUDA_VISIBLE_DEVICES=")
    if _mode:
        return
    torch.compiler.set_stance("force_eager")  # Megatron compiles small functions, and the mode upsets the tracer
    # Megatron would warn at each use of its GPU generator, which here is the CPU's.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(lambda line: "CPU RNG" not in str(line.msg))
    _patch_tensor()
    _patch_cuda()
    _patch_distributed()
    _mode.append(_OnTheCpu().__enter__())
