"""How the tokens' losses become the step's: as a weight for each token, and a count to divide by."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_distloss._checks import check_choice, check_positive
from nemo_distloss._numbers import as_divisor
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.batch import Batch, MicroBatch, required
from nemo_distloss.losses.sequences import per_token, sequence_sums
from nemo_distloss.vocab.geometry import IGNORE_INDEX


def token_weights(batch: Batch) -> Tensor:
    """``loss_mask``, which may hold any weights, with 0 where the label is -100."""
    weights = required(batch, "loss_mask").double()
    labels = batch.get("labels")
    return weights if labels is None else torch.where(labels == IGNORE_INDEX, 0, weights)


def counted_only(batch: Batch, weights: Tensor) -> Tensor:
    """The batch's labels, with -100 wherever the weight is 0."""
    return torch.where(weights != 0, required(batch, "labels"), IGNORE_INDEX)


@dataclass(frozen=True)
class Average:
    """The methods take ``token_weights(batch)``. A sequence that has no unmasked token is in no mean."""

    kind: str
    constant_length: float | None = None

    def __post_init__(self) -> None:
        check_choice("average", self.kind, ("token", "sequence", "constant"))
        if (self.kind == "constant") != (self.constant_length is not None):
            raise ValueError(
                "constant_length goes with average='constant', and with no other, "
                f"got average={self.kind!r} and constant_length={self.constant_length}"
            )
        if self.constant_length is not None:
            check_positive("constant_length", self.constant_length)

    def count(self, tokens: Tensor, batch: Batch) -> Tensor:
        return (tokens if self.kind == "token" else sequence_sums(tokens, batch) != 0).sum()

    def weights(self, tokens: Tensor, batch: Batch) -> Tensor:
        if self.kind == "token":
            return tokens
        lengths = self.constant_length or per_token(as_divisor(sequence_sums(tokens, batch)), tokens, batch)
        # Every CP rank counts every sequence, to keep the count whole, so the sum is multiplied to match.
        return tokens * size_of(MicroBatch.of(batch).groups.cp) / lengths
