"""The ranking losses as a ``Loss`` on rows of embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import normalize

from nemo_distloss._checks import check_choice, check_count
from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, real_samples, required
from nemo_distloss.losses.loss import Loss
from nemo_distloss.losses.ranking.formulas import Examples, Ranking, checked_examples
from nemo_distloss.losses.ranking.step_pool import cache, sums_with_gradient

_BY_EXAMPLE = ("negative_mask", "positive_ids", "query_ids")


def _joined(key: str, parts: list[Tensor]) -> Tensor:
    """The micro-batches' values of a field. They may have different numbers of further positives."""
    if key != "positive_ids":
        return torch.cat(parts)
    parts = [part[:, None] if part.dim() == 1 else part for part in parts]
    width = max(part.shape[1] for part in parts)
    return torch.cat([torch.cat([part, part[:, :1].expand(-1, width - part.shape[1])], dim=1) for part in parts])


@storable
@dataclass
class RankingLoss(Loss):
    """The mean ranking loss over examples. It also reports accuracy and the mean reciprocal rank.

    The model's rows are query, positive, then ``num_hard_negatives`` negatives, example after example.
    The batch may bring ``negative_mask``, ``positive_ids`` and ``query_ids``, as ``in_batch_losses`` takes them.

    Args:
        in_batch: Rank against every positive of the pool, and not only a query's own.
        gather: Pool a micro-batch's positives over the data-parallel group.
        matryoshka_dims: Add up the loss over these prefixes of the embeddings, each renormalised. The
            metrics are those of the longest.
        pool: ``"micro_batch"``, or ``"step"``: the whole global batch, at any layout. That takes a second forward pass,
            and the activations of one micro-batch.
    """

    num_hard_negatives: int = 1
    scale: float = 20.0
    label_smoothing: float = 0.0
    in_batch: bool = True
    gather: bool = False
    clamp_scores: bool = False
    matryoshka_dims: Sequence[int] | None = None
    pool: str = "micro_batch"

    batch_fields: ClassVar = dict.fromkeys(_BY_EXAMPLE, Field("sequence"))
    batch_keys = ("input_ids", "sample_mask", *batch_fields)

    def __post_init__(self) -> None:
        check_count("num_hard_negatives", self.num_hard_negatives, 0)
        Ranking(self.scale, self.label_smoothing, self.in_batch)
        for width in self.matryoshka_dims or ():
            check_count("each of matryoshka_dims", width)
        if self.gather and not self.in_batch:
            raise ValueError("gather pools in-batch negatives, so it needs in_batch=True")
        check_choice("pool", self.pool, ("micro_batch", "step"))
        if self.pool == "step" and not self.in_batch:
            raise ValueError("pool='step' pools in-batch negatives, so it needs in_batch=True")

    @property
    def looks_ahead(self) -> bool:
        return self.pool == "step"

    def _num_examples(self, rows: int) -> int:
        size = 2 + self.num_hard_negatives
        if rows % size:
            raise ValueError(f"{rows} rows do not make examples of {size}: a query, its positive and its negatives")
        return rows // size

    def counts(self, batch: Batch) -> dict[str, Tensor | float]:
        real = batch.get("sample_mask")
        count = self._num_examples(len(required(batch, "input_ids"))) if real is None else real.sum()
        return dict.fromkeys(("ranking_loss", "accuracy", "mrr"), count)

    def _prefixes(self, rows: Tensor) -> list[Tensor]:
        if not self.matryoshka_dims:
            return [rows]
        if max(self.matryoshka_dims) > rows.shape[-1]:
            raise ValueError(f"matryoshka_dims {self.matryoshka_dims} exceed the embeddings' width, {rows.shape[-1]}")
        rows = rows.to(stat_dtype(rows.dtype))
        return [normalize(rows[..., :width], dim=-1) for width in sorted(self.matryoshka_dims)]

    def _real_examples(self, batch: Batch, output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """``[examples, rows, width]``, and what the batch says of each. Filler must not stand in the pool either."""
        rows = output.unflatten(0, (self._num_examples(len(output)), 2 + self.num_hard_negatives))
        fields = {key: batch[key] for key in _BY_EXAMPLE if batch.get(key) is not None}
        if batch.get("sample_mask") is None:
            return rows, fields
        real = real_samples(batch, len(rows), rows.device)
        return rows[real], {key: values[real] for key, values in fields.items()}

    def _by_example(
        self, rows: Tensor, fields: dict[str, Tensor], group: ProcessGroup | None, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """Each term's value for each example. ``dtype`` is that in which the model gave the embeddings."""
        mask, *ids = map(fields.get, _BY_EXAMPLE)
        if mask is not None and self.matryoshka_dims:  # normalising would turn a NaN in filler into a gradient
            rows = torch.where(torch.nn.functional.pad(mask.bool(), (2, 0), value=True)[..., None], rows, 0)
        widened_from = None if self.matryoshka_dims else dtype
        ranking = Ranking(self.scale, self.label_smoothing, self.in_batch, self.clamp_scores, group, widened_from)

        def examples(prefix: Tensor) -> Examples:
            queries, positives, negatives = prefix.split([1, 1, self.num_hard_negatives], dim=1)
            return checked_examples(queries.squeeze(1), positives.squeeze(1), negatives, mask, *ids)

        losses, ranks = zip(*(ranking(examples(prefix)) for prefix in self._prefixes(rows)), strict=True)
        return {"ranking_loss": torch.stack(losses).sum(0), "accuracy": ranks[-1] == 1, "mrr": 1 / ranks[-1]}

    def look_ahead(self, batch: Batch, output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        rows, fields = self._real_examples(batch, output)
        return rows.clone(), fields  # a view would hold on to all the hidden states that it was taken from

    def add_to_batches(self, seen: Sequence[tuple[Tensor, dict[str, Tensor]]], groups: Groups) -> list[Batch]:
        embeddings, fields = zip(*seen, strict=True)
        if differing := {key for each in fields for key in each.keys() ^ fields[0].keys()}:
            raise ValueError(f"with pool='step', {min(differing)} must be in every micro-batch of a step, or in none")
        joined = {key: _joined(key, [each[key] for each in fields]) for key in fields[0]}
        formula = partial(self._by_example, fields=joined, group=groups.dp, dtype=embeddings[0].dtype)
        return [{"step_pool": cached} for cached in cache(embeddings, formula, "ranking_loss")]

    def terms(self, batch: Batch, output: Tensor) -> dict[str, Tensor]:
        rows, fields = self._real_examples(batch, output)
        if self.pool == "micro_batch":
            group = MicroBatch.of(batch).groups.dp if self.gather else None
            return {term: values.sum() for term, values in self._by_example(rows, fields, group, rows.dtype).items()}
        if "step_pool" not in batch:
            raise ValueError("pool='step' runs each step twice, so it needs the DistLoss callback or ForwardStep")
        return sums_with_gradient(batch["step_pool"], rows, "ranking_loss")

    def weight(self, term: str) -> float:
        return float(term == "ranking_loss")
