"""The language-model loss, also reported for each dataset of a blend."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nemo_distloss._checks import check_count, check_integer, check_values
from nemo_distloss._storable import storable
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch, required
from nemo_distloss.losses.sequences import at_each_token
from nemo_distloss.losses.tokens.masked_token import MaskedTokenLoss, weighted
from nemo_distloss.vocab.head.interface import CrossEntropySum


def _dataset_of_each_token(batch: Batch, like: Tensor) -> Tensor:
    check_integer("dataset_id", required(batch, "dataset_id"))
    return at_each_token(batch, "dataset_id", like).long()


@storable
@dataclass
class BlendLoss(MaskedTokenLoss):
    """Trains as ``MaskedTokenLoss`` does, and also reports ``lm_loss/NAME``, the mean over each dataset's tokens.

    It reads ``dataset_id``, which Megatron's blends provide: one for each row, each packed sequence or each token.

    Args:
        datasets: Their names, in the blend's order. A number names them 0, 1 and so on.
    """

    datasets: int | Sequence[str] = field(kw_only=True)

    batch_keys = (*MaskedTokenLoss.batch_keys, "dataset_id")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.datasets, int):
            check_count("datasets", self.datasets)
        names = range(self.datasets) if isinstance(self.datasets, int) else self.datasets
        if isinstance(names, str) or not names or len(set(names)) < len(names):
            raise ValueError(f"datasets must be a number, or a list of different names, got {self.datasets!r}")
        self._terms = [f"lm_loss/{name}" for name in names]

    def _by_dataset(self, values: Tensor, tokens: Tensor, batch: Batch) -> dict[str, Tensor]:
        if batch.get("dataset_id") is None and not torch.is_grad_enabled():  # validation on one dataset
            return {}
        ids = torch.where(tokens != 0, _dataset_of_each_token(batch, tokens), 0).flatten()
        is_known = (ids >= 0) & (ids < len(self._terms))
        rule = f"dataset_id must be in [0, {len(self._terms)}), as there are so many datasets"
        check_values(is_known, rule, lambda: ids[~is_known][0].item())
        sums = ids.new_zeros(len(self._terms), dtype=torch.float64).index_add_(0, ids, values.flatten().double())
        return dict(zip(self._terms, sums, strict=True))

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = token_weights(batch)
        return super().counts(batch) | self._by_dataset(tokens, tokens, batch)

    def _reported(self, batch: Batch, tokens: Tensor, found: CrossEntropySum) -> dict[str, Tensor]:
        return super()._reported(batch, tokens, found) | self._by_dataset(weighted(found.losses, tokens), tokens, batch)
