"""What a kernel does: one pass over a shard of the logits for statistics, one for the gradient.

With ``x`` a row of the shard::

    u = softcap * tanh(x / softcap), or x       m = max(u)
    d = (u - m) * scale                         e = exp(d)

``row_stats`` fills these columns, over the first ``valid`` entries of the row::

    MAX  m       SUM_EXP  sum(e)        TARGET  u at the label, 0 if another shard has it
    SUM  sum(u)  SUM_ED   sum(e * d)    ARGMAX  the first vocabulary id at which x is largest

The last three are 0 unless asked for. A row without a finite entry has m = -inf and e = 0.

``row_grad`` takes five numbers a row, ``(m, a, b, c, t)`` with ``m`` now the whole row's, and writes::

    (e * (a + b * d) + c + t * [is the label]) * du/dx

A negative label marks a row that does not count. It is never read: its statistics and gradient are 0.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX, SUM_EXP, TARGET, SUM, SUM_ED, ARGMAX = range(6)
NUM_STATS = 6
MAX_VOCABULARY = 2**24  # ids travel with the statistics, and fp32 holds integers exactly up to here


class RowSpec(NamedTuple):
    start: int  # the vocabulary id of column 0
    valid: int  # columns from here on are padding
    scale: float = 1.0  # 1 / temperature
    softcap: float = 0.0  # 0: none
    with_sum: bool = False
    with_entropy: bool = False  # SUM_ED forward, b backward
    with_argmax: bool = False


class Kernel(Protocol):
    """``logits`` and ``out`` are ``[A, B, width]`` with unit stride along a row, and may be one tensor.

    The other tensors are contiguous and have ``A * B`` rows. No dimension is empty.
    """

    def row_stats(self, logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor: ...

    def row_grad(self, logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None: ...


def stat_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def merge_stats(parts: Tensor, scale: float) -> Tensor:
    """Combine ``[parts, rows, NUM_STATS]`` of consecutive column ranges into ``[rows, NUM_STATS]``."""
    maximum, holder = parts[..., MAX].max(0)
    empty = parts[..., MAX] == -torch.inf
    shift = (parts[..., MAX] - maximum) * scale
    weight = torch.where(empty, 0, shift.exp())
    moved = torch.where(weight == 0, 0, weight * shift)
    columns = (
        maximum,
        (weight * parts[..., SUM_EXP]).sum(0),
        parts[..., TARGET].sum(0),
        parts[..., SUM].sum(0),
        (weight * parts[..., SUM_ED] + moved * parts[..., SUM_EXP]).sum(0),
        parts[..., ARGMAX].gather(0, holder[None])[0],
    )
    return torch.stack(columns, dim=1)
