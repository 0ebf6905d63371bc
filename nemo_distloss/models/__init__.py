"""Pretrained models in and out of Megatron. The rest of this package is internal: families, layers and LoRA."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_distloss.runs.pretrained import from_pretrained, save_pretrained

__all__ = ["from_pretrained", "save_pretrained"]


def __getattr__(name: str) -> Any:
    """A source may be a run, so both live with the runs, and are imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("nemo_distloss.runs.pretrained"), name)
