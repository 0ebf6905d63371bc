"""Reads a Hugging Face model's weights as Megatron's. Nothing may be left unmapped."""

import pickle
from typing import Any

import safetensors
import transformers
from torch import Tensor

from nemo_distloss.models.config import CONFIG, family_of, parsed, read_settings, source_files
from nemo_distloss.models.family import Family


def plain_model(family: Family, name: str | None, config: transformers.PretrainedConfig, **options: Any) -> Any:
    """Left to itself, transformers would run a folder's ``custom_generate``, and a kernel that its config names."""
    safe = {"attn_implementation": "eager", "generation_config": transformers.GenerationConfig()}
    return getattr(transformers, family.model_class).from_pretrained(name, config=config, **safe, **options)


class Weights:
    """A Hugging Face model's weights, by their key and index in a Megatron checkpoint."""

    def __init__(self, name: str) -> None:
        values = source_files(name)[CONFIG]
        family = family_of(values)
        self._settings = read_settings(family, values)
        try:
            model, report = plain_model(family, name, parsed(values), dtype="auto", output_loading_info=True)
        except (safetensors.SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(f"the weights of {name} are damaged, or hold more than tensors: {cause}") from None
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
