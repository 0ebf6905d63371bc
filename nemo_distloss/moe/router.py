"""Chooses each token's experts and drops what exceeds their capacity. It has no host sync.

Shapes: T tokens on this rank, E experts, K choices a token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nemo_distloss._checks import check_choice, check_count, check_positive, check_range, check_values


@dataclass(frozen=True)
class NormalNoise:
    """Adds normal noise to the logits. The default deviation is ``1 / experts``."""

    std: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        return logits + torch.randn_like(logits) * (1 / logits.shape[-1] if self.std is None else self.std)


@dataclass(frozen=True)
class UniformJitter:
    """Multiplies each logit by a number drawn from ``[1 - eps, 1 + eps]``."""

    eps: float = 0.01

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * torch.empty_like(logits).uniform_(1 - self.eps, 1 + self.eps)


SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")
_SOFTPLUS_IS_EXP_BELOW = -40.0  # to the precision of fp64


def _scores(logits: Tensor, function: str) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, their logarithms up to a constant, and the scores divided by each token's sum."""
    if function == "softmax":
        probs = logits.softmax(-1)
        return probs, logits, probs
    if function == "sigmoid":
        log_scores = nn.functional.logsigmoid(logits)
        return logits.sigmoid(), log_scores, log_scores.softmax(-1)
    # The root of a softplus that has underflowed to 0 would have an infinite gradient.
    softplus = -nn.functional.logsigmoid(-logits.clamp(min=_SOFTPLUS_IS_EXP_BELOW))
    log_scores = torch.where(logits < _SOFTPLUS_IS_EXP_BELOW, logits, softplus.log()) / 2
    return log_scores.exp(), log_scores, log_scores.softmax(-1)


class Routing(NamedTuple):
    experts: Tensor  # [T, K]; E stands for none: the token is padding, or the choice was dropped
    weights: Tensor  # [T, K]
    probs: Tensor  # [T, E], each row adding up to 1
    chosen: Tensor  # [E] how often each expert was chosen, before any choice was dropped
    choices: Tensor  # [T, K] the experts before any was dropped; E at padding
    balanced: Tensor  # [T, K] the choices that the balance losses count; E at padding


def count_choices(experts: Tensor, num_experts: int) -> Tensor:
    """``[E + 1]``, the last for none. ``bincount`` would be a host sync."""
    flat = experts.flatten()
    return flat.new_zeros(num_experts + 1).scatter_add_(0, flat, torch.ones_like(flat))


def _check_groups(num_groups: int | None, group_topk: int | None) -> None:
    if num_groups is None and group_topk is None:
        return
    if num_groups is None or group_topk is None:
        raise ValueError(f"num_groups and group_topk go together, got {num_groups} and {group_topk}")
    check_count("num_groups", num_groups)
    check_count("group_topk", group_topk)
    check_range("group_topk", group_topk, 1, num_groups)


def _replayed(choices: Tensor, padding_mask: Tensor | None, num_experts: int) -> Tensor:
    choices = choices.long()
    if padding_mask is not None:  # where anything may stand
        choices = choices.masked_fill(padding_mask[:, None], 0)
    known = (choices >= 0) & (choices < num_experts)
    check_values(known, f"choices must be experts, from 0 to {num_experts - 1}", lambda: choices[~known][0].item())
    return choices


