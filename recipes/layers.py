"""The transformer layers of the GPT recipes: Transformer Engine's where it can run, and otherwise torch's."""

import copy
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import HAVE_TE, get_gpt_decoder_block_spec
from megatron.core.transformer.moe.moe_layer import MoELayer

from nemo_distloss.cpu.specs import gpt_block
from nemo_distloss.megatron import moe_spec


def gpt_layers(config: Any, vp_stage: int | None = None) -> Any:
    if HAVE_TE and torch.cuda.is_available() and (config.bf16 or config.fp16):  # its CP and packing need 16 bits
        return get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=vp_stage)
    return gpt_block(config, vp_stage)


def moe_layers(config: Any, vp_stage: int | None = None, balance_over_dp: bool = False) -> Any:
    """The same, with our MoE layer wherever Megatron would put its own."""
    if config.num_moe_experts is None:
        raise ValueError("distloss_moe_layers needs a model with num_moe_experts")
    block = copy.deepcopy(gpt_layers(config, vp_stage))
    for layer in block.layer_specs:
        if layer.submodules.mlp.module is MoELayer:
            layer.submodules.mlp = moe_spec(balance_over_dp=balance_over_dp)
    return block


def balances_over_dp(config: Any) -> bool:
    return getattr(config.transformer_layer_spec, "keywords", {}).get("balance_over_dp", False)
