"""A model's prediction over the vocabulary, held as logits or as the factors that would make them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from nemo_distloss._autograd import not_compiled
from nemo_distloss._checks import (
    check_choice,
    check_count,
    check_float,
    check_integer,
    check_range,
    check_shape,
    checked_mask,
    is_dtensor,
)
from nemo_distloss._numbers import as_divisor
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import Summary, counted_labels
from nemo_distloss.kernels.torch import tokens as torch_tokens
from nemo_distloss.vocab.formula import CrossEntropy, TokenLogProbs, sum_of_summary, sum_token_losses
from nemo_distloss.vocab.geometry import IGNORE_INDEX, Vocab
from nemo_distloss.vocab.head.fused import FusedLogits
from nemo_distloss.vocab.head.logits import Logits
from nemo_distloss.vocab.head.plan import HeadOptions, Schedule
from nemo_distloss.vocab.head.source import LogitSource
from nemo_distloss.vocab.ops.at_ids import AtIds, check_ids, first_occurrences
from nemo_distloss.vocab.ops.divergence import Divergence, FromTeacher
from nemo_distloss.vocab.ops.row_op import Request, RowOp, WithLabels
from nemo_distloss.vocab.ops.rows import Rows, TokenOrder
from nemo_distloss.vocab.ops.teacher import check_vocabularies
from nemo_distloss.vocab.ops.top_k import coarse_kl, coarse_teacher
from nemo_distloss.vocab.softmax import Softmax
from nemo_distloss.vocab.support import summarize_support, support_columns


class TokenSum(NamedTuple):
    loss: Tensor  # the differentiable sum
    tokens: TokenLogProbs  # without a gradient, for metrics


@dataclass(frozen=True)
class CrossEntropySum:
    """``loss`` is the differentiable sum. The others are for metrics, in the labels' shape and without a gradient."""

    loss: Tensor
    weights: Tensor  # 0 at each masked token
    _formula: CrossEntropy
    _rows: Summary

    @property
    def losses(self) -> Tensor:
        """Each token's, before its weight."""
        return self._formula.losses(self._rows)

    @property
    def log_probs(self) -> Tensor:
        return self._rows.log_prob

    @property
    def argmax(self) -> Tensor:
        assert self._rows.argmax is not None
        return self._rows.argmax


class DivergenceSum(NamedTuple):
    loss: Tensor  # the differentiable sum
    # For metrics, in the labels' shape and without a gradient:
    divergences: Tensor
    log_probs: Tensor | None  # of the labels, if there is a cross_entropy_weight


