"""Calls a Megatron GPT model on a micro-batch."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from torch import Tensor, nn

from nemo_distloss._checks import check_values
from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.megatron.batch.packing import packing_arguments
from nemo_distloss.megatron.batch.slicing import tokens_of, with_cu_seqlens_argmin
from nemo_distloss.megatron.moe.inputs import as_context_mask
from nemo_distloss.megatron.moe.layer import MegatronMoe
from nemo_distloss.megatron.moe.settings import loss_weights
from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.megatron.stacks.model import MODELS_TAKE_PADDING, forward_takes, groups_of, is_hybrid, language_model


def _padding_for(core: LanguageModule, padding_mask: Tensor, groups: Groups) -> Tensor:
    """Under sequence parallelism only a GPT's first stage splits the mask itself."""
    padding_mask = padding_mask.bool()
    if core.config.sequence_parallel and (is_hybrid(core) or not core.pre_process):
        return padding_mask.chunk(size_of(groups.tp), dim=1)[rank_in(groups.tp)].contiguous()
    return padding_mask


def _has_experts_in_mtp_layers(core: LanguageModule) -> bool:
    return bool(MODELS_TAKE_PADDING and core.config.num_moe_experts and getattr(core, "mtp_process", False))


def _check_padding_is_harmless(config: TransformerConfig, padding_mask: Tensor) -> None:
    """For Megatron's own MoE layers in a model that takes no ``padding_mask``, as none does before 0.16."""
    if loss_weights(config) or config.moe_expert_capacity_factor or config.moe_router_enable_expert_bias:
        rule = (
            "the model takes no padding_mask, so Megatron's MoE layers would count padding in their auxiliary losses, "
            "capacity or bias. Use moe_spec() or distloss_moe_layers. Otherwise a batch must have no padding"
        )
        check_values(padding_mask == 0, rule, lambda: f"{padding_mask.count_nonzero()} padded positions")
    else:
        warnings.warn("The model takes no padding_mask, so Megatron's MoE layers spend time on padding.", stacklevel=1)


def routing(core: LanguageModule, padding_mask: Tensor | None, choices: Tensor | None) -> AbstractContextManager[None]:
    """Inside the block, our MoE layers route no padding, and replay the choices. The model has no argument for them."""
    if padding_mask is None and choices is None:
        return nullcontext()
    mlps = [getattr(layer, "mlp", None) for layer in getattr(getattr(core, "decoder", None), "layers", ())]
    has_megatrons = any(isinstance(mlp, BaseMoELayer) for mlp in mlps)
    if choices is not None and (has_megatrons or is_hybrid(core) or not core.config.num_moe_experts):
        raise ValueError("the batch has routed_experts, which only a GPT whose experts are moe_spec's can replay")
    if has_megatrons and padding_mask is not None:
        _check_padding_is_harmless(core.config, padding_mask)
    if not any(isinstance(mlp, MegatronMoe) for mlp in mlps):
        return nullcontext()
    context_mask = as_context_mask(padding_mask, choices, core.config)
    return overridden(core.decoder, forward=partial(core.decoder.forward, context_mask=context_mask))


@storable
def gpt_forward(model: nn.Module, batch: Batch, **options: object) -> Any:
    """Call a GPT model on a batch with Megatron's keys. Without an ``attention_mask``, attention is causal."""
    core = language_model(model)
    batch = with_cu_seqlens_argmin(batch if isinstance(batch, MicroBatch) else MicroBatch(batch, groups_of(model)))
    options |= packing_arguments(core, batch)
    padding_mask = batch.get("padding_mask")
    if padding_mask is None and options.get("packed_seq_params") and _has_experts_in_mtp_layers(core):
        # Given a mask, as under CP, MTP layers take each sequence's end for padding. So they get one at every layout.
        padding_mask = torch.zeros_like(tokens_of(batch), dtype=torch.bool)
    if padding_mask is not None and forward_takes(model, "padding_mask"):
        options["padding_mask"] = _padding_for(core, padding_mask, batch.groups)
        padding_mask = None
    inputs = batch.get("tokens"), batch.get("position_ids"), batch.get("attention_mask")
    with routing(core, padding_mask, batch.get("routed_experts")):
        return model(*inputs, labels=batch.get("labels"), **options)
