"""Which rows of the hidden states the fused head multiplies."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_distloss._checks import check_values


@dataclass(frozen=True)
class Rows:
    """R of the N rows. They include all that count, and may include others."""

    labels: Tensor  # [R], as from ``counted_labels``
    index: Tensor | None  # [R] places among the N rows; None: all of them, in order
    total: int  # N

    @staticmethod
    def every(labels: Tensor) -> "Rows":
        return Rows(labels, None, len(labels))

    @staticmethod
    def that_count(labels: Tensor, at_most: int | None) -> "Rows":
        """The host waits for the device to find their number, unless it is known to be ``at_most`` so many."""
        counts = labels >= 0
        if at_most is None:
            index = counts.nonzero()[:, 0]
        else:
            rule = f"the batch must not change after it is counted: at most {at_most} of its tokens may count"
            check_values(counts.sum() <= at_most, rule, lambda: int(counts.sum()))
            index = counts.byte().argsort(descending=True, stable=True)[:at_most]
        return Rows.every(labels) if len(index) == len(labels) else Rows(labels[index], index, len(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, values: Tensor) -> Tensor:
        """``[N, ...]`` to ``[R, ...]``, differentiably."""
        return values if self.index is None else values.index_select(0, self.index)

    def spread(self, values: Tensor) -> Tensor:
        """A field of the summary from ``[R]`` to ``[N]``, differentiably."""
        if self.index is None:
            return values
        fill = 0 if values.is_floating_point() else -1
        return values.new_full((self.total,), fill).index_copy(0, self.index, values)

    def read(self, hidden: Tensor, dtype: torch.dtype, span: slice = slice(None)) -> Tensor:
        """A copy of a span of these rows. Any that does not count is 0, lest a NaN reach the weight's gradient."""
        ignored = self.labels[span, None] < 0
        if self.index is None:
            return hidden[span].masked_fill(ignored, 0).to(dtype)
        return hidden.index_select(0, self.index[span]).masked_fill_(ignored, 0).to(dtype)

    def new_grad(self, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        """``[N, H]`` that is whole once every span has been written."""
        new = hidden.new_empty if self.index is None else hidden.new_zeros
        return new(hidden.shape, dtype=dtype)

    @contextmanager
    def writing(self, grad: Tensor | None, span: slice = slice(None)) -> Iterator[Tensor | None]:
        """What the block writes to the yielded tensor lands in that span's rows of ``grad``."""
        if grad is None or self.index is None:
            yield None if grad is None else grad[span]
            return
        index = self.index[span]
        part = grad.new_empty(len(index), grad.shape[1])
        yield part
        grad.index_copy_(0, index, part)