class Head:
    """A prediction over the vocabulary, whether or not its logits are ever made.

    A ``Loss`` receives one from a language model. Otherwise make one with ``from_logits`` or ``from_hidden``.
    ``cross_entropy``, ``token_log_probs``, ``log_probs_at`` and ``divergence`` take the arguments of the functions
    of the same names. The three methods whose names begin with ``sum_`` also return values for metrics.
    """

    def __init__(self, source: LogitSource) -> None:
        self.source = source
        self.shard = source.shard
        self.shape = source.order.shape  # of the labels
        self.device = source.device
        self.dtype = source.dtype  # of the results

    @property
    def hidden(self) -> Tensor:
        """The hidden states that the output layer would be given. Only a fused head has them."""
        if not isinstance(self.source, FusedLogits):
            raise AttributeError("this head is not fused, so it has logits and no hidden states")
        return self.source.hidden

    @staticmethod
    def from_logits(logits: Tensor, *, vocab: Vocab | None = None) -> "Head":
        """``logits`` is ``[..., columns on this rank]``."""
        return Head(Logits(logits, vocab))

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
        """The fused head for ``F.linear(hidden, weight, bias)``. ``linear_cross_entropy`` has the arguments."""
        options = HeadOptions(schedule, chunk_size, skip_ignored)
        return Head(FusedLogits(hidden, weight, bias, vocab, options, sequence_parallel=sequence_parallel))

    def trained_at(self, mask: Tensor | None = None, *, everywhere: bool = False) -> "Head":
        """The same head, told beforehand where the loss has a gradient. That saves a GPU work and host syncs.

        Args:
            mask: False only at tokens whose gradient will be 0, which the fused head checks. They keep their results.
            everywhere: Hardly any other token's gradient will be 0, so the fused head does not look for one.
        """
        mask = None if mask is None else checked_mask(mask, self.shape, self.device)
        return Head(self.source.trained_at(mask, everywhere))

    def _checked_labels(self, labels: Tensor) -> Tensor:
        check_integer("labels", labels)
        check_shape("labels", labels, self.shape, self.device)
        return labels.long()

    def _mask(self, labels: Tensor, ignore_index: int) -> Tensor:
        return self._checked_labels(labels) != ignore_index

    def _mask_tokens(
        self, labels: Tensor, weights: Tensor | None, ignore_index: int, for_mean: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The labels and weights for the kernels. Only torch's own ops can give the weights a gradient."""
        labels = self._checked_labels(labels)
        if weights is not None:
            check_shape("token_weights", weights, self.shape, self.device)
        mask_tokens = torch_tokens.mask_tokens if weights is not None and weights.requires_grad else ops.mask_tokens
        return mask_tokens(labels, weights, ignore_index, self.dtype, for_mean)

    def token_log_probs(
        self,
        labels: Tensor,
        *,
        ignore_index: int = IGNORE_INDEX,
        temperature: float = 1.0,
        softcap: float | None = None,
        entropy: bool = False,
        support: Tensor | None = None,
    ) -> TokenLogProbs:
        mask = self._mask(labels, ignore_index)
        source, softcap = self.source.with_softcap(softcap)
        softmax = Softmax(source.shard, temperature, softcap, entropy=entropy)
        labels = counted_labels(labels, mask)
        if support is None:
            rows = source.summarize(labels, softmax)
        else:
            rows = self._over_support(source, labels, softmax, support)
        return TokenLogProbs(rows.log_prob, rows.entropy, mask)

    def _over_support(self, source: LogitSource, labels: Tensor, softmax: Softmax, support: Tensor) -> Summary:
        columns = support_columns(self._checked_ids("support", support), labels, source.shard)
        return summarize_support(source.at_columns(columns), columns, labels, softmax)

    def sum_over_tokens(
        self,
        formula: Callable[..., Tensor],
        labels: Tensor,
        *per_token: Tensor,
        ignore_index: int = IGNORE_INDEX,
        temperature: float = 1.0,
        softcap: float | None = None,
        entropy: bool = False,
        support: Tensor | None = None,
    ) -> TokenSum:
        """Any loss that is a sum over tokens. The fused head needs three GEMMs and one chunk of logits for it.

        Args:
            formula: ``formula(tokens, *per_token)`` gives one loss for each token, which depends on that token
                alone. ``tokens`` is a ``TokenLogProbs``. The formula may be called several times, on flat slices
                of the unmasked tokens. Whatever it reads gets its gradient.
            labels: Ids in the whole vocabulary, the same on every rank of the group.
            per_token: Tensors whose shape begins with that of ``labels``.

        The other arguments are those of ``token_log_probs``.

        Returns:
            ``.loss``, the sum, and ``.tokens``, the ``TokenLogProbs`` of all the labels without a gradient.
        """
        mask = self._mask(labels, ignore_index)
        for position, values in enumerate(per_token):
            trailing = getattr(values, "shape", ())[len(self.shape) :]
            check_shape(f"per_token[{position}]", values, (*self.shape, *trailing), self.device)
        source, softcap = self.source.with_softcap(softcap)
        softmax = Softmax(source.shard, temperature, softcap, entropy=entropy)
        summed = partial(sum_token_losses, formula)
        labels = counted_labels(labels, mask)
        if support is None:
            loss, rows = source.sum(summed, labels, softmax, [mask, *per_token])
        else:
            loss, rows = sum_of_summary(
                summed, self._over_support(source, labels, softmax, support), [mask, *per_token]
            )
        return TokenSum(loss, TokenLogProbs(rows.log_prob, rows.entropy, mask))

    def cross_entropy(
        self,
        labels: Tensor,
        *,
        ignore_index: int = IGNORE_INDEX,
        reduction: str = "mean",
        token_weights: Tensor | None = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
    ) -> Tensor:
        formula = CrossEntropy(label_smoothing, z_loss)
        return self._cross_entropy(formula, labels, token_weights, reduction, ignore_index, softcap=softcap).loss

    def sum_cross_entropy(
        self, labels: Tensor, token_weights: Tensor, *, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> CrossEntropySum:
        """The weighted sum of the cross-entropy, and each token's loss, log-prob and argmax from the same pass."""
        formula = CrossEntropy(label_smoothing, z_loss)
        return self._cross_entropy(formula, labels, token_weights, "sum", argmax=True)

    def _cross_entropy(
        self,
        formula: CrossEntropy,
        labels: Tensor,
        token_weights: Tensor | None,
        reduction: str,
        ignore_index: int = IGNORE_INDEX,
        *,
        softcap: float | None = None,
        argmax: bool = False,
    ) -> CrossEntropySum:
        check_choice("reduction", reduction, ("none", "sum", "mean"))
        labels, weights = self._mask_tokens(labels, token_weights, ignore_index, for_mean=reduction == "mean")
        source, softcap = self.source.with_softcap(softcap)
        softmax = Softmax(
            source.shard,
            softcap=softcap,
            log_sum_exp=formula.z_loss > 0,
            mean_log_prob=formula.label_smoothing > 0,
            argmax=argmax,
        )
        if reduction == "none":
            rows = source.summarize(labels, softmax)
            loss = formula.losses(rows) * weights
        else:
            loss, rows = source.trained_at(None, everywhere=True).sum(formula.weighted_sum, labels, softmax, [weights])
        return CrossEntropySum(loss, weights.detach(), formula, rows)

    def cross_entropy_and_argmax(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's cross-entropy, and from the same pass its most likely id, which is -1 at a masked token."""
        found = self._cross_entropy(CrossEntropy(), labels, None, "none", argmax=True)
        return found.loss, found.argmax

    def log_probs_at(self, ids: Tensor, *, temperature: float = 1.0, softcap: float | None = None) -> Tensor:
        return self._at_ids(ids, temperature, softcap)[0]

    def log_probs_and_top_ids(self, ids: Tensor, k: int, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """``log_probs_at``, and from the same pass the ``k`` most likely ids of each token that has any ``ids``."""
        check_count("k", k)
        check_range("k", k, 1, self.shard.size)
        log_probs, top_ids = self._at_ids(ids, temperature, None, k)
        assert top_ids is not None
        return log_probs, top_ids

    def _at_ids(
        self, ids: Tensor, temperature: float, softcap: float | None, top_k: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        ids = self._checked_ids("ids", ids)
        check_ids("ids", ids, self.shard.size)
        first, is_first = first_occurrences(ids)
        source, softcap = self.source.with_softcap(softcap)
        request = AtIds.request(Softmax(source.shard, temperature, softcap), ids.masked_fill(~is_first, -1), top_k)
        log_probs, *top_ids = source.run(_labels_for((ids >= 0).any(-1)), request)
        assert log_probs is not None
        return log_probs.gather(-1, first), top_ids[0] if top_k else None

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
            (divergences,) = self.source.run(_labels_for(mask), request)
            assert divergences is not None
            return divergences
        weights = mask.to(self.dtype)
        if reduction == "mean":
            weights = weights / as_divisor(weights.sum())
        source = self.source.trained_at(None, everywhere=True)
        return source.run_sum(_weighted_sum, _labels_for(mask), request, [weights])[0]

    def sum_divergence(
        self,
        teacher: "Tensor | Head | tuple[Tensor, Tensor]",
        labels: Tensor,
        token_weights: Tensor,
        *,
        kind: str = "forward_kl",
        beta: float = 0.5,
        temperature: float = 1.0,
        divergence_weight: float = 1.0,
        cross_entropy_weight: float = 0.0,
    ) -> DivergenceSum:
        """The weighted sum of a divergence and of the labels' cross-entropy, from one pass over the logits.

        ``teacher`` is as in ``divergence``, or it is a pair of the teacher's top k ids and their log-probs.
        The other arguments are those of ``losses.DistillationLoss``.
        """
        check_shape("token_weights", token_weights, self.shape, self.device)
        labels, masked_weights = self._mask_tokens(labels, token_weights, IGNORE_INDEX)
        per_token = [masked_weights]
        divergence = Divergence(kind, beta, temperature)
        if isinstance(teacher, tuple):
            request, teacher_probs = self._against_top_k(*teacher, labels >= 0, divergence)
            per_token.append(teacher_probs)
        else:
            request = self._against(teacher, divergence)
        if cross_entropy_weight:
            request = WithLabels.request(request, Softmax(self.shard, softcap=self.source.softcap))

        def divergences(fields: Sequence[Tensor], teacher_probs: Sequence[Tensor]) -> Tensor:
            return coarse_kl(fields[0], *teacher_probs) if teacher_probs else fields[0]

        def summed(fields: Sequence[Tensor], weights: Tensor, *teacher_probs: Tensor) -> Tensor:
            losses = divergence_weight * divergences(fields, teacher_probs)
            if cross_entropy_weight:
                losses = losses - cross_entropy_weight * fields[1]
            return (losses * weights).sum().to(fields[0].dtype)

        loss, results = self.source.trained_at(None, everywhere=True).run_sum(summed, labels, request, per_token)
        fields = [result for result in results if result is not None]
        return DivergenceSum(loss, divergences(fields, per_token[1:]), fields[1] if cross_entropy_weight else None)

    def _against_top_k(
        self, ids: Tensor, log_probs: Tensor, mask: Tensor, divergence: Divergence
    ) -> tuple[Request, Tensor]:
        """What to ask of the student, and the teacher's probabilities to compare it with."""
        if divergence.kind != "forward_kl":
            raise ValueError(f"kind={divergence.kind!r} needs all the teacher's logits, and got only teacher_ids")
        ids = self._checked_ids("teacher_ids", ids).masked_fill(~mask[..., None], -1)
        check_float("teacher_log_probs", log_probs)
        check_shape("teacher_log_probs", log_probs, tuple(ids.shape), ids.device)
        request = AtIds.request(Softmax(self.shard, divergence.temperature, self.source.softcap), ids)
        return request, coarse_teacher(ids, log_probs.detach(), self.shard.size)

    @not_compiled
    def _against(self, teacher: "Tensor | Head", divergence: Divergence) -> Request:
        if not isinstance(teacher, Head):
            if not is_dtensor(teacher):
                check_float("teacher_logits", teacher)
            teacher = Head.from_logits(teacher, vocab=Vocab(None, self.shard.group))
        if (teacher.shape, teacher.device) != (self.shape, self.device):
            raise ValueError(
                f"the teacher must have the student's tokens, {self.shape} on {self.device}, "
                f"got {teacher.shape} on {teacher.device}"
            )
        check_vocabularies(self.shard, teacher.shard, self.device)
        softmax = Softmax(self.shard, divergence.temperature, self.source.softcap)

        def request(order: TokenOrder, rows: Rows) -> RowOp:
            logits = teacher.source.as_teacher(order, rows, self.shard.valid)
            return FromTeacher(softmax, rows.labels, divergence, logits)

        return request


def _labels_for(mask: Tensor) -> Tensor:
    """For an op that only asks which rows are unmasked."""
    return mask.long() - 1


def _weighted_sum(fields: Sequence[Tensor], weights: Tensor) -> Tensor:
    return (fields[0] * weights).sum()
