"""The model of transformers that a run's becomes, and its config. A run that none can express is refused by name."""

import json
from typing import Any, NamedTuple

from nemo_distloss.models.family import SWITCHED_OFF, Family, families
from nemo_distloss.models.hub.config import family_of, in_both_spellings, read_settings, written_settings
from nemo_distloss.models.hub.json_files import Json
from nemo_distloss.models.translations import Settings

# NeMo's other configs change the arithmetic in code.
_PLAIN_CLASSES = ("GPTConfig", "EncoderConfig", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3")
_CONFIG_KEYS = {"bert_binary_head": "loss.add_sop_loss"}  # where Megatron's name would tell a user nothing
_ONE_LABEL = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


class Target(NamedTuple):
    family: Family
    config: Json


def _new(family: Family, settings: Settings) -> Target:
    values = {"model_type": family.model_type, "vocab_size": settings["vocab_size"], **family.required}
    return Target(family, values | written_settings(family, settings))


def _as_the_source(source: Json, settings: Settings) -> Target:
    """The source's own config, but for what the run has changed."""
    family = family_of(source)
    before = written_settings(family, read_settings(family, source))
    changed = {key: value for key, value in written_settings(family, settings).items() if value != before[key]}
    config = in_both_spellings(source) | changed | {"vocab_size": settings["vocab_size"]}
    if changed.keys() & {"rope_theta", "rope_scaling"}:
        config.pop("rope_parameters", None)
    return Target(family, config)


def _differences(target: Target, settings: Settings) -> list[str]:
    family = target.family
    expressed: dict[str, Any] = {**SWITCHED_OFF, **family.fixed, **family.exported_if}
    expressed |= read_settings(family, target.config)
    used = {**SWITCHED_OFF, **settings}
    expressed, used = json.loads(json.dumps([expressed, used]))  # a tuple and a list are the same
    return [
        f"{_CONFIG_KEYS.get(name, name)}={used.get(name)}" for name in expressed if used.get(name) != expressed[name]
    ]


def target_of(settings: Settings, source: Json | None, model_type: str | None) -> Target:
    """The family of the source's config if there is one, or else the nearest, where ``model_type`` wins a tie."""
    kind = ("pooled" in settings, bool(settings.get("num_moe_experts")))
    candidates = [family for family in families() if (family.encoder, bool(family.expert_weights)) == kind]
    if not (candidates and settings["class"].startswith(_PLAIN_CLASSES)):
        raise ValueError(f"this {settings['class']} is none of {', '.join(each.model_class for each in families())}")
    if source is not None and family_of(source) in candidates:
        target = _as_the_source(source, settings)
    else:

        def distance(target: Target) -> tuple[int, int, bool]:
            family = target.family
            return len(_differences(target, settings)), -len(family.exported_if), family.model_type != model_type

        target = min((_new(family, settings) for family in candidates), key=distance)
    if differences := _differences(target, settings):
        name = target.family.model_class
        raise ValueError(f"the nearest model in transformers, {name}, has no {', '.join(differences)}")
    if not settings.get("reward"):
        return target
    labels = {} if len(target.config.get("id2label") or ()) == 1 else _ONE_LABEL
    return Target(target.family.as_reward_model(), target.config | labels)
