"""A head's tokens as rows: their order, and which of them the fused head multiplies."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss.kernels import ops

#: Some of an op's rows: a range, or their indices.
Places: TypeAlias = slice | Tensor


@dataclass(frozen=True)
class TokenOrder:
    """Rows are taken with ``sequence_dim`` outermost, so Megatron's ``[sequence, batch, ...]`` needs no copy."""

    shape: tuple[int, ...]  # of the labels
    sequence_dim: int = 0

    def arranged(self, values: Tensor) -> Tensor:
        """A view in which the labels' dimensions are in the rows' order."""
        return values.transpose(0, 1) if self.sequence_dim else values

    def flatten(self, values: Tensor) -> Tensor:
        """From the labels' shape, and any further dimensions, to one row for each token."""
        return self.arranged(values).flatten(0, len(self.shape) - 1) if self.shape else values[None]

    def unflatten(self, values: Tensor) -> Tensor:
        if self.sequence_dim == 0:
            return values.view((*self.shape, *values.shape[1:]))
        batch, sequence, *others = self.shape
        return values.view(sequence, batch, *others, *values.shape[1:]).transpose(0, 1).contiguous()


@dataclass(frozen=True)
class Rows:
    """R of the N rows. In forward they include all unmasked ones, and in backward all that have a gradient."""

    labels: Tensor  # [R], as from ``counted_labels``
    index: Tensor | None  # [R] places among the N rows; None: all of them, in order
    total: int  # N
    has_masked: bool = True  # unless it is known to have none
    untrained: int = 0  # so many come last that are known to get no gradient

    @staticmethod
    def every(labels: Tensor) -> "Rows":
        return Rows(labels, None, len(labels))

    @staticmethod
    def unmasked(labels: Tensor, at_most: int | None) -> "Rows":
        """Finding their number is a host sync, unless it is known to be ``at_most`` so many."""
        if at_most == len(labels):
            return Rows.every(labels)
        order, in_order, found = ops.unmasked_first(labels)
        (count,) = _counts("unmasked tokens", [found], [at_most], len(labels))
        if count == len(labels):
            return Rows(labels, None, count, has_masked=at_most is not None)
        return Rows(in_order[:count], order[:count], len(labels), has_masked=at_most is not None)

    @staticmethod
    def trained_first(labels: Tensor, is_trained: Tensor, at_most: int | None, most_trained: int | None) -> "Rows":
        """The unmasked rows, beginning with those that may get a gradient. One host sync finds both numbers."""
        if most_trained == len(labels):
            return Rows.every(labels)
        is_unmasked = labels >= 0
        is_trained = is_trained & is_unmasked
        found = [is_unmasked.sum(), is_trained.sum()]
        count, trained = _counts("unmasked and trained tokens", found, [at_most, most_trained], len(labels))
        if trained == len(labels):
            return Rows(labels, None, trained, has_masked=at_most is not None)
        order = (is_unmasked.byte() + is_trained).argsort(descending=True, stable=True)[:count]
        return Rows(
            labels[order], order, len(labels), has_masked=at_most is not None, untrained=max(0, count - trained)
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def trained(self) -> int:
        return len(self) - self.untrained

    def part(self, places: Places) -> "Rows":
        index = torch.arange(self.total, device=self.labels.device) if self.index is None else self.index
        return Rows(self.labels[places], index[places], self.total, self.has_masked)

    def places(self, span: slice = slice(None)) -> Places:
        """Where a span of these rows is among the N."""
        return span if self.index is None else self.index[span]

    def select(self, values: Tensor) -> Tensor:
        """``[N, ...]`` to ``[R, ...]``, differentiably."""
        return values if self.index is None else values.index_select(0, self.index)

    def spread(self, values: Tensor) -> Tensor:
        """A result from ``[R, ...]`` to ``[N, ...]``, differentiably."""
        if self.index is None:
            return values
        fill = 0 if values.is_floating_point() else -1
        return values.new_full((self.total, *values.shape[1:]), fill).index_copy_(0, self.index, values)

    def read(self, hidden: Tensor, dtype: torch.dtype, span: slice = slice(None), may_write: bool = False) -> Tensor:
        """A span of these rows of ``[N, H]``. A masked one is 0, lest a NaN reach the weight's gradient."""
        rows = hidden[span] if self.index is None else hidden.index_select(0, self.index[span])
        if self.has_masked:
            fill = rows.masked_fill_ if may_write or self.index is not None else rows.masked_fill
            rows = fill(self.labels[span, None] < 0, 0)
        return rows.to(dtype).contiguous()


def _counts(what: str, found: list[Tensor], bounds: list[int | None], total: int) -> list[int]:
    """The bounds, with an assertion that they hold. If one is not known, the true numbers, for one host sync."""
    known = [min(bound, total) for bound in bounds if bound is not None]
    if len(known) < len(bounds):
        return [int(found[0])] if len(found) == 1 else torch.stack(found).tolist()
    had = " and ".join(map(str, known))
    rule = f"the loss's head_use, or the batch when it was counted, had {had} {what}: no more may be"
    for number, bound in zip(found, known, strict=True):
        check_values(number <= bound, rule, number.item)
    return known


class TokenRows:
    """Reads ranges of the rows of ``[..., width]``, or of those at ``places``, and copies no more than it must."""

    def __init__(self, tensor: Tensor, places: Tensor | None = None) -> None:
        self.tensor = tensor
        self.places = places
        self._grid = tensor.flatten(0, -3) if tensor.dim() >= 3 else tensor[(None,) * (3 - tensor.dim())]
        outer, inner, _ = self._grid.shape
        self._is_flat = min(outer, inner) <= 1 or self._grid.stride(0) == inner * self._grid.stride(1)
        self.is_view = self._is_flat and places is None

    @staticmethod
    def matching(tensor: Tensor, its_order: TokenOrder, order: TokenOrder, rows: Rows) -> "TokenRows":
        """Of a tensor whose rows are in ``its_order``, those of the same tokens as ``rows``."""
        if its_order == order and rows.index is None:
            return TokenRows(tensor)
        places = its_order.unflatten(torch.arange(math.prod(order.shape), device=tensor.device))
        return TokenRows(tensor, rows.select(order.flatten(places)))

    def part(self, places: Places) -> "TokenRows":
        every = torch.arange(self._grid.shape[:2].numel(), device=self.tensor.device)
        return TokenRows(self.tensor, (every if self.places is None else self.places)[places])

    def read(self, rows: slice, columns: slice = slice(None)) -> Tensor:
        grid = self._grid[..., columns]
        if self.is_view:
            return grid.flatten(0, 1)[rows]
        places = torch.arange(rows.start, rows.stop, device=grid.device) if self.places is None else self.places[rows]
        if self._is_flat:
            return grid.flatten(0, 1).index_select(0, places)
        return grid[places // grid.shape[1], places % grid.shape[1]].contiguous()
