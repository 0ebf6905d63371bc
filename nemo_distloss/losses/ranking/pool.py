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
from nemo_distloss.kernels.gemm import matmul_into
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
    query_ids: Tensor | None = None  # [P], of each positive's own query
    further_ids: Tensor | None = None  # [B, any], of further positives of each query
    narrow: torch.dtype | None = None  # a 16-bit dtype that holds every embedding exactly

    def operands(self, *embeddings: Tensor, backward: bool = False) -> list[Tensor]:
        """As a GPU's tensor cores take them. Backward would round the scores' gradients too, and fp16 loses those."""
        stays_wide = self.narrow is None or (backward and self.narrow == torch.float16)
        return [each if stays_wide or not each.is_cuda else each.to(self.narrow) for each in embeddings]

    def _not_negatives(self, rows: slice) -> Tensor | None:
        """Where in the pool, besides their own, a positive of these queries stands."""
        own = self.own[rows, None]
        examples = self.ids if self.query_ids is None else self.query_ids
        if examples is None:
            return None
        if self.ids is None or (self.query_ids is None and self.further_ids is None):
            return (examples[own] == examples).scatter_(1, own, False)
        # A document is known by the place of its first copy among the sorted ids.
        known = self.ids.sort().values
        document = torch.searchsorted(known, self.ids)
        brought = examples[:, None] == examples[own.T]  # [P, queries]
        theirs = torch.zeros_like(brought).index_add_(0, document, brought)
        if self.further_ids is not None:
            further = self.further_ids[rows].contiguous()
            place = torch.searchsorted(known, further).clamp_(max=len(known) - 1)
            theirs.scatter_(0, torch.where(known[place] == further, place, document[own]).T, True)
        return theirs.index_select(0, document).T.contiguous().scatter_(1, own, False)

    def softmax(self, pool: Tensor) -> Softmax:
        return Softmax(Shard.of(Vocab(group=None), max(1, len(pool))), 1 / self.scale, log_sum_exp=True)

    def tiles(
        self, queries: Tensor, pool: Tensor, known: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """Rows, their dot products in a reused buffer, and where their queries' other positives stand."""
        step = max(1, _TILE_ELEMENTS // max(1, len(pool)))
        buffer = queries.new_empty(min(step, len(queries)), len(pool))
        if known is None:
            queries, pool = self.operands(queries, pool)
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            scores = buffer[: len(self.own[rows])]
            if known is None:
                matmul_into(scores, queries[rows], pool.T, add=False)
            else:
                scores.copy_(known)
            yield rows, scores, self._not_negatives(rows)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, positives: Tensor, pool: Pool) -> Any:
        softmax, stats = pool.softmax(positives), queries.new_empty(len(queries), NUM_STATS)
        total, ahead = queries.new_empty(len(queries)), torch.empty_like(pool.own)
        candidates = torch.full_like(pool.own, len(positives))
        known = None
        if len(queries) * len(positives) <= _TILE_ELEMENTS:
            known = queries.new_empty(len(queries), len(positives))
            left, right = pool.operands(queries, positives)
            matmul_into(known, left, right.T, add=False)
        for rows, scores, excluded in pool.tiles(queries, positives, known):
            if pool.clamp:
                scores.clamp_(-1, 1)
            if excluded is not None:
                candidates[rows] -= excluded.sum(1, dtype=torch.int32)
                scores.masked_fill_(excluded, 0)
            total[rows] = scores.sum(1) * pool.scale
            if excluded is not None:
                scores.masked_fill_(excluded, -torch.inf)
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
        left, right = pool.operands(queries, positives, backward=True)
        with no_autocast(queries.device):
            for rows, scores, silent in pool.tiles(queries, positives, known):
                if pool.clamp:
                    clamped = scores.abs() > 1
                    silent = clamped if silent is None else clamped | silent
                    scores.clamp_(-1, 1)
                ops.row_grad_(scores, pool.own[rows], factors[rows], *softmax.spec)
                if silent is not None:
                    scores.masked_fill_(silent, 0)
                scores_grad = scores.to(left.dtype)
                matmul_into(queries_grad[rows], scores_grad, right, add=False)
                matmul_into(positives_grad, scores_grad.T, left[rows], add=True)
        return queries_grad, positives_grad, None


def score_pool(queries: Tensor, positives: Tensor, pool: Pool) -> PoolScores:
    return PoolScores(*_Scores.apply(queries, positives, pool))
