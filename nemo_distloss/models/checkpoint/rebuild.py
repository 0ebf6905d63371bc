"""Turns a call that a checkpoint describes into a config, if it names only what a model or a loss is made of."""

import enum
import importlib
import inspect
import sys
from functools import reduce
from pathlib import Path
from typing import Any

import nemo_run as run
import torch
import transformers
from megatron.core.transformer import TransformerConfig
from nemo.collections import llm
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronLossReduction

from nemo_distloss._storable import STORED_MODULE
from nemo_distloss.losses import Loss
from nemo_distloss.models.checkpoint.context import Call, Name, Opaque, context_file
from nemo_distloss.models.checkpoint.vetting import Untrusted, reading
from nemo_distloss.nemo import DistLoss

# Any other module must have been imported by the running program.
_IMPORTABLE = ("megatron.core.", "nemo.collections.llm.", "nemo_distloss.")
_BASES = (TransformerConfig, llm.GPTModel, transformers.GenerationConfig, DistLoss, Loss, MegatronLossReduction)
# Activations and initialisers, and our own layer specs and steps.
_FUNCTION_HOMES = (
    "megatron.core.activations",
    "megatron.core.fusions.fused_bias_geglu",
    "nemo.collections.llm.fn.activation",
    "torch._C._nn",
    "torch.nn.functional",
    "torch.nn.init",
    STORED_MODULE,
)


def _is_allowed(value: Any) -> bool:
    """By what it is, and not by the name that led to it: any module that imports ``os`` has ``os.system``."""
    if isinstance(value, type):
        return issubclass(value, _BASES)
    if inspect.isroutine(value):
        home = str(getattr(value, "__module__", None))
        is_spec_or_step = home.startswith(_IMPORTABLE) and value.__name__.endswith(("_spec", "_step"))
        return not value.__name__.startswith("_") and (is_spec_or_step or home in _FUNCTION_HOMES)
    return isinstance(value, enum.Enum | torch.dtype)


def _resolved(name: Name, file: Path) -> Any:
    if name.module not in sys.modules and not name.module.startswith(_IMPORTABLE):
        raise Untrusted(file, f"{name}, from a module that this program has not imported")
    try:
        value = reduce(getattr, name.name.split("."), importlib.import_module(name.module))
    except (AttributeError, ImportError):
        raise ValueError(f"it names {name}, which is not installed here") from None
    if not _is_allowed(value):
        raise Untrusted(file, str(name))
    return value


def _rebuilt(value: Any, file: Path) -> Any:
    match value:
        case Opaque():
            raise Untrusted(file, f"a pickled {value.kind}")
        case Name():
            return _resolved(value, file)
        case dict():
            return {key: _rebuilt(inner, file) for key, inner in value.items()}
        case list() | tuple():
            return type(value)(_rebuilt(inner, file) for inner in value)
        case Call():
            return _config(value, file)
    return value


def _config(call: Call, file: Path) -> Any:
    """As NeMo does, it leaves out arguments that the installed release no longer has."""
    target = _resolved(call.target, file)
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = call.arguments.items()
    positional = [_rebuilt(value, file) for key, value in given if isinstance(key, int)]
    named = {
        key: _rebuilt(value, file) for key, value in given if isinstance(key, str) and (takes_any or key in parameters)
    }
    return (run.Partial if call.is_partial else run.Config)(target, *positional, **named)


def rebuild(checkpoint: Path, path: str, call: Call | Opaque, trusted: bool) -> Any:
    """``call`` lies at ``path`` in the context. Of a trusted checkpoint, NeMo imports whatever is named there."""
    with reading(context_file(checkpoint)):
        if trusted:
            return io.load_context(checkpoint / "context", subpath=path, build=False)
        return _rebuilt(call, context_file(checkpoint))
