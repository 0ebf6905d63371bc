"""Every name that a checkpoint may hold, so that the code behind it is free to move.

A NeMo checkpoint's context names classes and functions by their ``__module__``. For ours that is this module, which
imports each from its home on first use. A name may be added here and its home may change, but none may leave.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_Storable = TypeVar("_Storable", bound=Callable[..., object])

_NAMES_BY_HOME = {
    "cpu.strategy": ["CpuStrategy"],
    "data.indexed": ["IndexedData"],
    "data.module": ["BertData", "PreferenceData", "SupervisedData", "TextData", "Tokenizer", "TripletData"],
    "losses": [
        "BertLoss",
        "BlendLoss",
        "DistillationLoss",
        "MaskedTokenLoss",
        "PolicyLoss",
        "PreferenceLoss",
        "RankingLoss",
    ],
    "megatron.batch": ["gpt_forward"],
    "megatron.moe": ["MegatronMoe"],
    "models.encoder": ["EncoderConfig", "EncoderModel", "encoder_forward"],
    "models.layers": ["Attention", "Norm"],
    "models.lora": ["LoRA", "LoraModel"],
    "models.specs": ["encoder_block", "gpt_block", "gpt_layers", "moe_layers"],
    "nemo": ["DistLoss", "BERTLossReduction", "DPOLossReduction", "LossReduction", "MaskedTokenLossReduction"],
    "nemo.reductions": [
        "BERTInBatchExclusiveHardNegativesRankingLoss",
        "DistillationLossReduction",
        "HardNegativeRankingLoss",
        "PolicyLossReduction",
    ],
    "nemo.step": ["data_step"],
    "runs.folder": ["RunFolder"],
    "runs.progress": ["Progress"],
    "runs.recall": ["Recall"],
    "runs.record": ["RunRecord"],
    "runs.reference": ["Reference"],
    "runs.resume": ["Resume"],
    "runs.saving": ["Checkpoints"],
    "runs.schedule": ["Stretch"],
    "runs.seeding": ["Seeding"],
}
HOMES = {name: f"nemo_distloss.{home}" for home, names in _NAMES_BY_HOME.items() for name in names}

# The checkpoints of release 0.1.0 name homes, and not this module. These are the homes that have since moved.
_MOVED = {
    "cpu.layers": "models.layers",
    "cpu.lora": "models.lora",
    "cpu.specs": "models.specs",
    "losses.dpo": "losses.preference_loss",
    "losses.preference": "losses.preference_formulas",
    "losses.ranking": "losses.ranking_formulas",
    "losses.retrieval": "losses.ranking_loss",
    "nemo.encoder": "models.encoder",
    "recipes.layers": "models.specs",
    "recipes.runtime": "runs",
    "recipes.runtime.folder": "runs.folder",
    "recipes.runtime.progress": "runs.progress",
    "recipes.runtime.recall": "runs.recall",
    "recipes.runtime.reference": "runs.reference",
    "recipes.runtime.schedule": "runs.schedule",
    "recipes.runtime.seeding": "runs.seeding",
}


def storable(member: _Storable) -> _Storable:
    """Make checkpoints name this class or function as one of this module's."""
    if member.__name__ not in HOMES:
        raise TypeError(f"{member.__name__} needs a line in {__name__}, or a checkpoint that names it could not open")
    member.__module__ = __name__
    return member


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(HOMES[name]), name)


class _MovedModules(MetaPathFinder, Loader):
    """NeMo imports what a checkpoint names, and has no hook for renaming. So the former homes still import."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, former = fullname.partition(".")
        if package != __package__ or former not in _MOVED:
            return None
        return ModuleSpec(fullname, self, loader_state=f"{package}.{_MOVED[former]}", is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        members = vars(importlib.import_module(module.__spec__.loader_state))
        vars(module).update({name: member for name, member in members.items() if callable(member)})
        vars(module)["__getattr__"] = __getattr__  # for a name that has since left that home too


sys.meta_path.append(_MovedModules())
