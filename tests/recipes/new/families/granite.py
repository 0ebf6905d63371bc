from dataclasses import replace

from nemo_distloss.models.families.llama import FAMILY as LLAMA

FAMILY = replace(
    LLAMA,
    model_type="granite",
    model_class="GraniteForCausalLM",
    settings={**LLAMA.settings, "softmax_scale": "attention_multiplier"},
)
