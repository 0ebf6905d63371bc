"""What a kernel does: one pass over a shard of the logits for statistics, one for the gradient.

With ``x`` a row of the shard::

    u = softcap * tanh(x / softcap), or x       m = max(u)
    d = (u - m) * scale                         e = exp(d)

``row_stats`` fills these columns, over the first ``valid`` entries of the row::

    MAX  m                  SUM_EXP  sum(e)        TARGET  u at the label, 0 if another shard has it
    SUM  sum(u * SUM_UNIT)  SUM_ED   sum(e * d)    ARGMAX  the first vocabulary id at which x is largest

The last three are 0 unless asked for. A row without a finite entry has m = -inf and e = 0.

``row_grad`` takes five numbers a row, ``(m, a, b, c, t)`` with ``m`` now the whole row's, and writes::

    (e * (a + b * d) + c + t * [is the label]) * du/dx

Between the two passes come two small steps. ``finish_rows`` merges the statistics of a row's shards and makes
its ``Summary``. ``grad_factors`` turns the gradient of that summary into the five numbers.

A divergence takes a student's row and a teacher's, and each one's normalizer, ``(m, log(sum(e)))`` of the whole
row. With ``q`` and ``p`` their softmaxes, the mixture ``M`` is ``q`` for the forward KL, ``p`` for the reverse KL, and
``beta * p + (1 - beta) * q`` for the JSD. A product with a probability of 0 is 0. ``divergence_sums`` gives::

    sum(p * log(p / M)), sum(q * log(q / M))

``divergence_grad`` takes two more numbers, ``(mean, w)``, and writes over the student's logits::

    w * (q - p) * du/dx for the forward KL, and otherwise w * q * (log(q / M) - mean) * du/dx

Two steps come before any logits. ``mask_tokens`` makes the labels and the weights that the other kernels take, and
``unmasked_first`` finds the rows that the fused head must multiply.

A softmax over a support needs only a few logits of each row. ``gathered_dots`` makes them, and ``gathered_sums`` makes
the gradients of both factors. Neither has an atomic addition, so their results repeat exactly.

A negative label marks a masked row. It is never read: its statistics, factors and gradient are 0.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX, SUM_EXP, TARGET, SUM, SUM_ED, ARGMAX = range(6)
NUM_STATS = 6
NUM_FACTORS = 5
MAX_VOCABULARY = 2**24  # ids travel with the statistics, and fp32 holds integers exactly up to here
SUM_UNIT = 1 / MAX_VOCABULARY  # keeps a sum of logits at finfo.min finite, and as a power of two loses no digit
LABEL_WRAP = 3 * 2**61  # its multiples lie far from the ends of int64, to which NaN and infinity convert
DIVERGENCES = ("forward_kl", "reverse_kl", "jsd")


class RowSpec(NamedTuple):
    start: int  # the vocabulary id of column 0
    valid: int  # columns from here on are padding
    scale: float = 1.0  # 1 / temperature
    softcap: float = 0.0  # 0: none
    with_sum: bool = False
    with_entropy: bool = False  # SUM_ED forward, b backward
    with_argmax: bool = False


class PairSpec(NamedTuple):
    kind: str  # one of DIVERGENCES
    beta: float = 0.5
    scale: float = 1.0
    softcap: float = 0.0
    teacher_softcap: float = 0.0


class Summary(NamedTuple):
    """What losses are formulas of. All are 0 at a masked row, and ``None`` unless asked for."""

    log_prob: Tensor  # of the label
    log_sum_exp: Tensor | None = None
    mean_log_prob: Tensor | None = None  # over the real vocabulary
    entropy: Tensor | None = None
    argmax: Tensor | None = None  # -1 at a masked row


class Kernel(Protocol):
    """``logits`` and ``out`` are ``[A, B, width]`` with unit stride along a row, and may be one tensor.

    The other tensors have ``A * B`` rows, and are contiguous but for ``grads`` and the first dimension of
    ``parts``. No dimension is empty. ``size`` is that of the real vocabulary.
    """

    def mask_tokens(
        self, labels: Tensor, weights: Tensor | None, ignore_index: int, dtype: torch.dtype, for_mean: bool
    ) -> tuple[Tensor, Tensor]:
        """The labels as from ``counted_labels``, and the weights in ``dtype``. A weight of 0 masks its token too.

        A masked token's weight is 0. With ``for_mean``, the weights are divided by their sum, unless that is 0.
        """

    def unmasked_first(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The stable order that puts the unmasked rows first, the labels in that order, and how many are unmasked."""

    def row_stats(self, logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor: ...

    def row_grad(self, logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None: ...

    def finish_rows(
        self, parts: Tensor, labels: Tensor, scale: float, size: int, widths: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """``merge_stats(parts)``, then every field of the ``Summary``.

        On a GPU, Triton's also asserts what ``Shard.check_labels`` does, and ``check_widths`` if it is given them.
        """

    def grad_factors(
        self, stats: Tensor, labels: Tensor, grads: Sequence[Tensor | None], scale: float, size: int
    ) -> Tensor:
        """``grads`` are those of the summary's first four fields. ``None`` stands for 0."""

    def divergence_sums(
        self, logits: Tensor, teacher: Tensor, labels: Tensor, normalizers: Tensor, spec: PairSpec
    ) -> Tensor:
        """Here both models' logits are ``[rows, width]`` without padding, and may differ in dtype."""

    def divergence_grad(
        self, logits: Tensor, teacher: Tensor, labels: Tensor, factors: Tensor, spec: PairSpec
    ) -> None: ...

    def gathered_dots(self, hidden: Tensor, weight: Tensor, columns: Tensor) -> Tensor:
        """``hidden[r] @ weight[columns[r, k]]`` as ``[rows, K]`` in at least fp32, and 0 where the column is -1."""

    def gathered_sums(
        self, out: Tensor, source: Tensor, index: Tensor, scales: Tensor, offsets: Tensor, add: bool
    ) -> None:
        """Write to ``out[i]``, or add, the sum of ``scales[j] * source[index[j]]`` over ``j`` in ``offsets[i:i + 2]``.

        A row whose scale is 0 is not read. Each sum has the dtype of ``scales``, and is rounded to ``out``'s once.
        """

    def wide_matmul(self, out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
        """Write ``left @ right`` to an ``out`` of a wider dtype, or add it. No sum is rounded to the factors' dtype."""


def counted_labels(labels: Tensor, mask: Tensor) -> Tensor:
    """Labels for the kernels: -1 where ``mask`` is false. A wrong negative label wraps around, to stay wrong."""
    return torch.where(mask, labels.long().remainder(LABEL_WRAP), -1)


def block_elements(device: torch.device) -> int:
    """How many logits plain torch should take at once: to stay in a CPU's cache, or to amortise the launches."""
    return 2**18 if device.type == "cpu" else 2**25


def stat_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_finished_rows(parts: Tensor) -> tuple[Tensor, ...]:
    """Memory for the results of ``finish_rows``. They share none, so that each may be changed in place."""
    rows = parts.shape[1]
    fields = [parts.new_empty(rows) for _ in range(4)]
    return parts.new_empty(rows, NUM_STATS), *fields, parts.new_empty(rows, dtype=torch.int64)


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
