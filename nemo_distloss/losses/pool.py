"""Scores queries against a pool of positives, a tile of queries at a time.

Shapes: B local queries, P positives in the pool, D width. Unless one tile holds everything, backward
recomputes the tiles, so memory grows linearly with the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order, no_autocast
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import NUM_STATS
from nemo_distloss.vocab.geometry import Shard, Vocab
from nemo_distloss.vocab.softmax import Softmax

_TILE_ELEMENTS = 2**23


class PoolScores(NamedTuple):
    """For each query, over the real candidates of the pool. Scores are scaled."""

    log_prob: Tensor  # of its own positive
    log_sum_exp: Tensor
    total: Tensor  # the sum of the scores
    candidates: Tensor
    ahead: Tensor  # how many others score at least as high as its own positive


@dataclass(frozen=True)
class Pool:
    own: Tensor  # [B] where each query's positive is
    ids: Tensor | None  # [P]
    scale: float
    clamp: bool

    def softmax(self, pool: Tensor) -> Softmax:
        return Softmax(Shard.of(Vocab(group=None), max(1, len(pool))), 1 / self.scale, log_sum_exp=True)

    def tiles(
        self, queries: Tensor, pool: Tensor, known: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Rows, their dot products in a reused buffer, and where a duplicate of the own positive stands."""
        step = max(1, _TILE_ELEMENTS // max(1, len(pool)))
        buffer = queries.new_empty(min(step, len(queries)), len(pool))
        for start in range(0, len(queries), step):
            rows, duplicates = slice(start, start + step), None
            own = self.own[rows, None]
            if self.ids is not None:
                duplicates = (self.ids[own] == self.ids).scatter_(1, own, False)
            out = buffer[: len(own)]
            yield rows, torch.mm(queries[rows], pool.T, out=out) if known is None else out.copy_(known), duplicates


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, positives: Tensor, pool: Pool) -> Any:
        softmax, stats = pool.softmax(positives), queries.new_empty(len(queries), NUM_STATS)
        total, ahead = queries.new_empty(len(queries)), torch.empty_like(pool.own)
        candidates = torch.full_like(pool.own, len(positives))
        known = queries @ positives.T if len(queries) * len(positives) <= _TILE_ELEMENTS else None
        for rows, scores, duplicates in pool.tiles(queries, positives, known):
            if pool.clamp:
                scores.clamp_(-1, 1)
            if duplicates is not None:
                candidates[rows] -= duplicates.sum(1, dtype=torch.int32)
                scores.masked_fill_(duplicates, 0)
            total[rows] = scores.sum(1) * pool.scale
            if duplicates is not None:
                scores.masked_fill_(duplicates, -torch.inf)
            stats[rows] = ops.row_stats(scores, pool.own[rows], *softmax.spec)
            ahead[rows] = scores.ge_(scores.gather(1, pool.own[rows, None])).sum(1).clamp(min=1) - 1
        ctx.save_for_backward(queries, positives, stats, known)
        ctx.pool = pool
        _, summary = softmax.finish(stats, pool.own)
        return summary.log_prob, summary.log_sum_exp, total, candidates, ahead

    @staticmethod
    @first_order
    def backward(ctx: Any, log_prob: Tensor, log_sum_exp: Tensor, total: Tensor, *_: Any) -> Any:
        queries, positives, stats, known = ctx.saved_tensors
        pool, softmax = ctx.pool, ctx.pool.softmax(positives)
        factors = softmax.factors(stats, pool.own, (log_prob, log_sum_exp, None, None))
        factors[:, 3] = total * pool.scale  # the constant that every column gets
        queries_grad, positives_grad = queries.new_empty(queries.shape), positives.new_zeros(positives.shape)
        with no_autocast(queries.device):
            for rows, scores, silent in pool.tiles(queries, positives, known):
                if pool.clamp:
                    clamped = scores.abs() > 1
                    silent = clamped if silent is None else clamped | silent
                    scores.clamp_(-1, 1)
                ops.row_grad_(scores, pool.own[rows], factors[rows], *softmax.spec)
                if silent is not None:
                    scores.masked_fill_(silent, 0)
                torch.mm(scores, positives, out=queries_grad[rows])
                positives_grad.addmm_(scores.T, queries[rows])
        return queries_grad, positives_grad, None


def score_pool(queries: Tensor, positives: Tensor, pool: Pool) -> PoolScores:
    return PoolScores(*_Scores.apply(queries, positives, pool))
