"""A micro-batch, and how each of its tensors is laid out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.linear_head import Forecast

Batch: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Field:
    """How one tensor of a batch is laid out. A ``Loss`` declares its own in ``batch_fields``.

    Args:
        per: ``"token"`` is ``[rows, positions, ...]``, of which a CP rank gets its slice. ``"sequence"`` runs over
            the sequences or examples, and ``"batch"`` is anything else; every CP rank gets those whole.
        padding: Its value at padded positions, and in the filler that completes the last validation batch.
    """

    per: Literal["token", "sequence", "batch"]
    padding: float = 0

    def __post_init__(self) -> None:
        check_choice("per", self.per, ("token", "sequence", "batch"))


#: What models read, and what every loss may.
COMMON_FIELDS = {
    **dict.fromkeys(("tokens", "position_ids", "labels", "loss_mask"), Field("token")),
    **dict.fromkeys(("text", "types", "input_ids", "token_type_ids", "pooling_mask"), Field("token")),  # the encoders'
    "attention_mask": Field("token"),  # an encoder's, which is 0 at padding; a GPT's has four dimensions
    "padding_mask": Field("token", padding=True),  # true at padding, which reaches no router
    "cp_padding": Field("token", padding=True),  # true at what was added so that CP can cut packed sequences
    "routed_experts": Field("token"),  # [rows, positions, layers, k], for our MoE layers to replay
    "sample_mask": Field("sequence"),  # false for filler
    "cu_seqlens": Field("batch"),
}


class MicroBatch(dict[str, Any]):
    """A batch as the adapters pass it down: a dict that also knows its groups, and the fields of its loss."""

    def __init__(self, values: Batch, groups: Groups | None = None, fields: Mapping[str, Field] | None = None) -> None:
        super().__init__(values)
        self.groups = groups or Groups.find()
        self.fields = fields or {}
        self.forecasts: tuple[Forecast, ...] = ()  # for the head, and then for each depth of multi-token prediction
        self.depth_heads: list[Head] = []  # once the model has run: for the token after next, and so on
        self.whole: Batch | None = None  # the batch that this is a CP rank's part of, where that is known

    @staticmethod
    def of(batch: Batch) -> "MicroBatch":
        """For public functions, which may be given a plain dict."""
        return batch if isinstance(batch, MicroBatch) else MicroBatch(batch)

    def updated(self, values: Batch) -> "MicroBatch":
        batch = MicroBatch({**self, **values}, self.groups, self.fields)
        batch.forecasts = self.forecasts
        batch.depth_heads = self.depth_heads
        batch.whole = self.whole
        return batch


def required(batch: Batch, key: str) -> Tensor:
    if batch.get(key) is None:
        present = sorted(name for name, value in batch.items() if value is not None)
        raise ValueError(f"the loss needs {key!r} in the batch, which has only {present}")
    return batch[key]


def real_samples(batch: Batch, count: int, device: torch.device) -> Tensor:
    """False for the filler that completes the last validation batch."""
    mask = batch.get("sample_mask")
    return torch.ones(count, dtype=torch.bool, device=device) if mask is None else mask.to(device, torch.bool)
