"""Policy-gradient losses and estimates of the KL to a reference, as formulas on each token's log-prob.

Ratios are clipped as logarithms, before the exponential. So one that would overflow never meets a gradient of 0.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss._checks import (
    check_choice,
    check_float,
    check_positive,
    check_range,
    check_shape,
    checked_mask,
)
from nemo_distloss.kernels.interface import stat_dtype

_DPPO_MAX_RATIO = 20


@dataclass(frozen=True)
class Policy:
    """A kind of policy loss, and its options."""

    kind: str = "ppo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    tau_positive: float = 1.0
    tau_negative: float = 1.05

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, FORMULAS)
        check_range("clip_low", self.clip_low, 0)
        check_range("clip_high", self.clip_high, 0)
        check_positive("tau_positive", self.tau_positive)
        check_positive("tau_negative", self.tau_negative)
        if self.dual_clip is not None:
            check_positive("dual_clip", self.dual_clip)
            if self.dual_clip <= 1:
                raise ValueError(f"dual_clip must be above 1, got {self.dual_clip}")
        for option in dataclasses.fields(self)[1:]:
            value = getattr(self, option.name)
            if value != option.default and option.name not in FORMULAS[self.kind].options:
                raise ValueError(f"kind={self.kind!r} has no {option.name}, got {option.name}={value}")

    @property
    def log_bounds(self) -> tuple[float, float]:
        return math.log1p(-self.clip_low) if self.clip_low < 1 else -math.inf, math.log1p(self.clip_high)


class PolicyTerms(NamedTuple):
    losses: Tensor
    is_clipped: Tensor


def _ppo(log_probs: Tensor, log_ratios: Tensor, advantages: Tensor, policy: Policy) -> PolicyTerms:
    """The larger of the two losses is that of a ratio which is clipped on one side, chosen by the advantage's sign."""
    low, high = policy.log_bounds
    dual = math.log(policy.dual_clip) if policy.dual_clip else math.inf
    clipped = torch.where(advantages < 0, log_ratios.clamp(low, dual), log_ratios.clamp(max=high))
    return PolicyTerms(-advantages * clipped.exp(), (clipped != log_ratios) & (advantages != 0))


def _cispo(log_probs: Tensor, log_ratios: Tensor, advantages: Tensor, policy: Policy) -> PolicyTerms:
    clipped = log_ratios.detach().clamp(*policy.log_bounds)
    return PolicyTerms(-clipped.exp() * advantages * log_probs, clipped != log_ratios)


def _dppo(log_probs: Tensor, log_ratios: Tensor, advantages: Tensor, policy: Policy) -> PolicyTerms:
    """The clips bound how far the token's probability has moved, and not its ratio."""
    log_ratios = log_ratios.detach()
    moves = log_probs.detach().exp() - (log_probs.detach() - log_ratios).exp()
    is_outside = torch.where(advantages > 0, moves > policy.clip_high, moves < -policy.clip_low)
    ratios = log_ratios.clamp(max=math.log(_DPPO_MAX_RATIO)).exp().masked_fill(is_outside, 0)
    return PolicyTerms(-advantages * ratios * log_probs, is_outside & (advantages != 0))


def _sapo(log_probs: Tensor, log_ratios: Tensor, advantages: Tensor, policy: Policy) -> PolicyTerms:
    tau = torch.full_like(advantages, policy.tau_negative).masked_fill(advantages > 0, policy.tau_positive)
    gates = (tau * log_ratios.clamp(max=40).expm1()).sigmoid()  # which has long been 1 by then
    return PolicyTerms(-advantages * 4 / tau * gates, torch.zeros_like(log_probs, dtype=torch.bool))


def _reinforce(log_probs: Tensor, log_ratios: Tensor, advantages: Tensor, policy: Policy) -> PolicyTerms:
    return PolicyTerms(-advantages * log_probs, torch.zeros_like(log_probs, dtype=torch.bool))


class Formula(NamedTuple):
    terms: Callable[[Tensor, Tensor, Tensor, Policy], PolicyTerms]
    options: tuple[str, ...] = ()
    by_sequence: bool = False  # its ratio is that of the whole sequence
    drops_clipped: bool = False  # a token that is clipped has no gradient


FORMULAS = {
    # Schulman et al., 2017; the dual clip is from Ye et al., 2020
    "ppo": Formula(_ppo, ("clip_low", "clip_high", "dual_clip"), drops_clipped=True),
    # Zheng et al., 2025
    "gspo": Formula(_ppo, ("clip_low", "clip_high", "dual_clip"), by_sequence=True, drops_clipped=True),
    "dppo": Formula(_dppo, ("clip_low", "clip_high"), drops_clipped=True),  # arXiv 2602.04879, its binary TV form
    "cispo": Formula(_cispo, ("clip_low", "clip_high")),  # MiniMax, 2025
    "sapo": Formula(_sapo, ("tau_positive", "tau_negative")),  # Gao et al., 2025
    "reinforce": Formula(_reinforce),  # Williams, 1992
}


def with_value(log_probs: Tensor, value: Tensor) -> Tensor:
    """A tensor that has this value, and the gradient of ``log_probs``."""
    return value.detach() + (log_probs - log_probs.detach())


