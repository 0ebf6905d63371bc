"""The blocks of layers of our GPTs. Each function that gives one fits NeMo's ``transformer_layer_spec``."""

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)

import copy

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from nemo_distloss._storable import storable
from nemo_distloss.megatron import moe_spec
from nemo_distloss.models.layers.gpt import gpt_block, has_experts


def runs_transformer_engine(in_16_bits: bool) -> bool:
    """Its CP and its packing need 16 bits."""
    return HAVE_TE and in_16_bits and torch.cuda.is_available()


@storable
def gpt_layers(config: TransformerConfig, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Transformer Engine's layers where they can run, and otherwise ``gpt_block``."""
    if runs_transformer_engine(config.bf16 or config.fp16):
        return get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=vp_stage)
    return gpt_block(config, vp_stage)


@storable
def moe_layers(
    config: TransformerConfig,
    vp_stage: int | None = None,
    balance_over_dp: bool = False,
    shared_expert_gate: bool = False,
    exact_balance: bool = False,
) -> TransformerBlockSubmodules:
    """The same, with our MoE layer wherever Megatron would put its own."""
    if config.num_moe_experts is None:
        raise ValueError("distloss_moe_layers needs a model with num_moe_experts")
    block = copy.deepcopy(gpt_layers(config, vp_stage))
    for layer in block.layer_specs:
        if has_experts(layer):
            layer.submodules.mlp = moe_spec(
                balance_over_dp=balance_over_dp, shared_expert_gate=shared_expert_gate, exact_balance=exact_balance
            )
    return block


def moe_options(config: TransformerConfig) -> dict[str, bool]:
    """Those that the config's ``moe_layers`` was given."""
    given = getattr(config.transformer_layer_spec, "keywords", {})
    return {"balance_over_dp": False, "shared_expert_gate": False, **given}
