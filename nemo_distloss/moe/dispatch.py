"""Brings tokens to their experts, wherever those live, and the weighted results back.

Expert parallelism (EP) is an all-to-all each way. Tensor-parallel (TP) experts then all-gather what their
ranks received, and reduce-scatter the partial results. The host waits once, for the counts.

Shapes: T tokens, K choices, E experts of which L are on this rank, R seated choices, H hidden size.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from nemo_distloss._checks import check_count
from nemo_distloss.distributed.collectives import all_gather, exchange, gather, pad_to, scatter_sum
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.moe.router import count_choices


class Work(NamedTuple):
    """For each ``i``, add ``weights[i] * expert(tokens[rows[i]])`` to row ``rows[i]`` of the result."""

    tokens: Tensor  # [T, H]
    rows: Tensor  # [R], sorted by local expert
    weights: Tensor  # [R]
    counts: list[int]  # [L]


def combine(results: Tensor, work: Work) -> Tensor:
    """Weigh ``[R, H]`` results and add them up by token."""
    dtype = stat_dtype(results.dtype)
    total = results.new_zeros(len(work.tokens), results.shape[1], dtype=dtype)
    # Unlike index_add, this is deterministic on a GPU and saves no copy. So is the backward of plain indexing.
    return total.index_put((work.rows,), results * work.weights[:, None].to(dtype), accumulate=True).to(results.dtype)


class Route(NamedTuple):
    """How the results get back to the tokens."""

    ours: Work  # of this rank's tokens, sorted by expert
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
        message = count_choices(experts, self.num_experts)
        message[-1:].fill_(tokens.requires_grad)  # in place of the count of none
        everyone = all_gather(all_gather(message[None], ep)[None], tp)
        counts, needs_grad = everyone.cpu().split(self.num_experts, dim=2)  # [TP, EP, E], [TP, EP, 1]
        if needs_grad.any() and not tokens.requires_grad:  # this rank must join the others' backward all the same
            tokens = tokens.detach().requires_grad_()
        ours = counts[rank_in(tp), rank_in(ep)].tolist()
        order = experts.flatten().argsort(stable=True)[: sum(ours)]
        work = Work(tokens, order // experts.shape[1], weights.flatten().index_select(0, order), ours)
        if ep is None and tp is None:
            return work, None

        here = slice(self.local.start, self.local.stop)
        send = counts[rank_in(tp), rank_in(ep)].view(size_of(ep), -1).sum(1).tolist()
        receive = counts[rank_in(tp), :, here].sum(1).tolist()
        longest = int(counts[:, :, here].sum((1, 2)).max())
        arrived = gather(pad_to(exchange(tokens[work.rows], send, receive, ep), longest), tp)
        per_expert = counts[:, :, here].sum((0, 1)).tolist()
        rows = _by_expert(everyone[:, :, here], longest)[: sum(per_expert)]
        return Work(arrived, rows, weights.new_ones(len(rows)), per_expert), Route(work, send, receive)

    def collect(self, results: Tensor, route: Route | None) -> Tensor:
        """``[T, H]``, from the result of that work; under TP, from this rank's part of it."""
        if route is None:
            return results
        summed = scatter_sum(results, self.tp_group)[: sum(route.receive)]
        return combine(exchange(summed, route.receive, route.send, self.ep_group), route.ours)


def _by_expert(counts: Tensor, longest: int) -> Tensor:
    """Sort rows that arrived by TP rank, EP rank and expert, each TP rank's padded to ``longest``."""
    tp, ep, local = counts.shape
    sizes = torch.cat([counts.flatten(1), longest - counts.sum((1, 2))[:, None]], dim=1)
    experts = nn.functional.pad(torch.arange(local, device=counts.device).repeat(ep), (0, 1), value=local)
    return experts.repeat(tp).repeat_interleave(sizes.flatten(), output_size=tp * longest).argsort(stable=True)
