"""What a run records of its model's config, and what an export needs of it."""

from typing import Any

from megatron.core.transformer import TransformerConfig

from nemo_distloss.models.family import SWITCHED_OFF, loadable_families
from nemo_distloss.models.layers.specs import moe_options

_MODEL_SETTINGS = sorted(
    {name for family in loadable_families().values() for name in (*family.fixed, *family.settings)}
    | {
        *SWITCHED_OFF,
        "pooled",
        "embedder",
        "bert_binary_head",
        "hidden_dropout",
        "attention_dropout",
        "init_method_std",
    }
)


def settings_of(config: TransformerConfig) -> dict[str, Any]:
    experts = [name for name in vars(config) if name.startswith("moe_")] if config.num_moe_experts else []
    settings = {name: getattr(config, name) for name in (*_MODEL_SETTINGS, *experts) if hasattr(config, name)}
    named = {"class": type(config).__name__, "activation_func": config.activation_func.__name__}
    return settings | named | moe_options(config)
