"""Finds the parts of a wrapped Megatron model."""

from collections.abc import Iterator

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import nn


def _wrappers(model: nn.Module | None) -> Iterator[nn.Module]:
    while model is not None:
        yield model
        model = getattr(model, "module", None)


def language_model(model: nn.Module) -> LanguageModule:
    """The Megatron model inside wrappers such as DDP and ``Float16Module``, or ``None``."""
    return next((part for part in _wrappers(model) if isinstance(part, LanguageModule)), None)


def data_parallel_wrapper(model: nn.Module) -> DistributedDataParallel:
    """Megatron's DDP among the wrappers, or ``None``."""
    return next((part for part in _wrappers(model) if hasattr(type(part), "finish_grad_sync")), None)
