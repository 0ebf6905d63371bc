"""Llama with a bias on queries, keys and values. Qwen2.5 is one too."""

from dataclasses import replace

from nemo_distloss.models.families.llama import FAMILY as LLAMA
from nemo_distloss.models.family import links_of
from nemo_distloss.models.translations import LAYERED_WINDOW

FAMILY = replace(
    LLAMA,
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    fixed={**LLAMA.fixed, "add_qkv_bias": True},
    keys=("num_query_groups", "rotary_base", "tie_embeddings"),
    required={"hidden_act": "silu"},
    translations=(*LLAMA.translations, LAYERED_WINDOW),
    layer_weights=dict(LLAMA.layer_weights)
    | links_of({"self_attention.linear_qkv.": "self_attn.q_proj self_attn.k_proj self_attn.v_proj"}, bias=True),
)
