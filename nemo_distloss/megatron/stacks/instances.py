"""Sets attributes on an instance of Megatron's for a limited time. No class or module is ever patched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

_Value = TypeVar("_Value")
_kept: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


@contextmanager
def overridden(instance: object, **values: object) -> Iterator[None]:
    """Shadow attributes on one instance, for the length of the block. A module's hooks still run."""
    attributes = vars(instance)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


def kept_on(model: nn.Module, name: str, first: Callable[[], _Value]) -> _Value:
    """The value that ``first`` gave the first time. It is kept beside the model for as long as the model lives."""
    values = _kept.setdefault(model, {})
    if name not in values:
        values[name] = first()
    return values[name]
