"""The fused head's hidden states under tensor parallelism: it gathers them, and sums their gradient over the ranks.

That sum is started as soon as the gradient is whole, so it runs behind the GEMM for the weight's gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss.distributed.collectives import all_gather, start_sum
from nemo_distloss.vocab.ops.rows import Rows


@dataclass(frozen=True)
class HiddenLayout:
    group: ProcessGroup | None  # over which the gradient is summed
    is_split: bool  # each of its ranks holds a part of the rows, as under sequence parallelism
    dtype: torch.dtype

    def whole(self, hidden: Tensor) -> Tensor:
        """All N rows, without a gradient. They are a new tensor if ``is_split``."""
        return all_gather(hidden.detach(), self.group if self.is_split else None)


class HiddenGrad:
    """The gradient of all N rows, which the GEMMs write a span of ``rows`` at a time, and in order."""

    def __init__(self, layout: HiddenLayout, rows: Rows, like: Tensor, dtype: torch.dtype) -> None:
        self._layout = layout
        self._rows = rows
        new = like.new_empty if rows.index is None else like.new_zeros
        self._whole = new(rows.total, like.shape[1], dtype=dtype)
        self._wait: Callable[[], Tensor] | None = None

    def new_part(self, span: slice) -> Tensor:
        """The memory to which a span's gradient is to be written."""
        if self._rows.index is None:
            return self._whole[span]
        return self._whole.new_empty(span.stop - span.start, self._whole.shape[1])

    def store(self, span: slice, part: Tensor) -> None:
        """The last span starts the sum over the ranks."""
        if self._rows.index is not None:
            self._whole.index_copy_(0, self._rows.index[span], part)
        if span.stop == len(self._rows):
            self._wait = start_sum(self._whole, self._layout.group, scatter=self._layout.is_split)

    def summed(self) -> Tensor:
        """The gradient of this rank's hidden states."""
        assert self._wait is not None
        return self._wait()
