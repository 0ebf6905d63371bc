"""Reads a Hugging Face model as Megatron's settings and weights. Nothing may be left unmapped."""

from typing import Any

import transformers
from torch import Tensor

from nemo_distloss.models.family import ROPE_SCALING, Family, loadable_families


def read_settings(name: str) -> tuple[Family, dict[str, Any], int]:
    """The model's family, its settings under Megatron's names, and the size of its vocabulary."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    families = loadable_families()
    if config.model_type not in families:
        raise ValueError(f"{name} is a {config.model_type} model; the families that load are {', '.join(families)}")
    family = families[config.model_type]
    for key, value in family.required.items():
        if getattr(config, key, value) != value:
            raise ValueError(f"{name} has {key}={getattr(config, key)!r}, and only {value!r} is supported")
    settings = {ours: getattr(config, theirs) for ours, theirs in family.settings.items()}
    settings["ffn_hidden_size"] = settings["ffn_hidden_size"] or 4 * config.hidden_size
    settings.setdefault("num_query_groups", config.num_attention_heads)
    settings.setdefault("kv_channels", config.hidden_size // config.num_attention_heads)
    if scaling := getattr(config, "rope_scaling", None):
        if scaling.get("rope_type") != "llama3":
            raise ValueError(f"{name} has rope_scaling={scaling}, and only the llama3 kind is supported")
        settings |= {ours: scaling[theirs] for ours, theirs in ROPE_SCALING.items()}
    return family, settings, config.vocab_size


class Weights:
    """A Hugging Face model's weights, by their key and index in a Megatron checkpoint."""

    def __init__(self, name: str) -> None:
        family, self._settings, _ = read_settings(name)
        model, report = getattr(transformers, family.model_class).from_pretrained(
            name, dtype="auto", output_loading_info=True
        )
        self._name = name
        self._tensors = dict(model.named_parameters())
        self._links = {(key, index): link for key, index, link in family.links(self._settings)}
        mapped = {name for link in self._links.values() for name in link.names}
        problems = {
            "lacks the weights": [*report["missing_keys"], *(mapped - set(self._tensors))],
            "has weights with no place in our model": [*report["unexpected_keys"], *(set(self._tensors) - mapped)],
        }
        for problem, keys in problems.items():
            if keys := sorted(key for key in keys if not key.startswith(family.unused)):
                raise ValueError(f"{name} {problem}: {', '.join(keys[:5])}{' and more' * (len(keys) > 5)}")

    def get(self, key: str, index: tuple[int, ...]) -> Tensor:
        if (key, index) not in self._links:
            raise ValueError(f"{self._name} has nothing for our model's {key}{list(index) or ''}")
        link = self._links[key, index]
        return link.join([self._tensors[name].detach() for name in link.names], self._settings)
