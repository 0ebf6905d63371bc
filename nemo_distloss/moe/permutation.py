"""Sorts the tokens' choices by expert, and moves rows to that order and back. It has no host sync.

Shapes: T tokens, K choices, E experts, R sorted rows, H hidden size.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss.kernels.experts.ops import gather_sum


class Permutation(NamedTuple):
    """Unless the host knows the counts, R is ``T * K``, and the rows past the last expert's are of no choice."""

    order: Tensor  # [R] each row's index in the flat choices
    tokens: Tensor  # [R] each row's token
    places: Tensor  # [T, K] each choice's row, or -1
    ends: Tensor  # [E] of each expert's rows, in int32
    known_counts: list[int] | None

    def counts_on_device(self) -> Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def counts(self) -> list[int]:
        """Each expert's rows. If they are not known yet, this is a host sync."""
        if self.known_counts is not None:
            return self.known_counts
        return self.counts_on_device().tolist()

    def trimmed(self, counts: list[int]) -> "Permutation":
        """Without the rows of no choice."""
        rows = sum(counts)
        return self._replace(order=self.order[:rows], tokens=self.tokens[:rows], known_counts=counts)

    def sort(self, weights: Tensor) -> Tensor:
        """``[T, K]`` to ``[R]``."""
        return weights.flatten().index_select(0, self.order)


def sort_by_expert(experts: Tensor, num_experts: int) -> Permutation:
    """From ``[T, K]`` choices, in which ``num_experts`` stands for none."""
    key = torch.int16 if num_experts < 2**15 else torch.int32  # a GPU sorts short keys in fewer passes
    chosen, order = experts.flatten().to(key).sort(stable=True)
    every_expert = torch.arange(num_experts, device=experts.device, dtype=key)
    ends = torch.searchsorted(chosen, every_expert, right=True, out_int32=True)
    rows = torch.where(chosen < num_experts, torch.arange(len(order), device=order.device), -1)
    places = torch.empty_like(order).scatter_(0, order, rows).view(experts.shape)
    return Permutation(order, order // experts.shape[1], places, ends, None)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return tokens.index_select(0, permutation.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return combine(grad, ctx.permutation), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return gather_sum(rows, permutation.places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return spread(grad, ctx.permutation), None


def spread(tokens: Tensor, permutation: Permutation) -> Tensor:
    """``[T, H]`` to ``[R, H]``."""
    return _Spread.apply(tokens, permutation)


def combine(rows: Tensor, permutation: Permutation) -> Tensor:
    """``[R, H]`` to ``[T, H]``. Each token gathers and adds up its own rows, so nothing is scattered either way."""
    return _Combine.apply(rows, permutation)
