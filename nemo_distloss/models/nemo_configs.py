"""Describes a model as NeMo builds it: from a family's settings, or as a checkpoint has stored it."""

import dataclasses
from pathlib import Path

import fiddle as fdl
import nemo_run as run
from megatron.core import ModelParallelConfig
from nemo.collections import llm
from nemo.collections.llm.fn import activation
from nemo.collections.llm.gpt.model.llama import Llama31Config
from torch.nn import functional

from nemo_distloss.models.checkpoint.context import Call, read_context
from nemo_distloss.models.checkpoint.rebuild import rebuild
from nemo_distloss.models.checkpoint.vetting import check_index
from nemo_distloss.models.family import Family
from nemo_distloss.models.layers.encoder import EncoderConfig, EncoderModel, encoder_block
from nemo_distloss.models.layers.lora import LoraModel
from nemo_distloss.models.layers.reward import RewardModel
from nemo_distloss.models.layers.specs import gpt_layers, moe_layers

# The layout, overlap and precision of the run that made a checkpoint, which are no part of its model.
_RUN_SETTINGS = {field.name for field in dataclasses.fields(ModelParallelConfig)} | {
    "cp_comm_type",
    "distribute_saved_activations",
    "enable_cuda_graph",
    "external_cuda_graph",
    "first_last_layers_bf16",
    "moe_enable_deepep",
    "moe_shared_expert_overlap",
    "moe_token_dispatcher_type",
}
_RUN_PREFIXES = ("account_for_", "cuda_graph_", "fp4", "fp8", "num_layers_in_", "pipeline_", "tp_comm_")


def new_model(family: Family, settings: dict[str, object]) -> run.Config:
    name = family.fixed["activation_func"]
    function = getattr(functional, name, None) or getattr(activation, name)
    settings = {**family.fixed, **settings, "activation_func": function}
    if family.encoder:
        return run.Config(EncoderModel, run.Config(EncoderConfig, transformer_layer_spec=encoder_block, **settings))
    kind = Llama31Config if "scale_factor" in settings else llm.GPTConfig
    layers = run.Partial(moe_layers) if family.expert_weights else gpt_layers
    return run.Config(llm.GPTModel, run.Config(kind, transformer_layer_spec=layers, **settings))


def stored_model(checkpoint: Path, trusted: bool, routes_no_padding: bool) -> run.Config:
    """Without its adapters, its score layer and the settings of its run.

    With ``routes_no_padding`` it gets our MoE layer, because before 0.16 Megatron's own cannot leave padding out.
    """
    check_index(checkpoint / "weights", trusted)
    described = read_context(checkpoint)["model"]
    if isinstance(described, Call):  # its optimizer and the rest are not needed, so they are not even imported
        described = Call(described.target, {"config": described.arguments.get("config")})
    stored = rebuild(checkpoint, "model", described, trusted)
    kind = fdl.get_callable(stored)
    if not (isinstance(kind, type) and issubclass(kind, llm.GPTModel)):
        raise ValueError(f"no run can start from {checkpoint}, a {kind.__name__}")
    config = fdl.cast(run.Config, stored.config)
    if config.transformer_layer_spec in (llm.gpt.model.base.default_layer_spec, gpt_layers):
        has_our_experts = routes_no_padding and config.num_moe_experts
        config.transformer_layer_spec = run.Partial(moe_layers) if has_our_experts else gpt_layers
    for name in list(config.__arguments__):
        if name in _RUN_SETTINGS or name.startswith(_RUN_PREFIXES):
            delattr(config, name)
    return run.Config(llm.GPTModel if issubclass(kind, LoraModel | RewardModel) else kind, config)
