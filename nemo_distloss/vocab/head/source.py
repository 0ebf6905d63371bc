"""Where a ``Head`` gets its logits: from a tensor, or from the hidden states and the output layer's weight."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss.kernels.interface import Summary
from nemo_distloss.vocab.formula import SumFormula
from nemo_distloss.vocab.geometry import Shard
from nemo_distloss.vocab.ops.row_op import AtLabels, Fields, Request
from nemo_distloss.vocab.ops.rows import Rows, TokenOrder
from nemo_distloss.vocab.ops.teacher import Teacher
from nemo_distloss.vocab.softmax import Softmax


class HeadHint(NamedTuple):
    """What a step knows about one use of the head before the model runs."""

    rows: int | None = None  # at most this many tokens are unmasked
    grad_scale: Tensor | None = None  # the gradient that the head's sum over tokens will get in backward
    trained_rows: int | None = None  # at most this many tokens are in the mask of ``trained_at``


class Trained(NamedTuple):
    """What a loss knows about its gradient before the logits exist. ``Head.trained_at`` describes both."""

    mask: Tensor | None = None
    everywhere: bool = False


class LogitSource(ABC):
    """Runs a row op on its logits. Every ``labels`` is as from ``counted_labels``."""

    shard: Shard
    order: TokenOrder
    device: torch.device
    dtype: torch.dtype  # of the results
    softcap: float | None = None  # a cap that belongs to the logits, and that the kernels are still to apply

    @abstractmethod
    def run(self, labels: Tensor, request: Request) -> Fields:
        """The op's differentiable results, in the labels' shape."""

    @abstractmethod
    def run_sum(
        self, formula: SumFormula, labels: Tensor, request: Request, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Fields]:
        """The formula's sum over every row, and the op's results without a gradient."""

    @abstractmethod
    def at_columns(self, columns: Tensor) -> Tensor:
        """The differentiable logits, before any cap, at K of this rank's columns for each token. -1 gives 0."""

    @abstractmethod
    def as_teacher(self, order: TokenOrder, rows: Rows, valid: int) -> Teacher:
        """These logits for a student's rows, and its first ``valid`` columns."""

    def with_softcap(self, softcap: float | None) -> tuple["LogitSource", float | None]:
        """The source, and the one cap for its kernels, that give these logits under a further ``softcap``."""
        return self, self.softcap if softcap is None else softcap

    def with_hint(self, hint: HeadHint) -> "LogitSource":
        return self

    def trained_at(self, mask: Tensor | None, everywhere: bool) -> "LogitSource":
        """A mask of ``None`` keeps the one that this source has."""
        return self

    def summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        """``run`` for the softmax op."""
        return Summary(*self.run(labels, AtLabels.request(softmax)))  # type: ignore[arg-type]

    def sum(
        self, formula: SumFormula, labels: Tensor, softmax: Softmax, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Summary]:
        """``run_sum`` for the softmax op."""

        def of_fields(fields: Sequence[Any], *values: Tensor) -> Tensor:
            return formula(Summary(*fields), *values)

        loss, fields = self.run_sum(of_fields, labels, AtLabels.request(softmax), per_token)
        return loss, Summary(*fields)  # type: ignore[arg-type]
