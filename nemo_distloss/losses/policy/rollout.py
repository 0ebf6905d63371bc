"""Importance weights for a sampler whose log-probs differ from the trainer's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice, check_positive, check_range
from nemo_distloss._numbers import as_divisor
from nemo_distloss.losses.batch import Batch
from nemo_distloss.losses.sequences import per_token, sequence_sums

_MAX_LOG_WEIGHT = 20  # of a whole sequence, as in verl


def over_sequences(values: Tensor, mask: Tensor, batch: Batch, mean: bool) -> Tensor:
    """At each unmasked token, the sum or mean over those of its whole sequence. One all-reduce over CP."""
    sums, lengths = sequence_sums(torch.stack([values, mask], dim=-1).double(), batch).unbind(-1)
    return torch.where(mask, per_token(sums / as_divisor(lengths) if mean else sums, mask, batch), 0).to(values.dtype)


@dataclass(frozen=True)
class RolloutCorrection:
    """The ``rollout_`` options of ``PolicyLoss``."""

    kind: str | None
    level: str
    low: float
    high: float

    def __post_init__(self) -> None:
        check_choice("rollout_correction", self.kind, (None, "truncate", "mask"))
        check_choice("rollout_level", self.level, ("token", "sequence", "sequence_mean"))
        check_positive("rollout_max", self.high)
        check_range("rollout_min", self.low, 0, self.high)

    def of_tokens(self, old_log_probs: Tensor, rollout_log_probs: Tensor) -> Tensor:
        return self._bounded(old_log_probs.double() - rollout_log_probs.double())

    def weights(self, old_log_probs: Tensor, rollout_log_probs: Tensor, mask: Tensor, batch: Batch) -> Tensor:
        """For a whole micro-batch whose log-probs are 0 where masked. In fp64, host and device reject the same."""
        if self.level == "token":
            return self.of_tokens(old_log_probs, rollout_log_probs)
        log_ratios = old_log_probs.double() - rollout_log_probs.double()
        log_ratios = over_sequences(log_ratios, mask, batch, mean=self.level == "sequence_mean")
        return self._bounded(log_ratios.clamp(-_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT))

    def _bounded(self, log_ratios: Tensor) -> Tensor:
        ratios = log_ratios.exp()
        if self.kind == "truncate":
            return ratios.clamp(max=self.high)
        return ratios.masked_fill((ratios < self.low) | (ratios > self.high), 0)
