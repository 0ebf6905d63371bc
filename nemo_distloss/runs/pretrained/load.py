"""Builds a source's model at the current parallel layout."""

import dataclasses
import os
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig

from nemo_distloss._names import nearest
from nemo_distloss.megatron.head.score import add_score_layer
from nemo_distloss.models.padded_heads import PaddedHeads
from nemo_distloss.models.source_weights import SourceWeights, fill_from
from nemo_distloss.runs.pretrained.source import TIED, Source, open_source

_SCORE_SEED = 0
_DEFAULTS = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_token_dispatcher_type": "alltoall",  # Megatron refuses varying lengths with its default, experts or not
    "apply_rope_fusion": False,
    "gradient_accumulation_fusion": False,  # which needs Megatron's DDP
    "deallocate_pipeline_outputs": False,
    **dict.fromkeys(("recompute_granularity", "recompute_method", "recompute_num_layers")),
}


def _layout(has_experts: bool) -> dict[str, Any]:
    sizes = {
        "tensor_model_parallel_size": parallel_state.get_tensor_model_parallel_world_size(),
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "virtual_pipeline_model_parallel_size": parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
    }
    if has_experts:
        sizes["expert_model_parallel_size"] = parallel_state.get_expert_model_parallel_world_size()
        sizes["expert_tensor_parallel_size"] = parallel_state.get_expert_tensor_parallel_world_size()
    return sizes


def _precision(given: dict[str, Any]) -> dict[str, Any]:
    """Megatron has four fields for it, of which any one will do here."""
    of_flags = torch.bfloat16 if given.get("bf16") else torch.float16 if given.get("fp16") else torch.float32
    dtype = given.get("params_dtype", of_flags)
    flags = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    return {"params_dtype": dtype, "pipeline_dtype": dtype, **flags}


def _check_given(given: dict[str, Any], kind: type[TransformerConfig], layout: dict[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(kind) if field.name != "vocab_size"]
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"from_pretrained has no option {name}; the nearest is {nearest(name, known)}")
        if layout.get(name, value) != value:
            raise ValueError(f"{name} is {layout[name]} in parallel_state, which decides the layout, got {value}")


def _config(source: Source, reward: bool, given: dict[str, Any]) -> tuple[TransformerConfig, PaddedHeads]:
    has_experts = bool(source.arguments.get("num_moe_experts"))
    layout = _layout(has_experts)
    tp = layout["tensor_model_parallel_size"]
    _check_given(given, source.config_class, layout)
    is_interleaved = bool(layout["virtual_pipeline_model_parallel_size"])
    for_layout = {
        "sequence_parallel": has_experts,
        "batch_p2p_comm": not is_interleaved,
        "variable_seq_lengths": not is_interleaved,  # whose exchange of shapes can deadlock
    }
    arguments: dict[str, Any] = source.arguments | _DEFAULTS | layout | for_layout | _precision(given) | given
    arguments["sequence_parallel"] &= tp > 1
    if reward:
        arguments[TIED] = False
    if isinstance(windows := arguments.get("window_attn_skip_freq"), list):  # num_layers may have cut the model
        arguments["window_attn_skip_freq"] = windows[: arguments["num_layers"]]
    sizes: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(source.config_class)} | arguments
    heads = PaddedHeads.of(sizes, tp)
    arguments["kv_channels"] = sizes["kv_channels"] or sizes["hidden_size"] // sizes["num_attention_heads"]
    return source.config_class(**arguments | heads.settings(padded=True)), heads


def _seed_megatron() -> None:
    """Its layers draw their first weights from a generator that the program may not have seeded."""
    if not tensor_parallel.get_cuda_rng_tracker().is_initialized():
        with torch.random.fork_rng(devices=[]):
            tensor_parallel.model_parallel_cuda_manual_seed(torch.initial_seed() % 2**31)


def build(source: Source, weights: SourceWeights, reward: bool, given: dict[str, Any]) -> list[Any]:
    """This rank's virtual stages."""
    config, heads = _config(source, reward, given)
    if reward and hasattr(config, "pooled"):
        raise ValueError("reward=True needs a decoder, and the source is an encoder")
    _seed_megatron()
    virtual = config.virtual_pipeline_model_parallel_size
    stages = [source.new_stage(config, number) for number in (range(virtual) if virtual else [None])]
    config.vocab_size = source.vocab_size  # only now, or NeMo would not pad it
    for stage in stages:
        if reward:
            add_score_layer(stage)
        stage.to(torch.cuda.current_device(), config.params_dtype)
        fill_from(stage, weights, _SCORE_SEED, heads)
        stage.pretrained_source = source
        stage.padded_heads = heads
    return stages


def from_pretrained(
    source: str | os.PathLike[str], *, reward: bool = False, trust_checkpoint: bool = False, **config: Any
) -> Any:
    """A Megatron model with the source's weights, at the layout of ``parallel_state``. Every rank calls it.

    The model is this rank's pipeline stage, or a list of its virtual stages. It is in fp32, and has no dropout. If TP
    does not divide its query groups, it gets further ones that are 0 and stay so.

    Args:
        source: A Hugging Face model by its name or folder, a NeMo checkpoint, or a run's ``out_dir``.
        reward: Put a new score layer in place of the output layer, for ``RewardLoss``. A reward model keeps its own.
        trust_checkpoint: Let a checkpoint run code when it is loaded.
        config: Fields of ``TransformerConfig``, such as ``bf16=True``. ``num_layers`` keeps the first so many layers.
    """
    if not parallel_state.model_parallel_is_initialized():
        raise RuntimeError("from_pretrained needs a layout: call parallel_state.initialize_model_parallel first")
    opened = open_source(os.path.expanduser(source), trust_checkpoint)
    stages = build(opened, opened.weights(), reward or opened.is_reward_model, config)
    return stages if len(stages) > 1 else stages[0]