@dataclass(frozen=True)
class KlEstimate:
    """One of Schulman's (2020), of ``d = ref_log_probs - log_probs``."""

    kind: str
    cap: float | None
    prefix: str = ""  # of the two options' names

    def __post_init__(self) -> None:
        check_choice(f"{self.prefix}kind", self.kind, _ESTIMATES)
        if self.cap is not None:
            check_positive(f"{self.prefix}cap", self.cap)

    def __call__(self, d: Tensor) -> Tensor:
        if self.cap is None:
            return _ESTIMATES[self.kind](d)
        # Past these bounds the estimate is past the cap. Within them it is finite, and so is its slope.
        highest = math.log1p(self.cap) + 1 if self.kind == "k3" else self.cap + 2
        return _ESTIMATES[self.kind](d.clamp(-self.cap - 2, highest)).clamp(-self.cap, self.cap)

    def penalty(self, d: Tensor) -> Tensor:
        """The estimate, with a gradient that pulls towards the reference. That of k1 is a constant, so it gets k2's."""
        estimate = self(d)
        return with_value(estimate * estimate.detach(), estimate) if self.kind == "k1" else estimate


_ESTIMATES: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda d: 0 - d,
    "k2": lambda d: d.square() / 2,
    "k3": lambda d: d.expm1() - d,
}


def _selected(name: str, values: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Whatever stands where the mask is false reaches neither a result nor a gradient."""
    check_float(name, values)
    check_shape(name, values, tuple(mask.shape), mask.device)
    return torch.where(mask, values.to(dtype), 0)


def _start(log_probs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    check_float("log_probs", log_probs)
    mask = checked_mask(mask, tuple(log_probs.shape), log_probs.device)
    return _selected("log_probs", log_probs, mask, stat_dtype(log_probs.dtype)), mask


def policy_losses(
    log_probs: Tensor,
    old_log_probs: Tensor | None,
    advantages: Tensor,
    *,
    kind: str = Policy.kind,
    clip_low: float = Policy.clip_low,
    clip_high: float = Policy.clip_high,
    dual_clip: float | None = None,
    mask: Tensor | None = None,
    tau_positive: float = Policy.tau_positive,
    tau_negative: float = Policy.tau_negative,
) -> Tensor:
    """Each token's policy loss, as ``[batch, sequence]`` in at least fp32, and 0 where ``mask`` is false.

    Args:
        log_probs: ``[batch, sequence]``. For ``"gspo"`` each row must be one whole sequence.
        old_log_probs: Those of the policy that the ratio is taken to. They get no gradient. ``None`` is on-policy.
        advantages: ``[batch]`` or ``[batch, sequence]``.
        kind: ``"ppo"``, ``"gspo"``, ``"dppo"``, ``"cispo"``, ``"sapo"`` or ``"reinforce"``. An option that it does
            not use must keep its default.
        clip_low: The ratio is clipped to ``[1 - clip_low, 1 + clip_high]``. For ``"dppo"``, the two are how far the
            token's probability may fall and rise.
        dual_clip: Where the advantage is negative, the ratio counts as at most this.
        tau_positive: The temperature of SAPO's gate where the advantage is positive. Elsewhere it is ``tau_negative``.
    """
    policy = Policy(kind, clip_low, clip_high, dual_clip, tau_positive, tau_negative)
    log_probs, mask = _start(log_probs, mask)
    shape = tuple(log_probs.shape)
    if not shape:
        raise ValueError("log_probs must have shape (batch, sequence), got a scalar")
    if not isinstance(advantages, Tensor) or advantages.shape not in (shape, shape[:-1]):
        found = tuple(advantages.shape) if isinstance(advantages, Tensor) else type(advantages).__name__
        raise ValueError(f"advantages must be a tensor of shape {shape[:-1]} or {shape}, got {found}")
    if advantages.shape != shape:
        advantages = advantages[..., None].expand(shape)
    advantages = _selected("advantages", advantages.to(log_probs.dtype), mask, log_probs.dtype)
    old = log_probs if old_log_probs is None else _selected("old_log_probs", old_log_probs, mask, log_probs.dtype)
    log_ratios = log_probs - old.detach()
    if FORMULAS[kind].by_sequence:
        means = log_ratios.sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
        log_ratios = with_value(log_probs, means)
    return torch.where(mask, FORMULAS[kind].terms(log_probs, log_ratios, advantages, policy).losses, 0)


def kl_estimates(
    log_probs: Tensor, ref_log_probs: Tensor, *, kind: str = "k3", cap: float | None = None, mask: Tensor | None = None
) -> Tensor:
    """Each token's estimate of the KL from the policy to a reference, in at least fp32, and 0 where ``mask`` is false.

    With ``d = ref_log_probs - log_probs``, ``"k1"`` is ``-d``, ``"k2"`` is ``d**2 / 2`` and ``"k3"`` is
    ``exp(d) - d - 1``. An estimate past ``cap`` in either direction is clamped, and has a gradient of 0. The reference
    gets no gradient.
    """
    estimate = KlEstimate(kind, cap)
    log_probs, mask = _start(log_probs, mask)
    return estimate(_selected("ref_log_probs", ref_log_probs, mask, log_probs.dtype).detach() - log_probs)
