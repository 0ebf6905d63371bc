"""The base of our subclasses of NeMo's ``GPTModel``."""

from functools import cache
from typing import Any

from nemo.collections import llm
from torch import nn


class GptSubclass(llm.GPTModel):
    """Can be trained in a process that has trained a plain ``GPTModel``.

    NeMo leaves a ``__getattr__`` on the class of each model that it trains, which recurses without end on a subclass.
    """

    def __getattr__(self, name: str) -> Any:
        return nn.Module.__getattr__(self, name)


@cache
def as_gpt_subclass(kind: type[llm.GPTModel]) -> type[llm.GPTModel]:
    """One of NeMo's own subclasses, with the same remedy."""
    return type(kind.__name__, (kind,), {"__getattr__": GptSubclass.__getattr__})
