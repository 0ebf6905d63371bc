"""A model's ``config.json`` as Megatron's settings, and back. What is not implemented is refused by name."""

import copy
import inspect
from typing import Any

import transformers

from nemo_distloss._errors import explaining
from nemo_distloss.models.family import Family, loadable_families
from nemo_distloss.models.hub.embedder import SENTENCE_CONFIG
from nemo_distloss.models.hub.json_files import Json, read_json
from nemo_distloss.models.translations import Settings

CONFIG = "config.json"
GENERATION = "generation_config.json"

_INERT = (
    *("vocab_size", "initializer_range", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
    # transformers 5 declares these for each family too.
    *("transformers_version", "architectures", "output_hidden_states", "return_dict", "dtype", "tie_word_embeddings"),
    *("chunk_size_feed_forward", "id2label", "label2id", "problem_type"),
)
# What may stand in the config of any family, for transformers or for the model's own code.
_REQUIRED = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1.0,
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
}


def source_files(name: str) -> dict[str, Json]:
    """The settings that come with a model in a folder or on the hub, by the names of their files."""
    found = {file: read_json(name, file) for file in (CONFIG, GENERATION, SENTENCE_CONFIG)}
    files = {file: content for file, content in found.items() if content is not None}
    if CONFIG not in files:
        raise ValueError(f"{name} is no model, run or NeMo checkpoint: it has no {CONFIG}")
    return files


def family_of(values: Json) -> Family:
    families = loadable_families()
    if values.get("model_type") not in families:
        raise ValueError(f"is a {values.get('model_type')} model; the families that load are {', '.join(families)}")
    return families[values["model_type"]]


def source_family(values: Json) -> Family:
    """``family_of``, or its reward model if the config names that class."""
    family = family_of(values)
    if family.encoder or family.as_reward_model().model_class not in (values.get("architectures") or ()):
        return family
    if (labels := parsed(values).num_labels) != 1:
        raise ValueError(f"is a classifier with {labels} labels, and a reward model has one")
    return family.as_reward_model()


def in_both_spellings(values: Json) -> Json:
    """With the keys that transformers 5 has renamed also under their former names, which are all that 4 reads."""
    former = {}
    if values.get("rope_parameters"):
        scaling = dict(values["rope_parameters"])
        former = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
        if scaling not in ({}, {"rope_type": "default"}):
            former["rope_scaling"] = scaling
    if values.get("model_type") == "qwen3_moe" and "num_local_experts" in values:
        former["num_experts"] = values["num_local_experts"]
    for key, value in former.items():
        if values.get(key) not in (None, value):
            newer = "num_local_experts" if key == "num_experts" else "rope_parameters"
            raise ValueError(f"has {key}={values[key]} and {newer}={values[newer]}, which disagree")
    return values | former


def parsed(values: Json) -> transformers.PretrainedConfig:
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(in_both_spellings(values)))


def check_implemented(family: Family, values: Json) -> None:
    """Every key that transformers declares for the family must have been judged, those of later releases too."""
    config = parsed(values)
    judged = {*family.settings.values(), *_INERT, *family.inert}
    judged |= {config.attribute_map.get(key, key) for key in family.settings.values()}
    judged |= {key for translation in family.translations for key in translation.keys}
    declared = inspect.signature(type(config).__init__).parameters.values()
    required = {
        each.name: each.default for each in declared if each.name not in judged and each.default is not each.empty
    }
    required |= _REQUIRED | dict(family.required) | {"is_causal": not family.encoder}
    if "layer_types" not in judged:  # which would give the layers different windows
        kind = "sliding_attention" if "sliding_window" in judged and config.sliding_window else "full_attention"
        required["layer_types"] = [kind] * config.num_hidden_layers
    for key, value in required.items():
        if getattr(config, key, None) not in (None, value):
            raise ValueError(f"has {key}={getattr(config, key)!r}, and only {value!r} is implemented")
    if own_code := [name for name in values.get("auto_map") or () if name.startswith("AutoModel")]:
        raise ValueError(f"has code of its own, in auto_map's {own_code[0]}, which is not run")


def read_settings(family: Family, values: Json) -> dict[str, Any]:
    """Those that change what the model computes, under Megatron's names."""
    config = parsed(values)
    settings = {ours: getattr(config, theirs, None) for ours, theirs in family.settings.items()}
    if "rotary_base" in settings and not hasattr(config, "rope_theta"):  # transformers 5
        settings["rotary_base"] = config.rope_parameters["rope_theta"]
    if "ffn_hidden_size" in settings:
        settings["ffn_hidden_size"] = settings["ffn_hidden_size"] or 4 * config.hidden_size
    settings["num_query_groups"] = settings.get("num_query_groups") or config.num_attention_heads
    settings["kv_channels"] = settings.get("kv_channels") or config.hidden_size // config.num_attention_heads
    for translation in family.translations:
        settings |= translation.read(config)
    return settings


def read_model(name: str, values: Json, refuses_unknown_settings: bool = True) -> tuple[Family, dict[str, Any]]:
    """The family of the source ``name``, whose config is ``values``, and the settings with which Megatron trains it."""
    with explaining(name):
        family = source_family(values)
        if refuses_unknown_settings:
            check_implemented(family, values)
        settings = read_settings(family, values)
    if family.expert_weights:
        settings["ffn_hidden_size"] = settings["moe_ffn_hidden_size"]
        settings["moe_aux_loss_coeff"] = _balance_weight(values)
    return family, settings


def written_settings(family: Family, settings: Settings) -> Json:
    """The way back."""
    names = transformers.CONFIG_MAPPING[family.model_type].attribute_map
    values = {names.get(theirs, theirs): settings[ours] for ours, theirs in family.settings.items()}
    for translation in family.translations:
        values |= translation.write(settings)
    return values


def _balance_weight(values: Json) -> float:
    """Megatron's coefficient for the balance loss that transformers would add to this model's loss.

    transformers adds it only under ``output_router_logits``. Its loss is a mean over the layers, and Megatron's their
    sum; and it counts each token's k choices as k, where Megatron counts them as one.
    """
    config = parsed(values)
    if not config.output_router_logits:
        return 0.0
    return config.router_aux_loss_coef * config.num_experts_per_tok / config.num_hidden_layers
