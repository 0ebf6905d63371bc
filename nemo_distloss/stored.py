"""Every name that a checkpoint may hold, so that the code behind it is free to move.

A NeMo checkpoint's context names classes and functions by their ``__module__``. For ours that is this module, which
imports each from its home on first use. A name may be added here and its home may change, but none may leave.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAMES_BY_HOME = {
    "cpu.bert": "BertEmbeddingOnCpu BertOnCpu bert_layer",
    "cpu.mock": "MockTriplets",
    "cpu.strategy": "CpuStrategy",
    "data.indexed": "IndexedData",
    "data.module": "BertData PreferenceData RewardData SupervisedData TextData Tokenizer TripletData",
    "losses": "BertLoss BlendLoss DistillationLoss MaskedTokenLoss PolicyLoss PreferenceLoss RankingLoss RewardLoss",
    "megatron.batch": "gpt_forward",
    "megatron.moe": "MegatronMoe",
    "models.layers.encoder": "EncoderConfig EncoderModel encoder_block encoder_forward",
    "models.layers.local": "Attention Norm",
    "models.layers.lora": "LoRA LoraModel",
    "models.layers.reward": "LoraRewardModel RewardModel",
    "models.layers.specs": "gpt_block gpt_layers moe_layers",
    "nemo": """
        BERTInBatchExclusiveHardNegativesRankingLoss BERTLossReduction DPOLossReduction DistLoss DistLossAudit
        DistillationLossReduction HardNegativeRankingLoss LossReduction MaskedTokenLossReduction PolicyLossReduction
        RewardLossReduction
    """,
    "nemo.step": "data_step",
    "runs.callbacks.folder": "RunFolder",
    "runs.callbacks.progress": "Progress",
    "runs.callbacks.recall": "Recall",
    "runs.callbacks.record": "RunRecord",
    "runs.callbacks.reference": "Reference",
    "runs.callbacks.resume": "Resume",
    "runs.callbacks.saving": "Checkpoints",
    "runs.callbacks.schedule": "Stretch",
    "runs.callbacks.seeding": "Seeding",
    "runs.callbacks.teacher": "Teacher",
}
HOMES = {name: f"nemo_distloss.{home}" for home, names in _NAMES_BY_HOME.items() for name in names.split()}

# Checkpoints of format 1 name the module that held a name then. These are gone, and stand for this module.
_FORMAT_1_MODULES = """
    cpu.layers cpu.lora cpu.specs data.corpus data.preference data.tokenizer data.triplets losses.bert losses.dpo
    losses.masked_token losses.retrieval nemo.encoder recipes.layers recipes.runtime recipes.runtime.folder
    recipes.runtime.progress recipes.runtime.recall recipes.runtime.reference recipes.runtime.schedule
    recipes.runtime.seeding
"""


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(HOMES[name]), name)


class _Format1Modules(MetaPathFinder, Loader):
    """NeMo imports what a checkpoint names, and has no hook for renaming."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, module = fullname.partition(".")
        is_ours = package == __package__ and module in _FORMAT_1_MODULES.split()
        return ModuleSpec(fullname, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_Format1Modules())
