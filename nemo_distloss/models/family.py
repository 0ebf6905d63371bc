"""The record of a family of models: how its settings and weights correspond between transformers and Megatron."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss._environment import records_in
from nemo_distloss.models.translations import LLAMA3_SCALING, Settings, Translation

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
SCORE = "score.weight"  # which a reward model has in place of the head


class Link(NamedTuple):
    """One Megatron weight, and the one or more of transformers' that it is made of."""

    names: tuple[str, ...]
    transposed: bool = False  # GPT-2 stores [in, out]
    qkv: bool = False  # Megatron orders the rows by query group: its queries, its key, its value

    def _qkv_rows(self, settings: Settings) -> list[int]:
        width = settings["kv_channels"]
        return [settings["num_attention_heads"] // settings["num_query_groups"] * width, width, width]

    def join(self, parts: list[Tensor], settings: Settings) -> Tensor:
        whole = torch.cat([part.t() if self.transposed else part for part in parts])
        if not self.qkv:
            return whole
        groups = settings["num_query_groups"]
        parts = list(whole.split([rows * groups for rows in self._qkv_rows(settings)]))
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    def split(self, whole: Tensor, settings: Settings) -> list[Tensor]:
        if self.qkv:
            by_group = whole.unflatten(0, (settings["num_query_groups"], -1))
            parts = [part.flatten(0, 1) for part in by_group.split(self._qkv_rows(settings), dim=1)]
            parts = parts if len(self.names) == 3 else [torch.cat(parts)]
        else:
            parts = list(whole.chunk(len(self.names)))
        return [part.t() if self.transposed else part for part in parts]


def links_of(pairs: Mapping[str, str], *, bias: bool, transposed: bool = False) -> dict[str, Link]:
    """Links for modules, given as Megatron's prefix and transformers' names, separated by spaces."""
    links = {}
    for ours, theirs in pairs.items():
        for kind in ("weight", "bias") if bias else ("weight",):
            names = tuple(f"{name}.{kind}" for name in theirs.split())
            links[ours + kind] = Link(names, transposed, ours.endswith("linear_qkv."))
    return links


@dataclass(frozen=True)
class Family:
    model_type: str
    model_class: str
    fixed: Settings  # what Megatron's config must say
    settings: Mapping[str, str]  # Megatron's field: transformers'
    weights: Mapping[str, Link]
    layers: tuple[str, str]  # the prefix of the layers in Megatron and in transformers
    layer_weights: Mapping[str, Link]
    required: Settings = field(default_factory=dict)  # what transformers' config must say
    translations: tuple[Translation, ...] = ()
    inert: tuple[str, ...] = ()  # keys of transformers' config that change nothing of what the model computes
    expert_weights: Mapping[str, Link] = field(default_factory=dict)  # with {} for the expert's number
    encoder: bool = False
    loads: bool = True  # as model.source and, without experts, as model.family; otherwise it is only exported
    keys: tuple[str, ...] = ()  # which it has of model.num_query_groups, rotary_base, tie_embeddings and moe
    tied: bool = True  # the default of model.tie_embeddings
    unused: tuple[str, ...] = ()  # the prefixes of a source's weights that are left out, of its export too
    exported_if: Settings = field(default_factory=dict)  # what a run's config must say, beyond ``fixed``
    extra_files: Callable[[Settings, int], dict[str, object]] | None = None  # JSON, given the length in use

    @property
    def is_reward_model(self) -> bool:
        return SCORE in self.weights

    def as_reward_model(self) -> "Family":
        """The same decoder, as transformers has it with one score in place of the logits."""
        model_class = self.model_class.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        weights = {key: link for key, link in self.weights.items() if key != HEAD} | {SCORE: Link((SCORE,))}
        return replace(self, model_class=f"{model_class}ForSequenceClassification", weights=weights)

    def links(self, settings: Settings) -> Iterator[tuple[str, tuple[int, ...], Link]]:
        """Every weight's key and index in a Megatron checkpoint, and its link."""
        for key, link in self.weights.items():
            if key != HEAD or not settings["share_embeddings_and_output_weights"]:
                yield key, (), link
        for layer in range(settings["num_layers"]):
            experts = [((layer, expert), self.expert_weights) for expert in range(settings.get("num_moe_experts") or 0)]
            for index, weights in [((layer,), self.layer_weights), *experts]:
                for key, link in weights.items():
                    names = tuple(f"{self.layers[1]}.{layer}.{name.format(*index[1:])}" for name in link.names)
                    yield f"{self.layers[0]}.{key}", index, link._replace(names=names)


def families() -> list[Family]:
    return list(records_in("nemo_distloss.models.families", "FAMILY").values())


def loadable_families() -> dict[str, Family]:
    return {family.model_type: family for family in families() if family.loads}


TIED = {"share_embeddings_and_output_weights": "tie_word_embeddings"}
COMMON = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "seq_length": "max_position_embeddings",
}
CLASSIC = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "add_bias_linear": True,
    "position_embedding_type": "learned_absolute",
}

#: Megatron's options that change what a model computes, each switched off. A family that has one says so.
SWITCHED_OFF = {
    **dict.fromkeys(LLAMA3_SCALING),
    "activation_func_clamp_value": None,
    "add_qkv_bias": False,
    "apply_residual_connection_post_layernorm": False,
    "glu_linear_offset": 0.0,
    "layernorm_zero_centered_gamma": False,
    "moe_apply_probs_on_input": False,
    "mtp_num_layers": None,
    "multi_latent_attention": False,
    "no_rope_freq": None,
    "qk_layernorm": False,
    "rotary_interleaved": False,
    "seq_len_interpolation_factor": None,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "window_attn_skip_freq": None,
    "window_size": None,
}
