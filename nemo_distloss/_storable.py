"""Marks the classes and functions that a checkpoint may name."""

from collections.abc import Callable
from typing import TypeVar

STORED_MODULE = "nemo_distloss.stored"

_Storable = TypeVar("_Storable", bound=Callable[..., object])


def storable(member: _Storable) -> _Storable:
    """Make checkpoints name ``member`` as one of ``nemo_distloss.stored``, where it needs a line."""
    member.__module__ = STORED_MODULE
    return member
