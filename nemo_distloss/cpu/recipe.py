"""Turns a recipe for GPUs, ours or NeMo's, into one for the CPU mode."""

import itertools

import fiddle as fdl
import nemo_run as run
import torch
from nemo.collections import llm
from nemo.collections.llm.bert.model import base as bert_base
from nemo.collections.llm.gpt.model import base
from nemo.lightning.pytorch.callbacks.deepep import DeepEPCallback
from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

from nemo_distloss.cpu.bert import BertEmbeddingOnCpu, BertOnCpu, bert_layer
from nemo_distloss.cpu.strategy import CpuStrategy
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.models.layers.lora import LoRA
from nemo_distloss.models.layers.specs import gpt_layers
from nemo_distloss.nemo.step import data_step

_MODEL = {
    "masked_softmax_fusion": False,
    "apply_rope_fusion": False,
    "gradient_accumulation_fusion": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "persist_layer_norm": False,
    "batch_p2p_comm": False,  # as the overlap callback, which is dropped, has it for virtual stages
    "overlap_p2p_comm": False,
}
_OPTIMIZER = {
    "use_distributed_optimizer": False,
    "use_precision_aware_optimizer": False,  # which is Transformer Engine's, and what the dtypes below are for
    **dict.fromkeys(("main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), torch.float32),
}
_RECOMPUTED_BY_TRANSFORMER_ENGINE = ("layernorm", "mla_up_proj", "moe_act")
_GPU_CALLBACKS = (MegatronCommOverlapCallback, DeepEPCallback)
_FUNCTIONS = ("transformer_layer_spec", "forward_step_fn", "data_step_fn")
_REPLACED = {
    base.default_layer_spec: gpt_layers,
    base.gpt_forward_step: gpt_forward,  # NeMo's insists on an attention mask in the batch
    base.gpt_data_step: data_step,
    bert_base.default_layer_spec: bert_layer,
}
CPU_MODELS = {llm.BertModel: BertOnCpu, llm.BertEmbeddingModel: BertEmbeddingOnCpu}


def _set(config: object, **values: object) -> None:
    """Set those of the arguments that ``config`` has."""
    for name, value in values.items():
        if isinstance(config, fdl.Buildable) and name in dir(config):
            setattr(config, name, value)


def on_cpu(recipe: run.Partial) -> run.Partial:
    trainer = recipe.trainer
    model = recipe.model.config
    trainer.accelerator = "cpu"
    fdl.update_callable(trainer.strategy, CpuStrategy)
    # With two ranks NeMo's progress printer deadlocks, and the distributed optimizer cannot be saved.
    _set(trainer.strategy, ckpt_async_save=False, replace_progress_bar=False)
    _set(trainer.strategy.ddp, use_distributed_optimizer=False, overlap_param_gather=False, average_in_collective=False)
    _set(recipe.optim.config, **_OPTIMIZER)
    _set(recipe.data, num_workers=0, persistent_workers=False, pin_memory=False)
    _set(model, **_MODEL)
    if modules := getattr(model, "recompute_modules", None):
        model.recompute_modules = [name for name in modules if name not in _RECOMPUTED_BY_TRANSFORMER_ENGINE]
    for name, (stock, ours) in itertools.product(_FUNCTIONS, _REPLACED.items()):
        if getattr(model, name) is stock:
            setattr(model, name, ours)
    if (kind := fdl.get_callable(recipe.model)) in CPU_MODELS:
        fdl.update_callable(recipe.model, CPU_MODELS[kind])
    trainer.callbacks = [c for c in trainer.callbacks or [] if fdl.get_callable(c) not in _GPU_CALLBACKS]
    peft = recipe.peft if "peft" in dir(recipe) else None
    if peft is not None and fdl.get_callable(peft) is llm.peft.LoRA:
        fdl.update_callable(peft, LoRA)
    return recipe
