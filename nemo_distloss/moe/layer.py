"""Gate, router and experts together."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nemo_distloss._checks import check_float, check_integer, check_shape
from nemo_distloss.distributed.groups import Group, resolve
from nemo_distloss.moe.balance import ExpertBias, auxiliary_losses, in_backward
from nemo_distloss.moe.experts import LocalExperts
from nemo_distloss.moe.gate import FP32LinearGate
from nemo_distloss.moe.router import Routing, TopKRouter


class MoeOutput(NamedTuple):
    output: Tensor  # like hidden; 0 at padding
    aux_loss: Tensor  # experts * sum(mean probability * share of choices): 1 at perfect balance
    z_loss: Tensor  # the mean of logsumexp(logits) ** 2
    tokens_per_expert: Tensor  # this rank's choices, before any is dropped
    dropped: Tensor  # how many of them were


class MoeLayer(nn.Module):
    """A mixture-of-experts layer. Padding takes no capacity and enters no statistic.

    The losses come unscaled, and are the same on every rank of ``balance_group``. Each rank gets the
    gradient of its own tokens, so the gate's gradients are partial and add up over the group.

    Args:
        balance_group: The ranks whose tokens the losses pool. ``"auto"`` is Megatron's TP x CP group.
        shared_experts: A module that every token passes through; its output is added.
        expert_bias: Balances the load without a loss; see ``ExpertBias``.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        router: TopKRouter,
        experts: LocalExperts,
        *,
        balance_group: Group = None,
        shared_experts: nn.Module | None = None,
        expert_bias: ExpertBias | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(experts, LocalExperts):
            raise TypeError(f"experts must be Experts, or ModuleExperts around your own, got {type(experts).__name__}")
        if experts.num_experts != num_experts:
            raise ValueError(f"num_experts = {num_experts} must equal the experts' own, {experts.num_experts}")
        router.check_fits(num_experts)
        self.gate = FP32LinearGate(hidden_size, num_experts)
        self.router = router
        self.experts = experts
        self.shared_experts = shared_experts
        self.balancer = expert_bias
        self.balance_group = resolve(balance_group, "tp_cp")

    def _flattened(self, hidden: Tensor, padding_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        check_float("hidden", hidden)
        width = self.gate.weight.shape[1]
        check_shape("hidden", hidden, (*hidden.shape[:-1], width), self.gate.weight.device)
        tokens = hidden.reshape(-1, width)
        if padding_mask is None:
            return tokens, None
        check_shape("padding_mask", padding_mask, tuple(hidden.shape[:-1]), hidden.device)
        padding = padding_mask.reshape(-1).bool()
        return torch.where(padding[:, None], 0, tokens), padding

    def _route(self, logits: Tensor, padding: Tensor | None, choices: Tensor | None = None) -> Routing:
        bias = None if self.balancer is None else self.balancer.expert_bias
        return self.router(logits, padding, bias, choices)

    @torch.no_grad()
    def choose(self, hidden: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """The ``[..., k]`` experts that ``forward`` would choose now, for its ``choices``. No expert runs."""
        tokens, padding = self._flattened(hidden, padding_mask)
        return self._route(self.gate(tokens), padding).choices.view(*hidden.shape[:-1], self.router.k)

    def forward(
        self, hidden: Tensor, padding_mask: Tensor | None = None, *, choices: Tensor | None = None
    ) -> MoeOutput:
        """``hidden`` is ``[..., hidden_size]``, and ``padding_mask`` is ``[...]``, true at padding.

        ``choices`` is ``[..., k]`` experts to replay. Their weights still come from the gate, which gets its gradient.
        """
        tokens, padding = self._flattened(hidden, padding_mask)
        if choices is not None:
            check_integer("choices", choices)
            check_shape("choices", choices, (*hidden.shape[:-1], self.router.k), hidden.device)
            choices = choices.reshape(-1, self.router.k)
        logits = self.gate(tokens)
        routing = self._route(logits, padding, choices)
        output = self.experts(tokens, routing.experts, routing.weights)
        if self.shared_experts is not None:
            shared = self.shared_experts(tokens)
            output = output + (shared if padding is None else torch.where(padding[:, None], 0, shared))
        balancer = self.balancer
        if balancer is not None and self.training:
            chosen = routing.chosen
            output = in_backward(output, lambda: balancer.local_tokens_per_expert.add_(chosen))
        dropped = routing.chosen.sum() - (routing.experts < logits.shape[1]).sum()
        losses = auxiliary_losses(logits, routing, padding, self.balance_group)
        return MoeOutput(output.view(hidden.shape), *losses, routing.chosen, dropped)
