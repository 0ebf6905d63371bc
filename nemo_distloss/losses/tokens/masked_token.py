"""Cross-entropy over the tokens that ``loss_mask`` selects."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice, check_shape
from nemo_distloss._numbers import as_divisor
from nemo_distloss._storable import storable
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.losses.averaging import Average, token_weights
from nemo_distloss.losses.batch import Batch, required
from nemo_distloss.losses.loss import HeadUse, Loss
from nemo_distloss.vocab.formula import CrossEntropy
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.interface import CrossEntropySum


def weighted(losses: Tensor, weights: Tensor) -> Tensor:
    """``losses * weights`` in at least fp32. A NaN of weight 0 reaches neither it nor the gradient."""
    check_shape("the per-token losses", losses, tuple(weights.shape), weights.device)
    dtype = stat_dtype(losses.dtype)
    return torch.where(weights != 0, losses.to(dtype), 0) * weights.to(dtype)


def masked_token_with_zero(tensor: Tensor, mask: Tensor) -> Tensor:
    """The mean of per-token losses over ``mask``; 0, with a zero gradient, if it selects nothing."""
    losses = weighted(tensor.reshape(-1), mask.reshape(-1))
    return losses.sum() / as_divisor(mask.sum(dtype=losses.dtype))


@storable
@dataclass
class MaskedTokenLoss(Loss):
    """The language-model loss. It also reports token accuracy, and the perplexity of the plain loss.

    Args:
        label_smoothing: As in ``cross_entropy``.
        z_loss: As in ``cross_entropy``.
        average: ``"token"``, or ``"sequence"`` for the mean over sequences of each one's own mean.
    """

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    average: str = "token"

    batch_keys: ClassVar[tuple[str, ...]] = ("labels", "loss_mask", "cu_seqlens")
    head_use = HeadUse("lm_loss", masks_fields=True)

    def __post_init__(self) -> None:
        check_choice("average", self.average, ("token", "sequence"))
        CrossEntropy(self.label_smoothing, self.z_loss)
        self.token_term = "lm_loss" if self.average == "token" else None

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = token_weights(batch)
        count = tokens.sum()
        lm_count = count if self.average == "token" else Average(self.average).count(tokens, batch)
        return {"lm_loss": lm_count, "nll": count, "accuracy": count}

    def terms(self, batch: Batch, output: Head | Tensor) -> dict[str, Tensor]:
        if not isinstance(output, Head):
            return self._terms_of_losses(batch, output)
        by_token = self.average == "token"
        tokens = required(batch, "loss_mask") if by_token else token_weights(batch)  # the head masks ignored labels
        weights = Average(self.average).weights(tokens, batch)
        labels = required(batch, "labels")
        found = output.sum_cross_entropy(labels, weights, label_smoothing=self.label_smoothing, z_loss=self.z_loss)
        return {"lm_loss": found.loss, **self._reported(batch, found.weights if by_token else tokens, found)}

    def _terms_of_losses(self, batch: Batch, losses: Tensor) -> dict[str, Tensor]:
        """For a model that has run its own cross-entropy."""
        if self.label_smoothing or self.z_loss:
            raise ValueError("label_smoothing and z_loss need the logits: add the DistLoss callback")
        tokens = token_weights(batch)
        weights = Average(self.average).weights(tokens, batch)
        return {"lm_loss": weighted(losses, weights).sum(), "nll": weighted(losses.detach(), tokens).sum()}

    def _reported(self, batch: Batch, tokens: Tensor, found: CrossEntropySum) -> dict[str, Tensor]:
        """The terms that only need what the head has already found for each token."""
        is_plain = self.average == "token" and not (self.label_smoothing or self.z_loss)
        nll = found.loss.detach() if is_plain else -(found.log_probs * tokens).sum()
        is_right = found.argmax == batch["labels"].long()
        return {"nll": nll, "accuracy": (is_right * tokens).sum()}

    def weight(self, term: str) -> float:
        return float(term == "lm_loss")

    def report(self, means: Mapping[str, float]) -> dict[str, float]:
        reported = dict(means)
        nll = reported.pop("nll")
        return reported | {"perplexity": math.inf if nll > 700 else math.exp(nll)}
