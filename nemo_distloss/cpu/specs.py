"""Blocks of layers that need no Transformer Engine. Each function fits NeMo's ``transformer_layer_spec``."""

from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from nemo.collections.llm.bert.model.bert_spec import get_bert_layer_local_spec_postln

from nemo_distloss.cpu.layers import Attention, Norm


def gpt_block(config: Any, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Megatron's local GPT layers, with our attention and norms."""
    if config.multi_latent_attention:
        raise ValueError("multi_latent_attention needs Transformer Engine")
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=vp_stage)
    for layer in block.layer_specs:
        modules, attention = layer.submodules, layer.submodules.self_attention.submodules
        modules.input_layernorm = modules.pre_mlp_layernorm = Norm
        attention.core_attention = Attention
        if modules.mlp.module is MoELayer:  # Transformer Engine's checkpoints keep this norm under its own name
            modules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        attention.q_layernorm = attention.k_layernorm = Norm if config.qk_layernorm else IdentityOp
    return TransformerBlockSubmodules(block.layer_specs, layer_norm=Norm)


def encoder_block(config: Any, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """BERT's layers, which normalise after each residual and have no final norm."""
    layer = get_bert_layer_local_spec_postln()
    layer.submodules.post_att_layernorm = layer.submodules.post_mlp_layernorm = Norm
    layer.submodules.self_attention.submodules.core_attention = Attention
    return TransformerBlockSubmodules([layer] * get_num_layers_to_build(config, vp_stage))
