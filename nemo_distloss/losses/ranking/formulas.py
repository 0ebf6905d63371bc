"""Contrastive losses on embeddings. Shapes: B local examples, N hard negatives each, D width."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from nemo_distloss._autograd import no_autocast
from nemo_distloss._checks import check_float, check_integer, check_positive, check_range, check_shape
from nemo_distloss.distributed.collectives import all_gather, gather, joining_backward, pad_to
from nemo_distloss.distributed.groups import Group, rank_in, resolve
from nemo_distloss.losses.ranking.pool import Pool, PoolScores, score_pool


class Examples(NamedTuple):
    queries: Tensor  # [B, D]
    positives: Tensor  # [B, D]
    negatives: Tensor  # [B, N, D]
    negative_mask: Tensor | None  # [B, N]
    positive_ids: Tensor | None  # [B], or [B, any] with its own first
    query_ids: Tensor | None  # [B]


def checked_examples(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor | None,
    mask: Tensor | None,
    positive_ids: Tensor | None = None,
    query_ids: Tensor | None = None,
) -> Examples:
    check_float("queries", queries)
    if queries.dim() != 2:
        raise ValueError(f"queries must have shape (examples, width), got {tuple(queries.shape)}")
    count, width = queries.shape
    device = queries.device
    negatives = queries.new_empty(count, 0, width) if negatives is None else negatives
    check_float("positives", positives)
    check_float("negatives", negatives)
    check_shape("positives", positives, (count, width), device)
    check_shape("negatives", negatives, (count, negatives.shape[1] if negatives.dim() == 3 else 1, width), device)
    if mask is not None:
        check_shape("negative_mask", mask, tuple(negatives.shape[:2]), device)
    for name, ids in {"positive_ids": positive_ids, "query_ids": query_ids}.items():
        if ids is not None:
            check_integer(name, ids)
            has_columns = name == "positive_ids" and ids.dim() == 2
            check_shape(name, ids, (count, max(1, ids.shape[1])) if has_columns else (count,), device)
    all_ids = (None if ids is None else ids.long() for ids in (positive_ids, query_ids))
    return Examples(queries, positives, negatives, mask, *all_ids)


def _dots(queries: Tensor, candidates: Tensor) -> Tensor:
    return torch.bmm(candidates, queries[:, :, None])[..., 0]


def _gathered(
    positives: Tensor, ids: dict[str, Tensor | None], group: ProcessGroup | None
) -> tuple[Tensor, dict[str, Tensor | None], int]:
    """Every rank's positives and ids, and where ours start. The ranks may hold different numbers."""
    if group is None:
        return positives, ids, 0
    facts = [len(positives), positives.requires_grad, *(values is not None for values in ids.values())]
    counts, needs_grad, *given = all_gather(torch.tensor([facts], device=positives.device), group).T.tolist()
    for name, ranks in zip(ids, given, strict=True):
        if any(ranks) and not all(ranks):
            raise ValueError(f"{name} must be given on every rank of gather_group, or on none")
    positives = joining_backward(positives, any(needs_grad))
    longest = max(counts)

    def unpadded(whole: Tensor) -> Tensor:
        if min(counts) == longest:
            return whole
        return torch.cat([part[:count] for part, count in zip(whole.split(longest), counts, strict=True)])

    all_ids = {
        name: None if values is None else unpadded(all_gather(pad_to(values, longest), group))
        for name, values in ids.items()
    }
    return unpadded(gather(pad_to(positives, longest), group)), all_ids, sum(counts[: rank_in(group)])


