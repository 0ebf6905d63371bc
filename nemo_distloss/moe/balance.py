"""Keeps the experts evenly used: by auxiliary losses, or by a bias without one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_positive
from nemo_distloss.distributed.collectives import all_reduce, sum_over
from nemo_distloss.distributed.groups import Group, resolve
from nemo_distloss.moe.gate import StaysFP32
from nemo_distloss.moe.router import Routing, count_choices


def balance_loss(probs: Tensor, chosen: Tensor, tokens: Tensor, k: int) -> Tensor:
    """From each expert's sum of probabilities, and its number of choices, over so many tokens."""
    return len(probs) * (probs * chosen).sum() / (k * tokens.clamp(min=1).square())


def choices_by_expert(routing: Routing) -> Tensor:
    """``[E]``: the choices of this rank's real tokens, as the balance losses count them."""
    return count_choices(routing.balanced, routing.probs.shape[1])[:-1]


def sums_by_expert(routing: Routing, padding_mask: Tensor | None) -> Tensor:
    """``[2, E]``: over this rank's real tokens, each expert's sum of probabilities and its number of choices."""
    probs = routing.probs if padding_mask is None else torch.where(padding_mask.reshape(-1, 1), 0, routing.probs)
    return torch.stack([probs.sum(0), choices_by_expert(routing).to(probs.dtype)])


def auxiliary_losses(
    logits: Tensor, routing: Routing, padding_mask: Tensor | None, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """The balance loss and the z-loss of the real tokens of ``group``, with one all-reduce."""
    k = routing.experts.shape[1]
    squares = logits.logsumexp(1).square()
    if padding_mask is not None:
        squares = torch.where(padding_mask, 0, squares)
    pooled = sum_over(torch.cat([sums_by_expert(routing, padding_mask).flatten(), squares.sum(0, keepdim=True)]), group)
    probs, chosen = pooled[:-1].chunk(2)
    chosen = chosen.detach()
    tokens = chosen.sum() / k
    return balance_loss(probs, chosen, tokens, k), pooled[-1] / tokens.clamp(min=1)


def sequence_balance(
    routing: Routing, sequences: Tensor, count: int, group: ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """Each token's part of its own sequence's balance loss, and each sequence's real tokens, with one all-reduce.

    ``sequences`` gives each token's, below ``count``. The ranks of ``group`` hold parts of the same sequences, and
    the parts of all of them add up to the losses. This is equations 17 to 20 of DeepSeek-V3.
    """
    num_experts = routing.probs.shape[1]
    k = routing.balanced.shape[1]
    cells = sequences[:, None] * (num_experts + 1) + routing.balanced
    counts = count_choices(cells, count * (num_experts + 1) - 1).view(count, -1)[:, :-1]
    counts = all_reduce(counts, group).to(routing.probs.dtype)
    lengths = counts.sum(1) / k
    factors = num_experts * counts / (k * lengths.clamp(min=1).square()[:, None])
    parts = (routing.probs * factors[sequences]).sum(1)
    return torch.where(routing.balanced[:, 0] < num_experts, parts, 0), lengths


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, action: Callable[[], object]) -> Tensor:
        ctx.action = action
        return tensor.detach()  # not a view, which could not be changed in place afterwards

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        action, ctx.action = ctx.action, lambda: None
        action()
        return grad, None


def in_backward(tensor: Tensor, action: Callable[[], object]) -> Tensor:
    """Run ``action`` when backward reaches ``tensor``: once, even if forward is recomputed or backward repeated."""
    return _InBackward.apply(tensor, action)


class ExpertBias(StaysFP32):
    """Balancing without a loss: a bias on the choice of experts, which ``update`` moves against their load.

    The buffers have the names that Megatron looks for, so there ``finalize_model_grads`` does the update.
    """

    expert_bias: Tensor
    local_tokens_per_expert: Tensor

    def __init__(self, num_experts: int, rate: float = 1e-3) -> None:
        super().__init__()
        check_positive("rate", rate)
        self.rate = rate
        self.register_buffer("expert_bias", torch.zeros(num_experts, dtype=torch.float32))
        self.register_buffer("local_tokens_per_expert", torch.zeros_like(self.expert_bias), persistent=False)

    def update(self, group: Group = "auto") -> None:
        """Call after each step. ``group`` holds the ranks with different tokens; ``"auto"`` is TP x DP x CP."""
        load = all_reduce(self.local_tokens_per_expert, resolve(group, "tp_dp_cp"))
        self.expert_bias += self.rate * (load.mean() - load).sign()
        self.local_tokens_per_expert.zero_()
