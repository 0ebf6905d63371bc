"""Reads a Hugging Face model's weights as Megatron's. Nothing may be left unmapped."""

import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from nemo_distloss.models.family import EMBEDDING, HEAD, Family
from nemo_distloss.models.hub.config import CONFIG, parsed, read_settings, source_family, source_files
from nemo_distloss.models.hub.weight_files import WeightFiles, reading_weights

_ROUTER = "mlp.router.weight"
# transformers 5 stacks a layer's experts, and gives every family's these names.
_STACKED = {
    "gate_up_proj": "mlp.experts.experts.linear_fc1.weight",
    "down_proj": "mlp.experts.experts.linear_fc2.weight",
}
_OF_STACKED_LAYER = re.compile(
    rf"(.*\.\d+\.)(?:mlp|block_sparse_moe)\.(?:experts\.({'|'.join(_STACKED)})|gate\.weight)"
)


def plain_model(family: Family, name: str | None, config: transformers.PretrainedConfig, **options: Any) -> Any:
    """Left to itself, transformers would run a folder's ``custom_generate``, and a kernel that its config names."""
    safe = {"attn_implementation": "eager", "generation_config": transformers.GenerationConfig()}
    return getattr(transformers, family.model_class).from_pretrained(name, config=config, **safe, **options)


def has_own_head(family: Family, files: WeightFiles) -> bool:
    """Whether the files hold a head that is not their embedding, whatever the config says."""
    if HEAD not in family.weights:
        return False
    (head,) = family.weights[HEAD].names
    (embedding,) = family.weights[EMBEDDING].names
    embeddings = {embedding, embedding.partition(".")[2]} & files.file_of.keys()  # GPT-2's files omit the prefix
    return head in files.file_of and any(not torch.equal(files[head], files[key]) for key in embeddings)


def _unstacked(family: Family, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Under the names of transformers 4."""
    state = {}
    for key, tensor in weights:
        if (match := _OF_STACKED_LAYER.fullmatch(key)) is None:
            state[key] = tensor
        elif match[2] is None:
            state[match[1] + family.layer_weights[_ROUTER].names[0]] = tensor
        else:
            names = family.expert_weights[_STACKED[match[2]]].names
            for expert, weight in enumerate(tensor):
                parts = zip(names, weight.chunk(len(names)), strict=True)
                state |= {match[1] + name.format(expert): part for name, part in parts}
    return state


def _loaded(name: str, family: Family, config: transformers.PretrainedConfig, files: WeightFiles) -> Any:
    """The model, and transformers' report of the weights that it missed or left out."""
    with reading_weights(name):
        if not any(key.endswith(".experts.gate_up_proj") for key in files.file_of):
            return plain_model(family, name, config, dtype="auto", output_loading_info=True)
        state = _unstacked(family, ((key, files[key]) for key in files.file_of))
        dtype = next(iter(state.values())).dtype
        return plain_model(family, None, config, state_dict=state, dtype=dtype, output_loading_info=True)


class Weights:
    """A Hugging Face model's weights, by their key and index in a Megatron checkpoint."""

    def __init__(self, name: str) -> None:
        values = source_files(name)[CONFIG]
        family = source_family(values)
        files = WeightFiles(name)
        if parsed(values).tie_word_embeddings and has_own_head(family, files):
            values["tie_word_embeddings"] = False
        self._settings = read_settings(family, values)
        model, report = _loaded(name, family, parsed(values), files)
        self._name = name
        self._tensors = _unstacked(family, model.named_parameters())
        self._links = {(key, index): link for key, index, link in family.links(self._settings)}
        mapped = {name for link in self._links.values() for name in link.names}
        problems = {
            "lacks the weights": [*report["missing_keys"], *(mapped - set(self._tensors))],
            "has weights with no place in our model": [*report["unexpected_keys"], *(set(self._tensors) - mapped)],
        }
        for problem, keys in problems.items():
            if keys := sorted(key for key in keys if not key.startswith(family.unused)):
                raise ValueError(f"{name} {problem}: {', '.join(keys[:5])}{' and more' * (len(keys) > 5)}")

    def __contains__(self, key: str) -> bool:
        return any(key == known for known, _ in self._links)

    def get(self, key: str, index: tuple[int, ...]) -> Tensor:
        if (key, index) not in self._links:
            raise ValueError(f"{self._name} has nothing for our model's {key}{list(index) or ''}")
        link = self._links[key, index]
        return link.join([self._tensors[name].detach() for name in link.names], self._settings)
