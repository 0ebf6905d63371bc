"""Imports Megatron-Bridge. Some of its modules import Transformer Engine, whether or not it is used."""

import builtins
import importlib.util
from types import ModuleType
from unittest import mock

import tests.megatron.harness  # noqa: F401  (which prepares the import of Megatron-Core)

_NEEDY = (".peft.lora_layers", ".peft.lora", ".wan.utils", ".modeling_muse_glimmer", ".modeling_beam")
_import = builtins.__import__


class Absent(ModuleType):
    """Its classes can be inherited from, and not made."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": None}) if name[0].isupper() else Absent(name)


def _import_or_stand_in(name, globals=None, *args, **kwargs):
    if "transformer_engine" in name and (globals or {}).get("__name__", "").endswith(_NEEDY):
        return Absent(name)
    return _import(name, globals, *args, **kwargs)


def without_transformer_engine():
    has_it = importlib.util.find_spec("transformer_engine")
    return mock.patch("builtins.__import__", _import if has_it else _import_or_stand_in)


with without_transformer_engine():
    from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
    from megatron.bridge.data.packing.config import PackedSequenceSpecs
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.training import config, gpt_step
    from megatron.bridge.training.callbacks import CallbackManager
    from megatron.bridge.training.finetune import finetune
    from megatron.bridge.training.pretrain import pretrain

__all__ = [
    "CallbackManager",
    "GPTModelProvider",
    "GPTSFTDatasetConfig",
    "PackedSequenceSpecs",
    "config",
    "finetune",
    "gpt_step",
    "pretrain",
]
