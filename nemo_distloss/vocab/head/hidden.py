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
from nemo_distloss.vocab.ops.rows import Places


@dataclass(frozen=True)
class HiddenLayout:
    group: ProcessGroup | None  # over which the gradient is summed
    is_split: bool  # each of its ranks holds a part of the rows, as under sequence parallelism
    dtype: torch.dtype

    def whole(self, hidden: Tensor) -> Tensor:
        """All N rows, without a gradient. They are a new tensor if ``is_split``."""
        return all_gather(hidden.detach(), self.group if self.is_split else None)


class HiddenPart(NamedTuple):
    """The gradient of some rows."""

    memory: Tensor  # which the GEMMs overwrite
    store: Callable[[], None]  # to be called once they have


class HiddenGrad:
    """The gradient of all N rows, which the GEMMs write some rows at a time. With ``has_gaps``, the others are 0."""

    def __init__(self, layout: HiddenLayout, rows: int, like: Tensor, dtype: torch.dtype, has_gaps: bool) -> None:
        self._layout = layout
        new = like.new_zeros if has_gaps else like.new_empty
        self._whole = new(rows, like.shape[1], dtype=dtype)
        self._wait: Callable[[], Tensor] | None = None

    def new_part(self, places: Places, is_last: bool = True, divisor: Tensor | None = None) -> HiddenPart:
        """The last part starts the sum over the ranks. ``divisor`` undoes a scale that the GEMMs' factors have."""
        if isinstance(places, slice):
            memory = self._whole[places]
        else:
            memory = self._whole.new_empty(len(places), self._whole.shape[1])
        return HiddenPart(memory, partial(self._store, places, memory, is_last, divisor))

    def _store(self, places: Places, part: Tensor, is_last: bool, divisor: Tensor | None) -> None:
        if divisor is not None:
            part.div_(divisor)
        if isinstance(places, Tensor):
            self._whole.index_copy_(0, places, part)
        if is_last:
            self._wait = start_sum(self._whole, self._layout.group, scatter=self._layout.is_split)

    def summed(self) -> Tensor:
        """The gradient of this rank's hidden states."""
        assert self._wait is not None
        return self._wait()
