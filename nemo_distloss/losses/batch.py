"""A micro-batch, and how each of its tensors is laid out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, get_args

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice
from nemo_distloss.distributed.groups import Groups

Batch: TypeAlias = Mapping[str, Any]
Layout: TypeAlias = Literal["token", "sequence", "token_or_sequence", "token_or_sum", "batch"]


@dataclass(frozen=True)
class Field:
    """How one tensor of a batch is laid out. A ``Loss`` declares its own in ``batch_fields``.

    Args:
        per: ``"token"`` is ``[rows, positions, ...]``, of which a CP rank gets its slice. ``"sequence"`` runs over
            the sequences or examples, and ``"batch"`` is anything else; every CP rank gets those whole.
            ``"token_or_sequence"`` is one number for each token, or one for each row or packed sequence.
            ``"token_or_sum"`` is one number for each token, or their sum for each sequence.
        padding: Its value at padded positions, and in the filler that completes the last validation batch.
    """

    per: Layout
    padding: float = 0

    def __post_init__(self) -> None:
        check_choice("per", self.per, get_args(Layout))

    @property
    def may_be_per_token(self) -> bool:
        """Unless ``per`` is ``"token"``, the tensor's shape decides."""
        return self.per.startswith("token")


#: What models read, and what every loss may.
COMMON_FIELDS = {
    **dict.fromkeys(("tokens", "position_ids", "labels", "loss_mask"), Field("token")),
    **dict.fromkeys(("text", "types", "input_ids", "token_type_ids", "pooling_mask"), Field("token")),  # the encoders'
    "attention_mask": Field("token"),  # an encoder's, which is 0 at padding; a GPT's has four dimensions
    "padding_mask": Field("token", padding=True),  # true at padding, which reaches no router
    "cp_padding": Field("token", padding=True),  # true at what was added so that CP can cut packed sequences
    "routed_experts": Field("token"),  # [rows, positions, layers, k], for our MoE layers to replay
    "support_ids": Field("token", padding=-1),  # [rows, positions, k], the ids that the sampler could have drawn
    "sample_mask": Field("sequence"),  # false for filler
    **dict.fromkeys(("advantages", "dataset_id"), Field("token_or_sequence")),
    **dict.fromkeys(("old_log_probs", "rollout_log_probs", "teacher_log_probs", "mtp_input_mask"), Field("token")),
    **dict.fromkeys(("negative_mask", "positive_ids", "query_ids"), Field("sequence")),
    "is_random": Field("sequence", padding=-1),
}


def describes_packing(key: str) -> bool:
    return key.startswith(("cu_seqlens", "max_seqlen"))


# torch stores and converts these, but has few other ops for them. Each has the signed dtype that stands in for it.
_WIDE_UNSIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}
_UNFIT_FOR_IDS = {torch.uint8, torch.int8, torch.int16, *_WIDE_UNSIGNED}
# Embeddings take these only as int32 or int64, or their padding is negative.
_IDS = (
    *("tokens", "position_ids", "labels", "text", "types", "input_ids", "token_type_ids"),
    *("teacher_ids", "support_ids", "is_random"),
)


def _widened(key: str, value: Any) -> Any:
    """Ids may come in any integer dtype."""
    if not isinstance(value, Tensor) or value.dtype not in _UNFIT_FOR_IDS:
        return value
    if key in _IDS or describes_packing(key):
        return value.long()
    return value.to(_WIDE_UNSIGNED.get(value.dtype, value.dtype))


class HostCopy(NamedTuple):
    """A tensor on the host, and the one on the device that was made from it."""

    host: Tensor
    device: Tensor
    version: int  # of the second, when it was made


class MicroBatch(dict[str, Any]):
    """A batch as the adapters pass it down: a dict that also knows its groups, and the fields of its loss."""

    def __init__(self, values: Batch, groups: Groups | None = None, fields: Mapping[str, Field] | None = None) -> None:
        super().__init__({key: _widened(key, value) for key, value in values.items()})
        self.groups = groups or Groups.find()
        self.fields = fields or {}
        self.whole: Batch | None = None  # the batch that this is a CP rank's part of, where that is known
        self.undeclared: frozenset[str] = getattr(values, "undeclared", frozenset())  # left out, and an error to read
        self.host_copies: Mapping[str, HostCopy] = getattr(values, "host_copies", {})

    def field(self, key: str) -> Field | None:
        return self.fields.get(key) or (Field("batch") if describes_packing(key) else COMMON_FIELDS.get(key))

    def without_undeclared(self) -> "MicroBatch":
        """For slicing or packing, which a tensor of an unknown layout cannot follow. Data often bring unused ones."""
        unknown = {key for key, value in self.items() if isinstance(value, Tensor) and self.field(key) is None}
        batch = self.updated({})
        batch.undeclared |= unknown
        for key in unknown:
            del batch[key]
        return batch

    def check_declared(self, keys: Collection[str]) -> None:
        for key in self.undeclared.intersection(keys).difference(self):
            raise ValueError(
                f"the batch is sliced for CP or packed, so {key!r} needs a layout. Declare it in the loss, as in "
                f'batch_fields = {{"{key}": Field("token")}}, or as a Field("sequence") or a Field("batch").'
            )

    def __missing__(self, key: str) -> NoReturn:
        self.check_declared([key])
        raise KeyError(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.check_declared([key])
        return super().get(key, default)

    @staticmethod
    def of(batch: Batch) -> "MicroBatch":
        """For public functions, which may be given a plain dict."""
        return batch if isinstance(batch, MicroBatch) else MicroBatch(batch)

    def updated(self, values: Batch) -> "MicroBatch":
        batch = MicroBatch({**self, **values}, self.groups, self.fields)
        batch.whole = self.whole
        batch.undeclared = self.undeclared
        batch.host_copies = {**self.host_copies, **getattr(values, "host_copies", {})}
        return batch

    def without_cp(self) -> "MicroBatch":
        """For a batch that is whole, so that a sum over its sequences needs no other rank."""
        batch = self.updated({})
        batch.groups = replace(self.groups, cp=None)
        return batch

    def to(self, device: torch.device | int) -> "MicroBatch":
        """With its tensors on the device. It remembers those that came from the host, for ``on_host``."""
        tensors = {key: value for key, value in self.items() if isinstance(value, Tensor)}
        batch = self.updated({key: tensor.to(device, non_blocking=True) for key, tensor in tensors.items()})
        moved = [key for key, tensor in tensors.items() if tensor.is_cpu and not batch[key].is_cpu]
        batch.host_copies = {
            key: HostCopy(tensors[key], batch[key], batch[key]._version)
            for key in moved
            if not batch[key].is_inference()
        }
        return batch

    def on_host(self) -> "MicroBatch":
        """With the host's copy of each tensor that has not changed since ``to``. Reading one needs no host sync."""
        same = {key: copy for key, copy in self.host_copies.items() if dict.get(self, key) is copy.device}
        return self.updated({key: copy.host for key, copy in same.items() if copy.device._version == copy.version})


def required(batch: Batch, key: str) -> Tensor:
    if batch.get(key) is None:
        present = sorted(name for name, value in batch.items() if value is not None)
        raise ValueError(f"the loss needs {key!r} in the batch, which has only {present}")
    return batch[key]


def real_samples(batch: Batch, count: int, device: torch.device) -> Tensor:
    """False for the filler that completes the last validation batch."""
    mask = batch.get("sample_mask")
    return torch.ones(count, dtype=torch.bool, device=device) if mask is None else mask.to(device, torch.bool)