class TopKRouter(nn.Module):
    """Sends each token to its ``k`` best experts.

    An expert takes at most ``floor(factor * k * tokens / experts)`` of this rank's real tokens, rounded up
    to even and at least ``min_capacity``. All first choices get a slot before any second choice.

    Args:
        capacity_factor_train, capacity_factor_eval: ``None`` drops nothing.
        select_policy: Who keeps a slot when there are too few: ``"first"`` by position, ``"random"``, or
            ``"score"``, which drops the lowest scores.
        noise: Applied to the logits in training, such as ``NormalNoise()`` or ``UniformJitter()``.
        normalize: Make each token's ``k`` weights add up to 1, before any is dropped.
        score_function: ``"softmax"``, ``"sigmoid"`` or ``"sqrtsoftplus"``.
        scale: Multiplies the weights.
        num_groups, group_topk: Cut the experts into ``num_groups`` runs, and choose only within each token's
            ``group_topk`` best. As in DeepSeek-V3's paper, a group scores the sum of its ``k // group_topk`` best.
    """

    def __init__(
        self,
        k: int,
        *,
        capacity_factor_train: float | None = None,
        capacity_factor_eval: float | None = None,
        min_capacity: int = 4,
        select_policy: str = "first",
        noise: Callable[[Tensor], Tensor] | None = None,
        normalize: bool = False,
        score_function: str = "softmax",
        scale: float = 1.0,
        num_groups: int | None = None,
        group_topk: int | None = None,
    ) -> None:
        super().__init__()
        check_count("k", k)
        check_count("min_capacity", min_capacity, 0)
        check_choice("select_policy", select_policy, ("first", "random", "score"))
        check_choice("score_function", score_function, SCORE_FUNCTIONS)
        numbers = {"capacity_factor_train": capacity_factor_train, "capacity_factor_eval": capacity_factor_eval}
        for name, number in (numbers | {"scale": scale}).items():
            if number is not None:
                check_positive(name, number)
        if noise is not None and not callable(noise):
            raise TypeError(f"noise must be a function of the logits, such as NormalNoise(), got {noise!r}")
        _check_groups(num_groups, group_topk)
        self.k = k
        self.capacity_factor_train = capacity_factor_train
        self.capacity_factor_eval = capacity_factor_eval
        self.min_capacity = min_capacity
        self.select_policy = select_policy
        self.noise = noise
        self.normalize = normalize
        self.score_function = score_function
        self.scale = scale
        self.num_groups = num_groups
        self.group_topk = group_topk

    def check_fits(self, num_experts: int) -> None:
        groups = self.num_groups or 1
        if num_experts % groups:
            raise ValueError(f"num_experts = {num_experts} must be a multiple of num_groups = {groups}")
        within = num_experts // groups * (self.group_topk or 1)
        if self.k > within:
            source = f"group_topk = {self.group_topk} of {groups} groups hold" if self.num_groups else "num_experts is"
            raise ValueError(f"the router's k = {self.k} is more than it can choose from: {source} {within}")

    def _group_scores(self, logits: Tensor, scores: Tensor) -> Tensor:
        """What the groups add up."""
        return scores

    def _choose(self, logits: Tensor, scores: Tensor, bias: Tensor | None) -> Tensor:
        scores = scores if bias is None else scores + bias
        ranking = logits if bias is None else scores  # the logits do not saturate, and so do not tie
        if self.num_groups and self.group_topk and self.group_topk < self.num_groups:
            by_group = self._group_scores(logits, scores).unflatten(1, (self.num_groups, -1))
            totals = by_group.topk(max(1, self.k // self.group_topk)).values.sum(2)
            closed = torch.ones_like(totals, dtype=torch.bool).scatter_(1, totals.topk(self.group_topk).indices, False)
            ranking = ranking.unflatten(1, (self.num_groups, -1)).masked_fill(closed[..., None], -torch.inf).flatten(1)
        return ranking.topk(self.k).indices

    def _balanced(self, logits: Tensor, choices: Tensor) -> Tensor:
        """What the balance losses count, where the groups, a bias or a replay have had a say in ``choices``."""
        return choices

    def _capacity(self, factor: float, choices: Tensor, num_experts: int) -> Tensor:
        slots = (factor * choices.double() / num_experts + 1e-9).long()  # 0.29 * 100 is just under 29
        return (slots + slots % 2).clamp(min=self.min_capacity)

    def _queue(self, weights: Tensor, scores: Tensor) -> Tensor:
        """Indices into the flat ``[T, K]`` choices, in the order in which they get a slot."""
        tokens = torch.arange(len(scores), device=scores.device)[:, None].expand_as(scores)
        if self.select_policy != "first":
            key = scores if self.select_policy == "score" else torch.rand_like(scores)
            tokens = key.argsort(dim=0, descending=True, stable=True)
        return (tokens * self.k + torch.arange(self.k, device=scores.device)).T.flatten()

    def _seat(self, experts: Tensor, queue: Tensor, counts: Tensor, capacity: Tensor) -> Tensor:
        wanted, order = experts.flatten()[queue].sort(stable=True)
        place = torch.arange(len(wanted), device=wanted.device) - (counts.cumsum(0) - counts)[wanted]
        kept = torch.where(place < capacity, wanted, len(counts) - 1)
        return torch.empty_like(kept).index_copy_(0, queue[order], kept).view_as(experts)

    def forward(
        self,
        logits: Tensor,
        padding_mask: Tensor | None = None,
        bias: Tensor | None = None,
        choices: Tensor | None = None,
    ) -> Routing:
        """Route ``[T, E]`` logits.

        ``bias`` is added to the scores for the choice, but not for the weights. ``choices`` replaces the choice.
        """
        num_experts = logits.shape[-1]
        self.check_fits(num_experts)
        if self.noise is not None and self.training:
            logits = self.noise(logits)
        scores, log_scores, probs = _scores(logits, self.score_function)
        is_plain = choices is None and bias is None and self.group_topk == self.num_groups
        if choices is None:
            choices = self._choose(logits.detach(), scores.detach(), bias)
        else:
            choices = _replayed(choices, padding_mask, num_experts)
        chosen_scores = scores.gather(1, choices)
        weights = log_scores.gather(1, choices).softmax(-1) if self.normalize else chosen_scores
        balanced = choices if is_plain else self._balanced(logits.detach(), choices)
        if padding_mask is not None:
            choices = choices.masked_fill(padding_mask[:, None], num_experts)
            balanced = balanced.masked_fill(padding_mask[:, None], num_experts)
        counts = count_choices(choices, num_experts)
        experts = choices
        factor = self.capacity_factor_train if self.training else self.capacity_factor_eval
        if factor is not None:
            factor = min(factor, 2 * num_experts)  # which drops no choice, and cannot overflow
            capacity = self._capacity(factor, counts[:-1].sum(), num_experts)
            experts = self._seat(choices, self._queue(weights, chosen_scores), counts, capacity)
        return Routing(experts, weights * self.scale, probs, counts[:-1], choices, balanced)


class Top1Router(TopKRouter):
    """``TopKRouter(1)`` with capacity factors of 1.25 in training and 2 in evaluation."""

    def __init__(
        self, *, capacity_factor_train: float | None = 1.25, capacity_factor_eval: float | None = 2.0, **options: Any
    ) -> None:
        super().__init__(
            1, capacity_factor_train=capacity_factor_train, capacity_factor_eval=capacity_factor_eval, **options
        )


class Top2Router(TopKRouter):
    """``TopKRouter(2)`` with capacity factors of 1.25 in training and 2 in evaluation."""

    def __init__(
        self, *, capacity_factor_train: float | None = 1.25, capacity_factor_eval: float | None = 2.0, **options: Any
    ) -> None:
        super().__init__(
            2, capacity_factor_train=capacity_factor_train, capacity_factor_eval=capacity_factor_eval, **options
        )
