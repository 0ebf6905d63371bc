"""A model's prediction over the vocabulary, held as logits or as the factors that would make them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss._checks import (
    check_choice,
    check_float,
    check_integer,
    check_shape,
)
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.formula import CrossEntropy, Score
from nemo_distloss.vocab.geometry import Shard, Vocab, counted_labels
from nemo_distloss.vocab.softmax import Softmax, Summary, summarize_logits


class TokenLogProbs(NamedTuple):
    """Each has the labels' shape. ``log_probs`` and ``entropy`` are 0 where ``mask`` is false."""

    log_probs: Tensor
    entropy: Tensor | None
    mask: Tensor


class Head(ABC):
    """What a ``Loss`` receives from a language model, whether or not the logits were ever made.

    The methods take the arguments of the functions of the same names.
    """

    shard: Shard
    shape: tuple[int, ...]  # of the labels
    device: torch.device
    dtype: torch.dtype  # of the results

    @abstractmethod
    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        """The summary of every row, flat like ``labels``."""

    def _weighted_loss(self, labels: Tensor, softmax: Softmax, formula: CrossEntropy, weights: Tensor) -> Score:
        rows = self._summarize(labels, softmax)
        return Score((formula.losses(rows) * weights).sum(), rows.log_prob.detach(), rows.argmax)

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
        rows = self._summarize(counted_labels(labels, mask).flatten(), softmax)
        entropies = None if rows.entropy is None else rows.entropy.view(self.shape)
        return TokenLogProbs(rows.log_prob.view(self.shape), entropies, mask)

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
        mask, weights = self.weigh(labels, ignore_index, token_weights)
        formula = CrossEntropy(label_smoothing, z_loss)
        return self.score(labels, mask, weights, formula, reduction=reduction, softcap=softcap).loss

    def weigh(self, labels: Tensor, ignore_index: int, token_weights: Tensor | None) -> tuple[Tensor, Tensor]:
        """Which tokens count, and their weights, which are 0 elsewhere. Internal."""
        mask = self._mask(labels, ignore_index)
        if token_weights is None:
            return mask, mask.to(self.dtype)
        check_shape("token_weights", token_weights, self.shape, self.device)
        mask = mask & (token_weights != 0)
        return mask, torch.where(mask, token_weights.to(self.dtype), 0)

    def score(
        self,
        labels: Tensor,
        mask: Tensor,
        weights: Tensor,
        formula: CrossEntropy,
        *,
        reduction: str = "sum",
        softcap: float | None = None,
        argmax: bool = False,
    ) -> Score:
        """The cross-entropy and, from the same pass, flat per-row figures for metrics. Internal."""
        check_choice("reduction", reduction, ("none", "sum", "mean"))
        wanted = {"log_sum_exp": formula.z_loss > 0, "mean_log_prob": formula.label_smoothing > 0}
        softmax = Softmax(self.shard, softcap=softcap, argmax=argmax, **wanted)
        flat = counted_labels(labels, mask).flatten()
        if reduction == "none":
            rows = self._summarize(flat, softmax)
            return Score(formula.losses(rows).view(self.shape) * weights, rows.log_prob.detach(), rows.argmax)
        weights = weights / nonzero(weights.sum()) if reduction == "mean" else weights
        return self._weighted_loss(flat, softmax, formula, weights.flatten())


def nonzero(count: Tensor) -> Tensor:
    """A divisor for a mean that is 0 where nothing counts."""
    return torch.where(count == 0, 1, count)


class LogitsHead(Head):
    def __init__(self, logits: Tensor, vocab: Vocab | None = None, overwrite: bool = False) -> None:
        check_float("logits", logits)
        if logits.dim() == 0:
            raise ValueError("logits must have shape (..., vocabulary), got a scalar")
        if overwrite:
            _check_overwritable(logits)
        self.logits, self.overwrite = logits, overwrite
        self.shard, self.shape = Shard.of(vocab, logits.shape[-1]), tuple(logits.shape[:-1])
        self.device, self.dtype = logits.device, stat_dtype(logits.dtype)

    def _summarize(self, labels: Tensor, softmax: Softmax) -> Summary:
        return summarize_logits(self.logits, labels, softmax, self.overwrite)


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
