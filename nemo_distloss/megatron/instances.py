"""Finds the parts of a wrapped model, and changes one instance for a while. No class is ever patched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.models.common.language_module.language_module import LanguageModule


def _wrappers(model: Any) -> Iterator[Any]:
    while model is not None:
        yield model
        model = getattr(model, "module", None)


def language_model(model: Any) -> Any:
    """The Megatron model inside wrappers such as DDP and ``Float16Module``, or ``None``."""
    return next((part for part in _wrappers(model) if isinstance(part, LanguageModule)), None)


def data_parallel_wrapper(model: Any) -> Any:
    """Megatron's DDP among the wrappers, or ``None``."""
    return next((part for part in _wrappers(model) if hasattr(type(part), "finish_grad_sync")), None)


@contextmanager
def overridden(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute on one instance, for the length of the block."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
