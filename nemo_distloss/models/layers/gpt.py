"""A GPT's layers without Transformer Engine, for any release of Megatron-Core. They take packed rows, CP and SP."""

import nemo_distloss.megatron  # noqa: F401  # isort: skip  (first: it prepares Megatron's import)


from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from nemo_distloss._storable import storable
from nemo_distloss.models.layers.local import Attention, Norm

# Transformer Engine fuses these norms into the next layer, and Megatron's local spec has no map for them.
_LATENT_KEYS = {
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.layer_norm_",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def has_experts(layer: ModuleSpec) -> bool:
    """Whether Megatron's own MoE layer is its MLP. Newer releases describe that by a ``partial``."""
    mlp = layer.submodules.mlp
    return getattr(mlp, "func", getattr(mlp, "module", None)) is MoELayer


@storable
def gpt_block(config: TransformerConfig, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Megatron's local GPT layers, with our attention and norms."""
    if config.multi_latent_attention and config.tensor_model_parallel_size > 1:
        raise ValueError(
            "multi_latent_attention under tensor parallelism needs Transformer Engine: "
            "Megatron's local layers do not add up the gradient of the keys' rotary part over the ranks"
        )
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=vp_stage)
    for layer in block.layer_specs:
        modules = layer.submodules
        attention = layer.submodules.self_attention.submodules
        modules.input_layernorm = modules.pre_mlp_layernorm = Norm
        attention.core_attention = Attention
        if config.multi_latent_attention:
            modules.sharded_state_dict_keys_map = dict(_LATENT_KEYS)
        if has_experts(layer):  # Transformer Engine's checkpoints keep this norm under its own name
            modules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        for name in ("q_layernorm", "kv_layernorm" if config.multi_latent_attention else "k_layernorm"):
            setattr(attention, name, Norm if config.qk_layernorm else IdentityOp)
    return TransformerBlockSubmodules(block.layer_specs, layer_norm=Norm)
