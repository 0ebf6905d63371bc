"""A model's prediction over the vocabulary, held as logits or as the factors that would make them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import not_compiled
from nemo_distloss._checks import check_choice, check_float, check_integer, check_shape, checked_mask
from nemo_distloss._numbers import as_divisor
from nemo_distloss.kernels.interface import Summary
from nemo_distloss.vocab.at_ids import AtIds, check_ids, first_occurrences
from nemo_distloss.vocab.divergence_op import Divergence, FromTeacher
from nemo_distloss.vocab.formula import CrossEntropy, SumFormula, TokenLogProbs, sum_token_losses
from nemo_distloss.vocab.geometry import Shard, Vocab, counted_labels
from nemo_distloss.vocab.plan import HeadOptions, Schedule
from nemo_distloss.vocab.row_op import AtLabels, Fields, Request, RowOp
from nemo_distloss.vocab.rows import Rows, TokenOrder
from nemo_distloss.vocab.softmax import Softmax, map_summary
from nemo_distloss.vocab.teacher import Teacher, check_vocabularies


class TokenSum(NamedTuple):
    loss: Tensor  # the differentiable sum
    tokens: TokenLogProbs  # without a gradient, for metrics


class Head(ABC):
    """A prediction over the vocabulary, whether or not its logits are ever made.

    A ``Loss`` receives one from a language model. Otherwise make one with ``from_logits`` or ``from_hidden``.
    ``cross_entropy``, ``token_log_probs``, ``log_probs_at`` and ``divergence`` take the arguments of the functions
    of the same names.
    """

    shard: Shard
    shape: tuple[int, ...]  # of the labels
    device: torch.device
    dtype: torch.dtype  # of the results
    _order: TokenOrder
    _softcap: float | None = None  # a cap that belongs to the logits, and that the kernels are still to apply

    @staticmethod
    def from_logits(logits: Tensor, *, vocab: Vocab | None = None) -> "Head":
        """``logits`` is ``[..., columns on this rank]``."""
        from nemo_distloss.vocab.logits_head import LogitsHead  # which imports this module

        return LogitsHead(logits, vocab)

    @staticmethod
    def from_hidden(
        hidden: Tensor,
        weight: Tensor,
        *,
        bias: Tensor | None = None,
        sequence_parallel: bool = False,
        vocab: Vocab | None = None,
        schedule: Schedule = "auto",
        chunk_size: int | None = None,
        skip_ignored: bool = True,
    ) -> "Head":
        """The fused head for ``F.linear(hidden, weight, bias)``. :func:`linear_cross_entropy` has the arguments."""
        from nemo_distloss.vocab.linear_head import LinearHead  # which imports this module

        options = HeadOptions(schedule, chunk_size, skip_ignored)
        return LinearHead(hidden, weight, bias, vocab, options, sequence_parallel=sequence_parallel)

    # What the two kinds of head implement. ``labels`` is as from ``counted_labels``.

    @abstractmethod
    def _run(self, labels: Tensor, request: Request) -> Fields:
        """The op's differentiable results, in the labels' shape."""

    @abstractmethod
    def _run_sum(
        self, formula: SumFormula, labels: Tensor, request: Request, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Fields]:
        """The formula's sum over every row, and the op's results without a gradient."""

    @abstractmethod
    def _as_teacher(self, order: TokenOrder, rows: Rows, valid: int) -> Teacher:
        """These logits for a student's rows, and its first ``valid`` columns."""

    def _with_softcap(self, softcap: float | None) -> tuple["Head", float | None]:
        """The head and the cap for its kernels that give these logits under a further ``softcap``."""
        return self, softcap

    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        return Summary(*self._run(labels, AtLabels.request(softmax)))  # type: ignore[arg-type]

    def _sum(
        self, formula: SumFormula, labels: Tensor, softmax: Softmax, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Summary]:
        def of_fields(fields: Sequence[Any], *values: Tensor) -> Tensor:
            return formula(Summary(*fields), *values)

        loss, fields = self._run_sum(of_fields, labels, AtLabels.request(softmax), per_token)
        return loss, Summary(*fields)  # type: ignore[arg-type]

    def _mask(self, labels: Tensor, ignore_index: int) -> Tensor:
        check_integer("labels", labels)
        check_shape("labels", labels, self.shape, self.device)
        return labels.long() != ignore_index

    def token_log_probs(
        self,
        labels: Tensor,
        *,
        ignore_index: int = -100,
        temperature: float = 1.0,
        softcap: float | None = None,
        entropy: bool = False,
    ) -> TokenLogProbs:
        mask = self._mask(labels, ignore_index)
        head, softcap = self._with_softcap(softcap)
        softmax = Softmax(head.shard, temperature, softcap, entropy=entropy)
        rows = head._summarize(counted_labels(labels, mask), softmax)
        return TokenLogProbs(rows.log_prob, rows.entropy, mask)

    def sum_over_tokens(
        self,
        formula: Callable[..., Tensor],
        labels: Tensor,
        *per_token: Tensor,
        ignore_index: int = -100,
        temperature: float = 1.0,
        softcap: float | None = None,
        entropy: bool = False,
    ) -> TokenSum:
        """Any loss that is a sum over tokens. The fused head needs three products and one chunk of logits for it.

        Args:
            formula: ``formula(tokens, *per_token)`` gives one loss for each token, which depends on that token
                alone. ``tokens`` is a ``TokenLogProbs``. The formula may be called several times, on flat slices
                of the tokens that count. Whatever it reads gets its gradient.
            labels: Ids in the whole vocabulary, the same on every rank of the group.
            per_token: Tensors whose shape begins with that of ``labels``.

        The other arguments are those of :func:`token_log_probs`.

        Returns:
            ``.loss``, the sum, and ``.tokens``, the ``TokenLogProbs`` of all the labels without a gradient.
        """
        mask = self._mask(labels, ignore_index)
        for position, values in enumerate(per_token):
            trailing = getattr(values, "shape", ())[len(self.shape) :]
            check_shape(f"per_token[{position}]", values, (*self.shape, *trailing), self.device)
        head, softcap = self._with_softcap(softcap)
        softmax = Softmax(head.shard, temperature, softcap, entropy=entropy)
        summed = partial(sum_token_losses, formula)
        loss, rows = head._sum(summed, counted_labels(labels, mask), softmax, [mask, *per_token])
        return TokenSum(loss, TokenLogProbs(rows.log_prob, rows.entropy, mask))

    def cross_entropy(
        self,
        labels: Tensor,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        token_weights: Tensor | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> Tensor:
        formula = CrossEntropy(label_smoothing, z_loss)
        return self._cross_entropy(formula, labels, token_weights, reduction, ignore_index, softcap=softcap)[0]

    def _cross_entropy(
        self,
        formula: CrossEntropy,
        labels: Tensor,
        token_weights: Tensor | None,
        reduction: str,
        ignore_index: int = -100,
        *,
        softcap: float | None = None,
        argmax: bool = False,
    ) -> tuple[Tensor, Summary]:
        """The loss and, from the same pass, the summary for metrics."""
        check_choice("reduction", reduction, ("none", "sum", "mean"))
        mask = weights = self._mask(labels, ignore_index)
        if token_weights is not None:
            check_shape("token_weights", token_weights, self.shape, self.device)
            mask = mask & (token_weights != 0)
            weights = torch.where(mask, token_weights.to(self.dtype), 0)
        labels = counted_labels(labels, mask)
        head, softcap = self._with_softcap(softcap)
        softmax = Softmax(
            head.shard,
            softcap=softcap,
            log_sum_exp=formula.z_loss > 0,
            mean_log_prob=formula.label_smoothing > 0,
            argmax=argmax,
        )
        if reduction == "none":
            rows = head._summarize(labels, softmax)
            return formula.losses(rows) * weights, map_summary(Tensor.detach, rows)
        if reduction == "mean":
            total = weights.sum(dtype=self.dtype)
            weights = weights / (total.clamp(min=1) if token_weights is None else as_divisor(total))
        return head._sum(formula.weighted_sum, labels, softmax, [weights])

    def log_probs_at(self, ids: Tensor, *, temperature: float = 1.0, softcap: float | None = None) -> Tensor:
        ids = self._checked_ids("ids", ids)
        check_ids("ids", ids, self.shard.size)
        first, is_first = first_occurrences(ids)
        head, softcap = self._with_softcap(softcap)
        request = AtIds.request(Softmax(head.shard, temperature, softcap), ids.masked_fill(~is_first, -1))
        (log_probs,) = head._run(_labels_for((ids >= 0).any(-1)), request)
        assert log_probs is not None
        return log_probs.gather(-1, first)

    def _checked_ids(self, name: str, ids: Tensor) -> Tensor:
        check_integer(name, ids)
        if ids.dim() != len(self.shape) + 1:
            raise ValueError(f"{name} must have shape {self.shape} and one more dimension, got {tuple(ids.shape)}")
        check_shape(name, ids, (*self.shape, ids.shape[-1]), self.device)
        return ids.long()

    def divergence(
        self,
        teacher: "Tensor | Head",
        *,
        kind: str = "forward_kl",
        beta: float = 0.5,
        temperature: float = 1.0,
        mask: Tensor | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """``teacher`` is this rank's columns of its logits, or a ``Head`` of either kind."""
        check_choice("reduction", reduction, ("none", "sum", "mean"))
        mask = checked_mask(mask, self.shape, self.device)
        request = self._against(teacher, Divergence(kind, beta, temperature))
        if reduction == "none":
            (divergences,) = self._run(_labels_for(mask), request)
            assert divergences is not None
            return divergences
        weights = mask.to(self.dtype)
        if reduction == "mean":
            weights = weights / as_divisor(weights.sum())
        return self._run_sum(_weighted_sum, _labels_for(mask), request, [weights])[0]

    @not_compiled
    def _against(self, teacher: "Tensor | Head", divergence: Divergence) -> Request:
        if not isinstance(teacher, Head):
            check_float("teacher_logits", teacher)
            teacher = Head.from_logits(teacher, vocab=Vocab(None, self.shard.group))
        if (teacher.shape, teacher.device) != (self.shape, self.device):
            raise ValueError(
                f"the teacher must have the student's tokens, {self.shape} on {self.device}, "
                f"got {teacher.shape} on {teacher.device}"
            )
        check_vocabularies(self.shard, teacher.shard, self.device)
        softmax = Softmax(self.shard, divergence.temperature, self._softcap)

        def request(order: TokenOrder, rows: Rows) -> RowOp:
            return FromTeacher(softmax, rows.labels, divergence, teacher._as_teacher(order, rows, self.shard.valid))

        return request


def _labels_for(mask: Tensor) -> Tensor:
    """For an op that only asks which rows count."""
    return mask.long() - 1


def _weighted_sum(fields: Sequence[Tensor], weights: Tensor) -> Tensor:
    return (fields[0] * weights).sum()
