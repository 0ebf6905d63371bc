"""NeMo's own BERT and BERT embedding model, without Transformer Engine.

Their network needs nothing of that library. But NeMo's module derives it from a placeholder if the library is missing,
so the network comes from a private second import of that module. NeMo's own copy stays as it is.
"""

import builtins
import copy
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import lightning.pytorch as pl
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo.collections.llm.bert.model import base
from nemo.collections.llm.bert.model.bert_spec import get_bert_layer_local_spec_postln
from nemo.collections.llm.bert.model.embedding import BertEmbeddingModel
from nemo.lightning.pytorch.optim import MegatronOptimizerModule, OptimizerModule
from torch import nn

from nemo_distloss._storable import storable
from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.models.layers.local import Norm


def _import_but_transformer_engine(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    return ModuleType(name) if name == "transformer_engine" else builtins.__import__(name, *args, **kwargs)


@cache
def _second_import() -> ModuleType:
    spec: Any = base.__spec__
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_but_transformer_engine}
    spec.loader.exec_module(module)
    vars(module)["FusedLayerNorm"] = Norm  # which is Apex's
    return module


@storable
def bert_layer(config: base.BertConfig) -> ModuleSpec:
    """The local layer of the config's ``bert_type``, with torch's norms."""
    if config.bert_type == "megatron":
        layer = copy.deepcopy(bert_layer_local_spec)
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    else:
        layer = get_bert_layer_local_spec_postln()
        layer.submodules.post_att_layernorm = layer.submodules.post_mlp_layernorm = Norm
    return layer


@storable
class BertOnCpu(base.BertModel):
    """Its steps, its reductions and its config are NeMo's."""

    def __init__(
        self,
        config: base.BertConfig,
        optim: OptimizerModule | None = None,
        tokenizer: TokenizerSpec | None = None,
        model_transform: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        pl.LightningModule.__init__(self)  # NeMo's constructor begins by asserting that the library is there
        self.config = config
        self.tokenizer = tokenizer
        self.model_transform = model_transform
        self.optim = optim or MegatronOptimizerModule(OptimizerConfig(lr=1e-4))
        self.optim.connect(self)
        self._training_loss_reduction = self._validation_loss_reduction = None

    def configure_model(self, *args: Any, **kwargs: Any) -> None:
        with overridden(self.config, configure_model=partial(_second_import().BertConfig.configure_model, self.config)):
            super().configure_model(*args, **kwargs)


@storable
class BertEmbeddingOnCpu(BertOnCpu, BertEmbeddingModel):
    """Likewise."""
