from dataclasses import replace

from nemo_distloss.models.families.llama import FAMILY as LLAMA
from nemo_distloss.models.family import links_of

FAMILY = replace(
    LLAMA,
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    fixed={**LLAMA.fixed, "add_qkv_bias": True},
    settings={ours: theirs for ours, theirs in LLAMA.settings.items() if ours != "kv_channels"},
    layer_weights=LLAMA.layer_weights
    | links_of({"self_attention.linear_qkv.": "self_attn.q_proj self_attn.k_proj self_attn.v_proj"}, bias=True),
)
