"""What is installed: Megatron-Core and NeMo, or the reason why they cannot work here; our records; and a cache."""

import importlib
import importlib.metadata
import importlib.util
import os
import pkgutil
from pathlib import Path
from typing import Any

_INSTALL = "in a checkout of nemo-distloss, run: pip install '.[{}]'"


def import_megatron() -> None:
    if not (importlib.util.find_spec("megatron") and importlib.util.find_spec("megatron.core")):
        raise ImportError(f"this needs Megatron-Core, which is not installed; {_INSTALL.format('megatron')}")
    import torch

    # With a CUDA toolkit and no GPU, Megatron compiles an allocator at import and finds no architecture for it.
    if torch.version.cuda and not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0")
    importlib.import_module("megatron.core")


def require_nemo() -> None:
    try:
        version = importlib.metadata.version("nemo-toolkit")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"this needs NeMo 2, which is not installed; {_INSTALL.format('nemo')}") from None
    if not version.startswith("2."):
        raise ImportError(
            f"this needs NeMo 2, and NeMo {version} is installed, which has no llm collection and no "
            "MegatronLossReduction. With Megatron-Bridge or Megatron-LM, use nemo_distloss.megatron."
        )


def records_in(package: str, name: str, *others: str) -> dict[str, Any]:
    """What each module of ``package`` holds as ``name``, by the module's own name. ``others`` hold no record."""
    modules = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return {each: getattr(importlib.import_module(f"{package}.{each}"), name) for each in modules if each not in others}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nemo_distloss"
