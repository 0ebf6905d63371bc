"""Llama with a norm on each head's queries and keys."""

from dataclasses import replace

from nemo_distloss.models.families.llama import FAMILY as LLAMA
from nemo_distloss.models.family import links_of
from nemo_distloss.models.translations import LAYERED_WINDOW

_NORMS = {"self_attention.q_layernorm.": "self_attn.q_norm", "self_attention.k_layernorm.": "self_attn.k_norm"}

FAMILY = replace(
    LLAMA,
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    fixed={**LLAMA.fixed, "qk_layernorm": True},
    keys=("num_query_groups", "rotary_base", "tie_embeddings"),
    required={"hidden_act": "silu", "attention_bias": False},
    translations=(*LLAMA.translations, LAYERED_WINDOW),
    layer_weights=dict(LLAMA.layer_weights) | links_of(_NORMS, bias=False),
)
