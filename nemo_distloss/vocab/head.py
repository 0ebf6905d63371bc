"""A model's prediction over the vocabulary, held as logits or as the factors that would make them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice, check_float, check_integer, check_shape
from nemo_distloss._numbers import as_divisor
from nemo_distloss.kernels.interface import Summary, stat_dtype
from nemo_distloss.vocab.formula import CrossEntropy, SumFormula, TokenLogProbs, sum_token_losses
from nemo_distloss.vocab.geometry import Shard, Vocab, counted_labels
from nemo_distloss.vocab.plan import HeadOptions, Schedule
from nemo_distloss.vocab.softmax import Softmax, map_summary, summarize_logits


class TokenSum(NamedTuple):
    loss: Tensor  # the differentiable sum
    tokens: TokenLogProbs  # without a gradient, for metrics


class Head(ABC):
    """A prediction over the vocabulary, whether or not its logits are ever made.

    A ``Loss`` receives one from a language model. Otherwise make one with ``from_logits`` or ``from_hidden``.
    ``cross_entropy`` and ``token_log_probs`` take the arguments of the functions of the same names.
    """

    shard: Shard
    shape: tuple[int, ...]  # of the labels
    device: torch.device
    dtype: torch.dtype  # of the results

    @staticmethod
    def from_logits(logits: Tensor, *, vocab: Vocab | None = None) -> "Head":
        """``logits`` is ``[..., columns on this rank]``."""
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

    @abstractmethod
    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        """The differentiable summary, in the labels' shape. ``labels`` is as from ``counted_labels``."""

    def _sum(
        self, formula: SumFormula, labels: Tensor, softmax: Softmax, per_token: Sequence[Tensor]
    ) -> tuple[Tensor, Summary]:
        """The formula's sum over every row, and the summary without a gradient."""
        rows = self._summarize(labels, softmax)
        flat = [values.reshape(labels.numel(), *values.shape[labels.dim() :]) for values in per_token]
        return formula(map_summary(torch.flatten, rows), *flat), map_summary(Tensor.detach, rows)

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
        softmax = Softmax(self.shard, temperature, softcap, entropy=entropy)
        rows = self._summarize(counted_labels(labels, mask), softmax)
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
        softmax = Softmax(self.shard, temperature, softcap, entropy=entropy)
        summed = partial(sum_token_losses, formula)
        loss, rows = self._sum(summed, counted_labels(labels, mask), softmax, [mask, *per_token])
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
        softmax = Softmax(
            self.shard,
            softcap=softcap,
            log_sum_exp=formula.z_loss > 0,
            mean_log_prob=formula.label_smoothing > 0,
            argmax=argmax,
        )
        if reduction == "none":
            rows = self._summarize(labels, softmax)
            return formula.losses(rows) * weights, map_summary(Tensor.detach, rows)
        if reduction == "mean":
            total = weights.sum(dtype=self.dtype)
            weights = weights / (total.clamp(min=1) if token_weights is None else as_divisor(total))
        return self._sum(formula.weighted_sum, labels, softmax, [weights])


class LogitsHead(Head):
    def __init__(self, logits: Tensor, vocab: Vocab | None = None, overwrite: bool = False) -> None:
        check_float("logits", logits)
        if logits.dim() == 0:
            raise ValueError("logits must have shape (..., vocabulary), got a scalar")
        if overwrite:
            _check_overwritable(logits)
        self.logits = logits
        self.overwrite = overwrite
        self.shard = Shard.of(vocab, logits.shape[-1])
        self.shape = tuple(logits.shape[:-1])
        self.device = logits.device
        self.dtype = stat_dtype(logits.dtype)

    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        rows = summarize_logits(self.logits, labels.flatten(), softmax, self.overwrite)
        return map_summary(lambda field: field.view(self.shape), rows)


def _check_overwritable(logits: Tensor) -> None:
    """A later use of overwritten logits must raise, and both the compiler and saved-tensor hooks bypass that check."""
    if torch.compiler.is_compiling():
        raise ValueError("overwrite_logits is not safe under torch.compile")
    message = "overwrite_logits is not safe under saved-tensor hooks, such as non-reentrant checkpointing"
    with torch.autograd.graph.disable_saved_tensors_hooks(message):
        pass
    reach = 1
    for stride, size in sorted(zip(logits.stride(), logits.shape, strict=True)):
        if size > 1 and stride < reach and logits.numel():
            raise ValueError(f"overwrite_logits needs logits that do not overlap, got strides {logits.stride()}")
        reach += stride * (size - 1)
