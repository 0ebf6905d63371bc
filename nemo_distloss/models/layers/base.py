"""The base of our subclasses of NeMo's ``GPTModel``."""

from typing import Any

from nemo.collections import llm
from torch import nn


class GptSubclass(llm.GPTModel):
    """Can be trained in a process that has trained a plain ``GPTModel``.

    NeMo leaves a ``__getattr__`` on the class of each model that it trains, which recurses without end on a subclass.
    """

    def __getattr__(self, name: str) -> Any:
        return nn.Module.__getattr__(self, name)
