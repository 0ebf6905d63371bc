"""The DPO family, as a table of formulas on sequence log-probs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_distloss._checks import check_choice, check_float, check_number, check_positive, check_range, check_shape
from nemo_distloss.kernels.interface import stat_dtype


@dataclass(frozen=True)
class Settings:
    kind: str
    beta: float
    label_smoothing: float
    gamma: float

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, FORMULAS)
        check_positive("beta", self.beta)
        check_range("gamma", self.gamma, 0)
        check_number("label_smoothing", self.label_smoothing)
        if not 0 <= self.label_smoothing < 0.5:
            raise ValueError(f"label_smoothing must be in [0, 0.5), got {self.label_smoothing}")
        for option in ("label_smoothing", "gamma"):
            if getattr(self, option) and option not in FORMULAS[self.kind].options:
                raise ValueError(f"kind={self.kind!r} has no {option}, got {option}={getattr(self, option)}")


# Each takes the chosen and the rejected log-prob, less the reference's where the kind has one.


def _sigmoid(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    margin = s.beta * (chosen - rejected) - s.gamma
    # -log sigmoid(-m) = m - log sigmoid(m); the term is left out at 0, where an infinite margin would make it NaN
    return -logsigmoid(margin) + (s.label_smoothing * margin if s.label_smoothing else 0)


def _robust(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    margin = s.beta * (chosen - rejected)
    flipped = s.label_smoothing
    return -logsigmoid(margin) - (flipped / (1 - 2 * flipped) * margin if flipped else 0)


def _hinge(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    return (1 - s.beta * (chosen - rejected)).relu()


def _ipo(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    return (chosen - rejected - 1 / (2 * s.beta)).square()


def _apo_zero(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    return (-s.beta * chosen).sigmoid() + (s.beta * rejected).sigmoid()


def _apo_down(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    return (s.beta * chosen).sigmoid() + (s.beta * (rejected - chosen)).sigmoid()


def _orpo(chosen: Tensor, rejected: Tensor, s: Settings) -> Tensor:
    def log_odds(log_prob: Tensor) -> Tensor:  # an answer of probability 1 must not give infinity
        return log_prob - (-log_prob.expm1()).clamp(min=torch.finfo(log_prob.dtype).eps).log()

    return -s.beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


class Formula(NamedTuple):
    losses: Callable[[Tensor, Tensor, Settings], Tensor]
    options: tuple[str, ...] = ()
    reference: bool = True  # relative to a reference model
    per_token: bool = False  # on log-probs divided by the answer's length
    nll_weight: float = 0.0  # of the NLL term in its paper


FORMULAS = {
    "sigmoid": Formula(_sigmoid, ("label_smoothing",)),
    "robust": Formula(_robust, ("label_smoothing",)),
    "hinge": Formula(_hinge),
    "ipo": Formula(_ipo, per_token=True),
    "apo_zero": Formula(_apo_zero),
    "apo_down": Formula(_apo_down),
    "simpo": Formula(_sigmoid, ("label_smoothing", "gamma"), reference=False, per_token=True),
    "orpo": Formula(_orpo, reference=False, per_token=True, nll_weight=1.0),
    "cpo": Formula(_sigmoid, ("label_smoothing",), reference=False, nll_weight=1.0),
}


def scores(kind: str, log_probs: Tensor, reference: Tensor | None, lengths: Tensor | None) -> Tensor:
    """What ``kind`` compares. Times beta, it is the answer's implicit reward."""
    log_probs = log_probs.to(stat_dtype(log_probs.dtype))
    if reference is not None:
        log_probs = log_probs - reference
    if FORMULAS[kind].per_token and lengths is not None:
        log_probs = log_probs / lengths.clamp(min=1).to(log_probs.dtype)
    return log_probs


def preference_losses(
    chosen: Tensor,
    rejected: Tensor,
    ref_chosen: Tensor | None = None,
    ref_rejected: Tensor | None = None,
    *,
    kind: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    gamma: float = 0.0,
    nll_weight: float = 0.0,
    chosen_lengths: Tensor | None = None,
    rejected_lengths: Tensor | None = None,
) -> Tensor:
    """One loss for each pair, from the summed log-probs of its two answers.

    Args:
        ref_chosen, ref_rejected: The reference model's. ``simpo``, ``orpo`` and ``cpo`` take none.
        kind: ``sigmoid``, ``robust``, ``hinge``, ``ipo``, ``apo_zero``, ``apo_down``, ``simpo``, ``orpo``
            or ``cpo``.
        beta: The scale of the rewards; for ``orpo``, the weight of the odds-ratio term.
        label_smoothing: The share of flipped labels, for ``sigmoid``, ``robust``, ``simpo`` and ``cpo``.
        gamma: The target margin of ``simpo``.
        nll_weight: Adds this times the chosen answer's negative log-likelihood per token. The papers of
            ``orpo`` and ``cpo`` use 1.
        chosen_lengths, rejected_lengths: The answers' token counts. ``ipo``, ``simpo``, ``orpo`` and the
            NLL term divide by them; leave them out if the log-probs are already means.
    """
    settings = Settings(kind, beta, label_smoothing, gamma)
    check_range("nll_weight", nll_weight, 0)
    check_float("chosen", chosen)
    check_float("rejected", rejected)
    others = {"rejected": rejected, "ref_chosen": ref_chosen, "ref_rejected": ref_rejected}
    for name, tensor in (others | {"chosen_lengths": chosen_lengths, "rejected_lengths": rejected_lengths}).items():
        if tensor is not None:
            check_shape(name, tensor, tuple(chosen.shape), chosen.device)
    formula = FORMULAS[kind]
    if any((reference is not None) != formula.reference for reference in (ref_chosen, ref_rejected)):
        raise ValueError(
            f"kind={kind!r} takes {'both' if formula.reference else 'neither'} of ref_chosen, ref_rejected"
        )
    if (chosen_lengths is None) != (rejected_lengths is None):
        raise ValueError("chosen_lengths and rejected_lengths must be given together")
    better = scores(kind, chosen, ref_chosen, chosen_lengths)
    losses = formula.losses(better, scores(kind, rejected, ref_rejected, rejected_lengths), settings)
    if nll_weight:
        tokens = 1 if chosen_lengths is None else chosen_lengths.clamp(min=1)
        losses = losses - nll_weight * chosen.to(losses.dtype) / tokens
    return losses
