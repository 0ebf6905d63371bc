"""What the losses on pairs share. A batch holds whole pairs, as rows or packed: chosen, then rejected."""

from torch import Tensor

from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch, real_samples
from nemo_distloss.losses.sequences import sequence_sums

REWARD_TERMS = ("reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy")


def counted_pairs(batch: Batch) -> tuple[Tensor, Tensor]:
    """The answers' lengths ``[pairs, 2]``, and which pairs count. Filler does not, nor a pair with an empty answer."""
    lengths = sequence_sums(token_weights(batch), batch)
    if len(lengths) % 2:
        raise ValueError(f"a micro-batch must hold whole pairs, got {len(lengths)} sequences")
    lengths = lengths.view(-1, 2)
    return lengths, (lengths > 0).all(1) & real_samples(batch, len(lengths), lengths.device)


def reward_terms(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """What is reported for each pair."""
    return dict(zip(REWARD_TERMS, (chosen, rejected, chosen - rejected, chosen > rejected), strict=True))
