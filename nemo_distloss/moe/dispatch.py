"""Brings tokens to their experts, wherever those live, and the weighted results back.

Expert parallelism (EP) is an all-to-all each way. Tensor-parallel (TP) experts then all-gather what their
ranks received, and reduce-scatter the partial results. The host waits once, for the counts.

Shapes: T tokens, K choices, E experts of which L are on this rank, R seated choices, H hidden size.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nemo_distloss._checks import check_count
from nemo_distloss.distributed.collectives import all_gather, exchange, gather, pad_to, scatter_sum
from nemo_distloss.distributed.groups import Group, rank_in, resolve, size_of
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


class ExpertGroup(nn.Module, ABC):
    """Experts that are spread over ranks. A subclass holds the local ones."""

    def __init__(self, num_experts: int, ep_group: Group, tp_group: Group) -> None:
        super().__init__()
        check_count("num_experts", num_experts)
        self.ep_group, self.tp_group = resolve(ep_group, "ep"), resolve(tp_group, "expert_tp")
        ranks = size_of(self.ep_group)
        if num_experts % ranks:
            raise ValueError(f"num_experts must be a multiple of the {ranks} ranks of ep_group, got {num_experts}")
        self.num_experts, local = num_experts, num_experts // ranks
        #: The indices of this rank's experts.
        self.local = range(rank_in(self.ep_group) * local, (rank_in(self.ep_group) + 1) * local)

    @abstractmethod
    def _run(self, work: Work) -> Tensor:
        """Do ``work`` with the local experts; under TP, this rank's part of it."""

    def forward(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """``[T, H]``, from ``[T, K]`` choices and weights. The expert ``num_experts`` stands for none."""
        ep, tp = self.ep_group, self.tp_group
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
            return self._run(work)

        here = slice(self.local.start, self.local.stop)
        send = counts[rank_in(tp), rank_in(ep)].view(size_of(ep), -1).sum(1).tolist()
        receive = counts[rank_in(tp), :, here].sum(1).tolist()
        longest = int(counts[:, :, here].sum((1, 2)).max())
        arrived = gather(pad_to(exchange(tokens[work.rows], send, receive, ep), longest), tp)
        per_expert = counts[:, :, here].sum((0, 1)).tolist()
        rows = _by_expert(everyone[:, :, here], longest)[: sum(per_expert)]
        results = self._run(Work(arrived, rows, weights.new_ones(len(rows)), per_expert))
        return combine(exchange(scatter_sum(results, tp)[: sum(receive)], receive, send, ep), work)


def _by_expert(counts: Tensor, longest: int) -> Tensor:
    """Sort rows that arrived by TP rank, EP rank and expert, each TP rank's padded to ``longest``."""
    tp, ep, local = counts.shape
    sizes = torch.cat([counts.flatten(1), longest - counts.sum((1, 2))[:, None]], dim=1)
    experts = nn.functional.pad(torch.arange(local, device=counts.device).repeat(ep), (0, 1), value=local)
    return experts.repeat(tp).repeat_interleave(sizes.flatten(), output_size=tp * longest).argsort(stable=True)
