"""The fused head's hidden states under tensor parallelism: it gathers them, and sums their gradient over the ranks.

That sum is started as soon as the gradient is whole, so it runs behind the GEMM for the weight's gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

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


class HiddenPart(NamedTuple):
    """The gradient of a span of rows."""

    memory: Tensor  # which the GEMMs overwrite
    store: Callable[[], None]  # to be called once they have


class HiddenGrad:
    """The gradient of all N rows, which the GEMMs write a span of ``rows`` at a time, and in order."""

    def __init__(self, layout: HiddenLayout, rows: Rows, like: Tensor, dtype: torch.dtype) -> None:
        self._layout = layout
        self._rows = rows
        new = like.new_empty if rows.index is None else like.new_zeros
        self._whole = new(rows.total, like.shape[1], dtype=dtype)
        self._wait: Callable[[], Tensor] | None = None

    def new_part(self, span: slice, divisor: Tensor | None = None) -> HiddenPart:
        """``divisor`` undoes a scale that the GEMMs' factors have."""
        if self._rows.index is None:
            memory = self._whole[span]
        else:
            memory = self._whole.new_empty(span.stop - span.start, self._whole.shape[1])
        return HiddenPart(memory, partial(self._store, span, memory, divisor))

    def _store(self, span: slice, part: Tensor, divisor: Tensor | None) -> None:
        """The last span starts the sum over the ranks."""
        if divisor is not None:
            part.div_(divisor)
        if self._rows.index is not None:
            self._whole.index_copy_(0, self._rows.index[span], part)
        if span.stop == len(self._rows):
            self._wait = start_sum(self._whole, self._layout.group, scatter=self._layout.is_split)

    def summed(self) -> Tensor:
        """The gradient of this rank's hidden states."""
        assert self._wait is not None
        return self._wait()
