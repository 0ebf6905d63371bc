"""What a ``Head`` can be asked for: a few differentiable numbers for each row of logits.

A ``RowOp`` knows the mathematics and the collectives. Where its logits come from, and how many exist at once, is the
business of the head's schedule. Forward it gets whole rows of this rank's real columns. Backward it gets any tile.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import NUM_FACTORS, NUM_STATS, RowSpec
from nemo_distloss.vocab.ops.rows import Places, Rows, TokenOrder
from nemo_distloss.vocab.softmax import Softmax
from nemo_distloss.vocab.tiles import ALIGN, spans

#: An op's results, each ``[rows, ...]``. They are 0 at a masked row, and ``None`` unless asked for.
Fields: TypeAlias = tuple[Tensor | None, ...]
#: Makes an op for the rows that a head has chosen.
Request: TypeAlias = Callable[[TokenOrder, Rows], "RowOp"]


class RowOp(ABC):
    """``rows`` is always a range of the op's own rows, and ``columns`` of this rank's. No method records a graph."""

    num_fixed = 1  # so many factors come first that do not scale with the upstream gradient
    writes_in_forward = False  # to the logits, which it then restores
    teacher_bytes = 0  # held for each of the student's logits

    def __init__(self, softmax: Softmax, labels: Tensor) -> None:
        self.softmax = softmax
        self.labels = labels  # as from ``counted_labels``

    @abstractmethod
    def forward(self, logits: Tensor, rows: slice) -> tuple[Tensor, Fields]:
        """What ``factors`` will need of these rows, and their results."""

    @abstractmethod
    def factors(self, saved: Tensor, rows: slice, grads: Sequence[Tensor | None]) -> Tensor:
        """The numbers for each row from which its gradient can be written, given the gradients of the results."""

    @abstractmethod
    def write_grad(self, tile: Tensor, rows: slice, columns: slice, factors: Tensor) -> None:
        """Turn a tile of logits into its gradient, in place."""

    @abstractmethod
    def part(self, places: Places) -> "RowOp":
        """The same op on these of its rows."""

    def scaled(self, factors: Tensor, scale: Tensor) -> Tensor:
        """The factors of ``scale`` times the gradient."""
        return torch.cat([factors[:, : self.num_fixed], factors[:, self.num_fixed :] * scale], dim=1)

    def grad_bounds(self, factors: Tensor) -> Tensor:
        """For each row, about the most that an entry of its gradient can be. It is 0 only if they all are."""
        return factors[:, self.num_fixed :].abs().sum(1)

    def release(self) -> None:  # noqa: B027
        """Free whatever can be made again."""

    def spec_of(self, columns: slice) -> RowSpec:
        spec = self.softmax.spec
        return spec._replace(start=spec.start + columns.start, valid=columns.stop - columns.start)

    def _padded_rows(self, rows: slice) -> int:
        """On a wrong split the ranks' chunks may differ, so the first message, which finds that out, has one size."""
        return 0 if rows.start else len(self.labels)


class AtLabels(RowOp):
    """The ``Summary`` of each row. Its statistics can also be merged from slabs of columns."""

    @staticmethod
    def request(softmax: Softmax) -> Request:
        return lambda _, rows: AtLabels(softmax, rows.labels)

    def stats(self, tile: Tensor, rows: slice, columns: slice) -> Tensor:
        return ops.row_stats(tile, self.labels[rows], *self.spec_of(columns))

    def forward(self, logits: Tensor, rows: slice) -> tuple[Tensor, Fields]:
        stats = self.stats(logits, rows, slice(0, logits.shape[1]))
        return self.softmax.finish(stats, self.labels[rows], self._padded_rows(rows))

    def factors(self, saved: Tensor, rows: slice, grads: Sequence[Tensor | None]) -> Tensor:
        return self.softmax.factors(saved, self.labels[rows], grads)

    def write_grad(self, tile: Tensor, rows: slice, columns: slice, factors: Tensor) -> None:
        ops.row_grad_(tile, self.labels[rows], factors, *self.spec_of(columns))

    def part(self, places: Places) -> "AtLabels":
        return AtLabels(self.softmax, self.labels[places])


class WithLabels(RowOp):
    """An op with one result, and then the labels' log-probs under a softmax of their own, from the same logits."""

    _PIECES = 8  # the two gradients need the logits twice, so a piece of each tile is copied at a time

    def __init__(self, op: RowOp, at_labels: AtLabels) -> None:
        super().__init__(op.softmax, op.labels)
        self.op = op
        self.at_labels = at_labels
        self.writes_in_forward = op.writes_in_forward
        self.teacher_bytes = op.teacher_bytes

    @staticmethod
    def request(other: Request, softmax: Softmax) -> Request:
        return lambda order, rows: WithLabels(other(order, rows), AtLabels(softmax, rows.labels))

    def forward(self, logits: Tensor, rows: slice) -> tuple[Tensor, Fields]:
        stats, summary = self.at_labels.forward(logits, rows)
        saved, (result,) = self.op.forward(logits, rows)
        return torch.cat([stats, saved], dim=1), (result, summary[0])

    def factors(self, saved: Tensor, rows: slice, grads: Sequence[Tensor | None]) -> Tensor:
        of_labels = self.at_labels.factors(saved[:, :NUM_STATS], rows, [grads[1], None, None, None])
        return torch.cat([of_labels, self.op.factors(saved[:, NUM_STATS:], rows, grads[:1])], dim=1)

    def write_grad(self, tile: Tensor, rows: slice, columns: slice, factors: Tensor) -> None:
        for piece in spans(len(tile), max(ALIGN, len(tile) // self._PIECES)):
            its_rows = slice(rows.start + piece.start, rows.start + piece.stop)
            of_labels = tile[piece].clone()
            self.at_labels.write_grad(of_labels, its_rows, columns, factors[piece, :NUM_FACTORS])
            self.op.write_grad(tile[piece], its_rows, columns, factors[piece, NUM_FACTORS:])
            tile[piece].add_(of_labels)

    def part(self, places: Places) -> RowOp:
        return WithLabels(self.op.part(places), self.at_labels.part(places))

    def scaled(self, factors: Tensor, scale: Tensor) -> Tensor:
        of_labels = self.at_labels.scaled(factors[:, :NUM_FACTORS], scale)
        return torch.cat([of_labels, self.op.scaled(factors[:, NUM_FACTORS:], scale)], dim=1)

    def grad_bounds(self, factors: Tensor) -> Tensor:
        return self.at_labels.grad_bounds(factors[:, :NUM_FACTORS]) + self.op.grad_bounds(factors[:, NUM_FACTORS:])

    def release(self) -> None:
        self.op.release()


def map_fields(function: Callable[[Tensor], Tensor], fields: Fields) -> Fields:
    return tuple(None if field is None else function(field) for field in fields)


def join_fields(chunks: Sequence[Fields]) -> Fields:
    """The results of consecutive ranges of rows, as one."""
    return tuple(None if parts[0] is None else torch.cat(parts) for parts in map(list, zip(*chunks, strict=True)))


def forward_in_chunks(op: RowOp, logits_of: Callable[[slice], Tensor], chunk_rows: int) -> tuple[Tensor, Fields]:
    saved, fields = zip(*(op.forward(logits_of(rows), rows) for rows in spans(len(op.labels), chunk_rows)), strict=True)
    op.release()
    return torch.cat(saved), join_fields(fields)
