"""Pads a model's attention with query groups of zeros, so that any TP size divides it.

Such a group's values are 0, so its columns of the output projection get no gradient. Those columns are 0, so its
queries, keys and values get none. It stays 0 in training, and changes no result.
"""

from typing import Any, NamedTuple

from torch import Tensor

from nemo_distloss._numbers import round_up
from nemo_distloss.distributed.collectives import pad_to
from nemo_distloss.models.translations import Settings

#: The axis that runs over the query groups, counted from the end.
_AXES = {
    "decoder.layers.self_attention.linear_qkv.weight": -2,
    "decoder.layers.self_attention.linear_qkv.bias": -1,
    "decoder.layers.self_attention.linear_proj.weight": -1,
}
_AXES |= {key.replace("decoder.", "encoder."): axis for key, axis in _AXES.items()}


class PaddedHeads(NamedTuple):
    heads_in_group: int
    real_groups: int
    groups: int

    @staticmethod
    def of(settings: Settings, tp: int) -> "PaddedHeads":
        heads = settings["num_attention_heads"]
        groups = settings.get("num_query_groups") or heads
        padded = groups if settings.get("multi_latent_attention") else round_up(groups, tp)
        return PaddedHeads(heads // groups, groups, padded)

    def settings(self, padded: bool) -> dict[str, Any]:
        groups = self.groups if padded else self.real_groups
        return {"num_attention_heads": groups * self.heads_in_group, "num_query_groups": groups}

    def padded(self, key: str, weight: Tensor) -> Tensor:
        if (axis := _AXES.get(key)) is None:
            return weight
        return pad_to(weight, weight.shape[axis] // self.real_groups * self.groups, axis)

    def real(self, key: str, weight: Tensor) -> Tensor:
        if (axis := _AXES.get(key)) is None:
            return weight
        return weight.narrow(axis, 0, weight.shape[axis] // self.groups * self.real_groups)
