"""Llama with a sliding window."""

from dataclasses import replace

from nemo_distloss.models.families.llama import FAMILY as LLAMA
from nemo_distloss.models.translations import WINDOW

FAMILY = replace(
    LLAMA,
    model_type="mistral",
    model_class="MistralForCausalLM",
    keys=("num_query_groups", "rotary_base", "tie_embeddings"),
    required={"hidden_act": "silu"},
    translations=(*LLAMA.translations, WINDOW),
)
