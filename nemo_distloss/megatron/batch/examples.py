"""A batch's examples apart from its rows, so that they can be shortened, regrouped and packed anew.

Shapes: E examples; n sequences in each, which is 2 for pairs; T tokens of them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_distloss.distributed.sequence import checked_cu_seqlens
from nemo_distloss.losses.batch import MicroBatch, describes_packing, required
from nemo_distloss.losses.sequences import cu_seqlens_of
from nemo_distloss.megatron.batch.slicing import check_per_token

_OF_THE_ROWS = ("attention_mask", "packed_seq_params", "rows_joined", "sequences_in_rows", "tokens_per_sample")


def _starts(lengths: Tensor) -> Tensor:
    return lengths.flatten().cumsum(0).view_as(lengths) - lengths


def _positions(starts: Tensor, lengths: Tensor) -> Tensor:
    """Those of runs with these starts and lengths, one run after another."""
    shifts = (starts - _starts(lengths)).flatten().repeat_interleave(lengths.flatten())
    return shifts + torch.arange(len(shifts))


def _lengths_of(batch: MicroBatch, per_example: int) -> Tensor:
    rows, length = required(batch, "tokens").shape[:2]
    cu_seqlens = cu_seqlens_of(batch)
    lengths = torch.full((rows,), length) if cu_seqlens is None else checked_cu_seqlens(cu_seqlens, rows, length).diff()
    if len(lengths) % per_example:
        raise ValueError(f"a micro-batch must hold whole examples of {per_example} sequences, got {len(lengths)}")
    return lengths.view(-1, per_example)


def _by_example(key: str, values: Tensor, lengths: Tensor, rows: int) -> Tensor:
    """``[E, n or 1, ...]``, from a value for each sequence, each example or each row."""
    if rows == 1 and values.shape[:2] == (1, lengths.numel()) and lengths.numel() > 1:
        values = values[0]
    if rows == 1 and values.shape[:1] == (1,) and len(lengths) > 1:  # a packed row's is that of all its sequences
        values = values.expand(lengths.numel(), *values.shape[1:])
    if values.dim() == 0 or len(values) not in (len(lengths), lengths.numel()):
        raise ValueError(
            f"{key!r} must have a value for each of {lengths.numel()} sequences, got {tuple(values.shape)}"
        )
    return values.unflatten(0, (len(lengths), -1))


@dataclass(frozen=True)
class Examples:
    lengths: Tensor  # [E, n]
    per_token: dict[str, Tensor]  # [T, ...]
    per_example: dict[str, Tensor]  # [E, n or 1, ...]
    shared: dict[str, Any]  # each Field("batch")
    undeclared: frozenset[str]  # the keys that had no layout, and were dropped
    sums: frozenset[str]  # the keys whose value for a sequence is a sum, and so cannot stand at each token

    @staticmethod
    def of(batch: MicroBatch, sequences_per_example: int) -> "Examples":
        """``batch`` is whole and on the host, and if it is packed it has one row."""
        lengths = _lengths_of(batch, sequences_per_example)
        shape = batch["tokens"].shape[:2]
        per_token = {}
        per_example = {}
        shared = {}
        undeclared = set(batch.undeclared)
        for key, value in batch.items():
            if value is None or key in _OF_THE_ROWS or describes_packing(key):
                continue
            if (field := batch.field(key)) is None:
                undeclared.add(key)
            elif field.per == "batch":
                shared[key] = value
            else:
                values = torch.as_tensor(value)
                if field.per == "token" or (field.may_be_per_token and values.shape[:2] == shape):
                    check_per_token(key, values, batch)
                    per_token[key] = values.flatten(0, 1)
                else:
                    per_example[key] = _by_example(key, values, lengths, shape[0])
        sums = frozenset(key for key, field in batch.fields.items() if field.per == "token_or_sum")
        return Examples(lengths, per_token, per_example, shared, frozenset(undeclared), sums)

    def __len__(self) -> int:
        return len(self.lengths)

    def lengths_up_to_last(self, mask: Tensor) -> Tensor:
        """How long each sequence must be to keep the tokens of this ``[rows, positions]`` mask."""
        places = mask.flatten().nonzero()[:, 0]
        starts = _starts(self.lengths).flatten()
        sequences = torch.searchsorted(starts, places, right=True) - 1
        ends = torch.zeros_like(starts).scatter_reduce_(0, sequences, places - starts[sequences] + 1, "amax")
        return ends.view_as(self.lengths)

    def take(self, numbers: Tensor | Sequence[int], lengths: Tensor | None = None) -> "Examples":
        """A copy of these examples. ``lengths``, which has a row for each of all E, cuts their sequences short."""
        numbers = torch.as_tensor(numbers, dtype=torch.int64)
        lengths = (self.lengths if lengths is None else lengths)[numbers]
        positions = _positions(_starts(self.lengths)[numbers], lengths)
        per_token = {key: values[positions] for key, values in self.per_token.items()}
        per_example = {key: values[numbers] for key, values in self.per_example.items()}
        return Examples(lengths, per_token, per_example, self.shared, self.undeclared, self.sums)

    def in_one_row(self, padded_lengths: Tensor, padding_of: Callable[[str], float]) -> dict[str, Any]:
        """A packed batch in which each sequence is padded to its length. ``cp_padding`` is true at all padding."""
        ends = pad(padded_lengths.flatten().cumsum(0), (1, 0))
        positions = _positions(_starts(padded_lengths), self.lengths)
        is_padding = self.per_token.get("padding_mask", torch.zeros_like(positions)).bool()
        batch = {key: values.flatten(0, 1) for key, values in self.per_example.items()}
        for key, values in {**self.per_token, "cp_padding": is_padding}.items():
            row = values.new_full((1, int(ends[-1]), *values.shape[1:]), padding_of(key))
            batch[key] = row.index_copy_(1, positions, values[None])
        return {**batch, **self.shared, "cu_seqlens": ends.int()}

    def keys(self) -> set[str]:
        return {*self.per_token, *self.per_example, *self.shared}

    def at_each_token(self, key: str) -> Tensor:
        if key in self.per_token:
            return self.per_token[key]
        if key in self.sums:
            raise ValueError(f"with max_tokens, {key!r} must be per token in every micro-batch of a step, or in none")
        return self.per_example[key].expand_as(self.lengths).flatten().repeat_interleave(self.lengths.flatten())


def _concatenated(key: str, parts: list[Tensor]) -> Tensor:
    if key == "support_ids":  # a sampler pads them to the widest of each micro-batch
        width = max(part.shape[-1] for part in parts)
        parts = [pad(part, (0, width - part.shape[-1]), value=-1) for part in parts]
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise ValueError(
            f"with max_tokens, {key!r} must have one shape for each token or example, got {sorted(shapes)}"
        )
    return torch.cat(parts)


def _are_equal(one: Any, other: Any) -> bool:
    return torch.equal(one, other) if isinstance(one, Tensor) and isinstance(other, Tensor) else one == other


def join(parts: Sequence[Examples]) -> Examples:
    first = parts[0]
    for part in parts:
        if differing := part.keys() ^ first.keys():
            raise ValueError(f"with max_tokens, {min(differing)!r} must be in every micro-batch of a step, or in none")
        for key, value in part.shared.items():
            if not _are_equal(value, first.shared[key]):
                raise ValueError(f'with max_tokens, the Field("batch") {key!r} must be the same in every micro-batch')
    by_token = dict.fromkeys(key for part in parts for key in part.per_token)
    by_example = [key for key in first.per_example if key not in by_token]
    return Examples(
        torch.cat([part.lengths for part in parts]),
        {key: _concatenated(key, [part.at_each_token(key) for part in parts]) for key in by_token},
        {key: _concatenated(key, [part.per_example[key] for part in parts]) for key in by_example},
        first.shared,
        frozenset().union(*(part.undeclared for part in parts)),
        first.sums,
    )