@dataclass(frozen=True)
class Ranking:
    """A softmax over each query's positives (its own, or the pool's) and its own hard negatives."""

    scale: float
    label_smoothing: float
    in_batch: bool
    clamp: bool = False
    group: ProcessGroup | None = None
    widened_from: torch.dtype | None = None  # the embeddings' own dtype, if the caller has already widened them

    def __post_init__(self) -> None:
        check_positive("scale", self.scale)
        check_range("label_smoothing", self.label_smoothing, 0, 1)

    def _scaled(self, dots: Tensor) -> Tensor:
        return self.scale * (dots.clamp(-1, 1) if self.clamp else dots)

    def _positives(self, own: Tensor, queries: Tensor, positives: Tensor, examples: Examples) -> PoolScores:
        if not self.in_batch:
            return PoolScores(torch.zeros_like(own), own, own, torch.ones_like(own), torch.zeros_like(own))
        own_ids = examples.positive_ids
        further_ids = None
        if own_ids is not None and own_ids.dim() == 2:
            further_ids = own_ids[:, 1:] if own_ids.shape[1] > 1 else None
            own_ids = own_ids[:, 0].contiguous()
        ids = {"positive_ids": own_ids, "query_ids": examples.query_ids}
        positives, ids, start = _gathered(positives, ids, self.group)
        places = torch.arange(start, start + len(queries), device=queries.device)
        dtype = self.widened_from or torch.promote_types(examples.queries.dtype, examples.positives.dtype)
        narrow = dtype if dtype.itemsize == 2 else None
        pool = Pool(places, ids["positive_ids"], self.scale, self.clamp, ids["query_ids"], further_ids, narrow)
        return score_pool(queries, positives, pool)

    def __call__(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """Each example's loss, and the rank of its positive, from 1. A tie or a NaN counts against it."""
        dtype = reduce(torch.promote_types, (x.dtype for x in examples[:3]), torch.float32)
        queries, positives, negatives = (x.to(dtype) for x in examples[:3])
        if examples.negative_mask is None:
            real = negatives.new_ones(negatives.shape[:2], dtype=torch.bool)
        else:
            real = examples.negative_mask.bool()
            negatives = torch.where(real[..., None], negatives, 0)
        with no_autocast(queries.device):
            hard, own = (self._scaled(_dots(queries, candidates)) for candidates in (negatives, positives[:, None]))
            pool = self._positives(own[:, 0], queries, positives, examples)
        relative = torch.where(real, hard - pool.log_sum_exp[:, None], -torch.inf)
        growth = torch.nn.functional.pad(relative, (1, 0)).logsumexp(1)  # of the normaliser, by the negatives
        losses = growth - pool.log_prob
        if self.label_smoothing:
            mean_score = (pool.total + hard.sum(1)) / (pool.candidates + real.sum(1))
            losses = losses.lerp(pool.log_sum_exp + growth - mean_score, self.label_smoothing)
        return losses, 1 + pool.ahead + (real & ~(hard < own)).sum(1)


def hard_negative_losses(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor,
    *,
    scale: float = 50.0,
    label_smoothing: float = 0.0,
    negative_mask: Tensor | None = None,
) -> Tensor:
    """One loss for each query, against its own positive and its own negatives.

    Args:
        queries, positives: ``[B, D]``. Scores are ``scale`` times dot products, in at least fp32.
        negatives: ``[B, N, D]``.
        label_smoothing: Spread over the real candidates.
        negative_mask: ``[B, N]``, false for filler.
    """
    return Ranking(scale, label_smoothing, in_batch=False)(
        checked_examples(queries, positives, negatives, negative_mask)
    )[0]


def in_batch_losses(
    queries: Tensor,
    positives: Tensor,
    negatives: Tensor | None = None,
    *,
    scale: float = 20.0,
    label_smoothing: float = 0.0,
    negative_mask: Tensor | None = None,
    positive_ids: Tensor | None = None,
    gather_group: Group = None,
    clamp_scores: bool = False,
    query_ids: Tensor | None = None,
) -> Tensor:
    """One loss for each local query, against every positive and its own negatives.

    Args:
        positive_ids: ``[B]`` integers. Another positive with the id of a query's own is not a candidate.
            As ``[B, any]``, the later columns name further positives of the query; fill them up with the first.
        query_ids: ``[B]`` integers. Nor is a positive of another example with the same query, wherever it stands.
        gather_group: Pool the positives of these ranks, which may hold different numbers of examples, or
            none. ``"auto"`` is Megatron's data-parallel group. Every rank must run backward; the
            gradients are those of the sum over ranks. It costs an all-gather each of the counts, the
            positives and each kind of ids, and one reduce-scatter backward.
        clamp_scores: Clamp dot products to [-1, 1] as NeMo does, which silences their gradients outside.

    The other arguments are those of ``hard_negative_losses``.
    """
    ranking = Ranking(scale, label_smoothing, True, clamp_scores, resolve(gather_group, "dp"))
    return ranking(checked_examples(queries, positives, negatives, negative_mask, positive_ids, query_ids))[0]
