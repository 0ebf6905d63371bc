"""Losses that are sums over tokens, as formulas on each row's ``Summary``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from nemo_distloss._checks import check_float, check_range, check_shape
from nemo_distloss.kernels.interface import Summary
from nemo_distloss.vocab.softmax import map_summary

# Takes an op's results for any run of rows, then their part of each per-token tensor, and returns their summed loss.
# Some of those rows may be masked.
SumFormula: TypeAlias = Callable[..., Tensor]


class TokenLogProbs(NamedTuple):
    """Each has the labels' shape. ``log_probs`` and ``entropy`` are 0 where ``mask`` is false."""

    log_probs: Tensor
    entropy: Tensor | None
    mask: Tensor


@dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def __post_init__(self) -> None:
        check_range("label_smoothing", self.label_smoothing, 0, 1)
        check_range("z_loss", self.z_loss, 0)

    def losses(self, rows: Summary) -> Tensor:
        losses = 0 - rows.log_prob  # not a negation, which would leave -0 at ignored rows
        if rows.mean_log_prob is not None:
            losses = (1 - self.label_smoothing) * losses - self.label_smoothing * rows.mean_log_prob
        if rows.log_sum_exp is not None:
            losses = losses + self.z_loss * rows.log_sum_exp.square()
        return losses

    def weighted_sum(self, rows: Summary, weights: Tensor) -> Tensor:
        if self.label_smoothing or self.z_loss:
            return self.losses(rows).dot(weights)
        return rows.log_prob.dot(-weights)  # so backward has no negation to launch


def sum_of_summary(formula: SumFormula, rows: Summary, per_token: Sequence[Tensor]) -> tuple[Tensor, Summary]:
    """The formula's sum over a whole differentiable summary, and that summary without its gradient."""
    like = rows.log_prob
    flat = [values.reshape(like.numel(), *values.shape[like.dim() :]) for values in per_token]
    return formula(map_summary(torch.flatten, rows), *flat), map_summary(Tensor.detach, rows)


def sum_token_losses(formula: Callable[..., Tensor], rows: Summary, counts: Tensor, *per_token: Tensor) -> Tensor:
    """A user's ``formula`` as a ``SumFormula``. It never sees a masked row, which may hold a NaN."""
    index = _unmasked_rows(counts)
    seen = counts[index]
    nothing_counts = ~seen.any()

    def pick(values: Tensor, sign: int = 1) -> Tensor:
        """If every row is masked, a made-up one stands in, at which a quotient, root or log has a finite slope."""
        return values[index].masked_fill(nothing_counts, sign * 0.5 if values.is_floating_point() else 1)

    tokens = TokenLogProbs(pick(rows.log_prob, -1), None if rows.entropy is None else pick(rows.entropy), seen)
    losses = formula(tokens, *map(pick, per_token))
    check_float("the formula's result", losses)
    check_shape("the formula's result, one loss for each token,", losses, tuple(index.shape), index.device)
    is_stand_in = index.diff(prepend=index.new_full((1,), -1)) == 0
    return losses.to(rows.log_prob.dtype).masked_fill(is_stand_in | nothing_counts, 0).sum()


def _unmasked_rows(counts: Tensor) -> Tensor:
    """Their indices, rising. Where finding their number would be a host sync, repeats stand in for the other rows."""
    if _is_free_to_read(counts) or not len(counts):
        return counts.nonzero()[:, 0]
    first = counts.int().argmax()
    return torch.where(counts, torch.arange(len(counts), device=counts.device), first).sort().values


def _is_free_to_read(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and not torch.compiler.is_compiling()
