"""Brings tokens to their experts, wherever those live, and the weighted results back.

Expert parallelism (EP) is an all-to-all each way. Tensor-parallel (TP) experts then all-gather what their
ranks received, and reduce-scatter the partial results. With either, there is one host sync, for the counts.

Shapes: T tokens, K choices, E experts of which L are on this rank, H hidden size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_count
from nemo_distloss.distributed.collectives import all_gather, exchange, gather, joining_backward, pad_to, scatter_sum
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.moe.permutation import Permutation, combine, sort_by_expert, spread


class Work(NamedTuple):
    """Each token's result is the weighted sum of its experts' outputs. A dropped choice adds nothing."""

    tokens: Tensor  # [T, H]
    weights: Tensor  # [T, K]
    permutation: Permutation  # at the local experts


class Route(NamedTuple):
    """How the results get back to the tokens."""

    permutation: Permutation  # of this rank's tokens, at all experts
    send: list[int]  # rows, for each EP rank
    receive: list[int]


class Dispatcher:
    """Knows which rank holds which experts, and nothing of what they compute."""

    def __init__(self, num_experts: int, ep_group: ProcessGroup | None, tp_group: ProcessGroup | None) -> None:
        check_count("num_experts", num_experts)
        count, left = divmod(num_experts, size_of(ep_group))
        if left:
            ranks = size_of(ep_group)
            raise ValueError(f"num_experts must be a multiple of the {ranks} ranks of ep_group, got {num_experts}")
        self.num_experts = num_experts
        self.ep_group = ep_group
        self.tp_group = tp_group
        self.local = range(rank_in(ep_group) * count, (rank_in(ep_group) + 1) * count)

    def dispatch(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> tuple[Work, Route | None]:
        """The local experts' work, from ``[T, K]`` choices and weights. The expert ``num_experts`` stands for none."""
        ep = self.ep_group
        tp = self.tp_group
        permutation = sort_by_expert(experts, self.num_experts)
        if ep is None and tp is None:
            return Work(tokens, weights, permutation), None

        message = nn.functional.pad(permutation.counts_on_device().long(), (0, 2))
        message[-2].fill_(tokens.requires_grad)
        message[-1].fill_(weights.requires_grad)
        everyone = all_gather(all_gather(message[None], ep)[None], tp)
        counts, needs_grad = everyone.cpu().split([self.num_experts, 2], dim=2)  # [TP, EP, E], [TP, EP, 2]
        tokens = joining_backward(tokens, bool(needs_grad[..., 0].any()))
        weights = joining_backward(weights, bool(needs_grad[..., 1].any()))

        ours = counts[rank_in(tp), rank_in(ep)]
        here = slice(self.local.start, self.local.stop)
        send = ours.view(size_of(ep), -1).sum(1).tolist()
        receive = counts[rank_in(tp), :, here].sum(1).tolist()
        longest = int(counts[:, :, here].sum((1, 2)).max())
        permutation = permutation.trimmed(ours.tolist())

        def arrived(rows: Tensor) -> Tensor:
            return gather(pad_to(exchange(rows, send, receive, ep), longest), tp)

        sorted_here = sort_by_expert(_experts_of_arrivals(everyone[:, :, here], longest)[:, None], len(self.local))
        sorted_here = sorted_here.trimmed(counts[:, :, here].sum((0, 1)).tolist())
        work = Work(arrived(spread(tokens, permutation)), arrived(permutation.sort(weights))[:, None], sorted_here)
        return work, Route(permutation, send, receive)

    def collect(self, results: Tensor, route: Route | None) -> Tensor:
        """``[T, H]``, from the result of that work; under TP, from this rank's part of it."""
        if route is None:
            return results
        summed = scatter_sum(results, self.tp_group)[: sum(route.receive)]
        return combine(exchange(summed, route.receive, route.send, self.ep_group), route.permutation)


def _experts_of_arrivals(counts: Tensor, longest: int) -> Tensor:
    """Rows arrive by TP rank, EP rank and expert. Each TP rank's are padded to ``longest``, with the expert L."""
    tp, ep, local = counts.shape
    sizes = torch.cat([counts.flatten(1), longest - counts.sum((1, 2))[:, None]], dim=1)
    experts = nn.functional.pad(torch.arange(local, device=counts.device).repeat(ep), (0, 1), value=local)
    return experts.repeat(tp).repeat_interleave(sizes.flatten(), output_size=tp * longest)
