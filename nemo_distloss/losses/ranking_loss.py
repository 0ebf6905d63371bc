"""The ranking losses as a ``Loss`` on rows of embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from nemo_distloss._checks import check_count
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, real_samples, required
from nemo_distloss.losses.loss import Loss
from nemo_distloss.losses.ranking_formulas import Examples, Ranking, checked_examples
from nemo_distloss.stored import storable


@storable
@dataclass
class RankingLoss(Loss):
    """The mean ranking loss over examples. It also reports accuracy and the mean reciprocal rank.

    The model's rows are query, positive, then ``num_hard_negatives`` negatives, example after example.
    The batch may bring ``negative_mask`` and ``positive_ids``, as ``in_batch_losses`` takes them.

    Args:
        in_batch: Rank against every positive of the micro-batch, and not only a query's own.
        gather: Pool those positives over the data-parallel group.
        matryoshka_dims: Add up the loss over these prefixes of the embeddings, each renormalised. The
            metrics are those of the longest.
    """

    num_hard_negatives: int = 1
    scale: float = 20.0
    label_smoothing: float = 0.0
    in_batch: bool = True
    gather: bool = False
    clamp_scores: bool = False
    matryoshka_dims: Sequence[int] | None = None

    batch_fields: ClassVar = {"negative_mask": Field("sequence"), "positive_ids": Field("sequence")}
    batch_keys = ("input_ids", "sample_mask", *batch_fields)

    def __post_init__(self) -> None:
        check_count("num_hard_negatives", self.num_hard_negatives, 0)
        Ranking(self.scale, self.label_smoothing, self.in_batch)
        for width in self.matryoshka_dims or ():
            check_count("each of matryoshka_dims", width)
        if self.gather and not self.in_batch:
            raise ValueError("gather pools in-batch negatives, so it needs in_batch=True")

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

    def terms(self, batch: Batch, output: Tensor) -> dict[str, Tensor]:
        rows = output.unflatten(0, (self._num_examples(len(output)), 2 + self.num_hard_negatives))
        mask = batch.get("negative_mask")
        ids = batch.get("positive_ids")
        if batch.get("sample_mask") is not None:  # filler must not stand in the pool either
            real = real_samples(batch, len(rows), rows.device)
            rows = rows[real]
            mask = None if mask is None else mask[real]
            ids = None if ids is None else ids[real]
        if mask is not None and self.matryoshka_dims:  # normalising would turn a NaN in filler into a gradient
            rows = torch.where(torch.nn.functional.pad(mask.bool(), (2, 0), value=True)[..., None], rows, 0)
        group = MicroBatch.of(batch).groups.dp if self.gather else None
        ranking = Ranking(self.scale, self.label_smoothing, self.in_batch, self.clamp_scores, group)

        def examples(prefix: Tensor) -> Examples:
            queries, positives, negatives = prefix.split([1, 1, self.num_hard_negatives], dim=1)
            return checked_examples(queries.squeeze(1), positives.squeeze(1), negatives, mask, ids)

        losses, ranks = zip(*(ranking(examples(prefix)) for prefix in self._prefixes(rows)), strict=True)
        return {
            "ranking_loss": torch.cat(losses).sum(),
            "accuracy": (ranks[-1] == 1).sum(),
            "mrr": (1 / ranks[-1]).sum(),
        }

    def weight(self, term: str) -> float:
        return float(term == "ranking_loss")
