"""The Bradley-Terry loss of a reward model, on batches of pairs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nemo_distloss._checks import check_float, check_range, check_shape
from nemo_distloss._storable import storable
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch
from nemo_distloss.losses.loss import HeadUse, Loss
from nemo_distloss.losses.preference.pairs import REWARD_TERMS, counted_pairs, reward_terms
from nemo_distloss.losses.sequences import last_tokens, sequence_sums


def _sequence_scores(batch: Batch, output: object) -> Tensor:
    if not isinstance(output, Tensor) or output.dim() != 3:
        raise ValueError(
            "RewardLoss needs a model that gives one score for each token, as [rows, positions, 1], "
            "such as that of from_pretrained(source, reward=True) or of recipe=reward"
        )
    mask = token_weights(batch) != 0
    check_float("the model's scores", output)
    check_shape("the model's scores", output, (*mask.shape, 1), mask.device)
    return sequence_sums(torch.where(last_tokens(mask, batch), output[..., 0], 0).double(), batch)


@storable
@dataclass
class RewardLoss(Loss):
    """The mean over pairs of ``-log sigmoid(chosen - rejected - margin) + center_weight * (chosen + rejected) ** 2``.

    A batch holds whole pairs, as rows or packed: chosen, then rejected, pair after pair. A sequence's score is the
    model's output at the last token that ``loss_mask`` selects. So the mask goes with ``tokens``, and is not shifted.
    A pair with an empty answer does not count.

    Args:
        margin: By how much the chosen answer should lead.
        center_weight: Pulls the scores towards a mean of 0, which the first term leaves open.
    """

    margin: float = 0.0
    center_weight: float = 0.0

    batch_keys = ("loss_mask", "cu_seqlens", "sample_mask")
    head_use = HeadUse(masks_fields=True)
    sequences_per_example = 2
    mtp_weight = 0.0

    def __post_init__(self) -> None:
        check_range("margin", self.margin, 0)
        check_range("center_weight", self.center_weight, 0)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return dict.fromkeys(("reward_loss", *REWARD_TERMS), counted_pairs(batch)[1].sum())

    def terms(self, batch: Batch, output: Tensor) -> dict[str, Tensor]:
        _, counted = counted_pairs(batch)
        chosen, rejected = torch.where(counted[:, None], _sequence_scores(batch, output).view(-1, 2), 0).unbind(1)
        losses = -logsigmoid(chosen - rejected - self.margin) + self.center_weight * (chosen + rejected).square()
        per_pair = {"reward_loss": losses, **reward_terms(chosen, rejected)}
        return {term: torch.where(counted, value, 0).sum() for term, value in per_pair.items()}

    def weight(self, term: str) -> float:
        return float(term == "reward_loss")
