"""The DPO family as a ``Loss`` on batches of pairs."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_distloss._checks import check_float, check_range, check_shape
from nemo_distloss._storable import storable
from nemo_distloss.losses.averaging import counted_only, token_weights
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, required
from nemo_distloss.losses.loss import HeadUse, Loss, check_mtp_weight
from nemo_distloss.losses.preference.formulas import FORMULAS, Settings, scores
from nemo_distloss.losses.preference.pairs import REWARD_TERMS, counted_pairs, reward_terms
from nemo_distloss.losses.sequences import per_token, sequence_sums
from nemo_distloss.losses.tokens.masked_token import weighted
from nemo_distloss.vocab.head import Head


def answer_log_probs(batch: Batch, output: Head | Tensor) -> Tensor:
    """Each sequence's summed log-prob over the tokens that ``loss_mask`` selects."""
    weights = token_weights(batch)
    if isinstance(output, Head):
        labels = counted_only(batch, weights)
        log_probs = output.token_log_probs(labels).log_probs
    else:  # the model ran its own cross-entropy
        log_probs = -output
    # Rewards are small differences of large sums, so those are kept in fp64.
    return sequence_sums(weighted(log_probs, weights).double(), batch)


def _reference_sums(batch: Batch, sequences: int) -> Tensor:
    """``ref_log_probs`` for each sequence, however the batch has them."""
    reference = required(batch, "ref_log_probs")
    check_float("ref_log_probs", reference)
    weights = token_weights(batch)
    if reference.shape == weights.shape:
        return sequence_sums(weighted(reference, weights).double(), batch)
    if reference.numel() != sequences:
        raise ValueError(
            f"ref_log_probs must have the labels' shape, or one sum for each of {sequences} sequences, "
            f"got {tuple(reference.shape)}"
        )
    check_shape("ref_log_probs", reference.flatten(), (sequences,), weights.device)
    return reference.flatten()


@storable
@dataclass
class PreferenceLoss(Loss):
    """The mean of ``preference_losses`` over pairs, plus an NLL term that is a mean over chosen tokens.

    A batch holds whole pairs, as rows or packed: chosen, then rejected, pair after pair. Its
    ``ref_log_probs`` are the reference model's: for each token, as ``model_log_probs`` gives them, or summed for each
    sequence. A pair with an empty answer does not count. ``nll_weight=None`` means 1 for ``orpo`` and ``cpo``, and 0
    otherwise. ``mtp_weight`` is that of the cross-entropy of a model's multi-token prediction, which imitates the
    rejected answers too.
    """

    kind: str = "sigmoid"
    beta: float = 0.1
    label_smoothing: float = 0.0
    gamma: float = 0.0
    nll_weight: float | None = None
    mtp_weight: float | None = 0.0

    batch_fields: ClassVar = {"ref_log_probs": Field("token_or_sum")}
    batch_keys = ("labels", "loss_mask", "cu_seqlens", "sample_mask", *batch_fields)
    head_use = HeadUse(trained=lambda loss, batch: loss._mask(batch, counted_pairs(batch)[1]) != 0, masks_fields=True)
    sequences_per_example = 2

    def __post_init__(self) -> None:
        self._settings()
        check_mtp_weight(self)
        check_range("nll_weight", self.weight("chosen_nll"), 0)

    def _settings(self) -> Settings:
        return Settings(self.kind, self.beta, self.label_smoothing, self.gamma)

    @property
    def needs_reference(self) -> bool:
        return FORMULAS[self.kind].reference

    def _mask(self, batch: Batch, counted: Tensor) -> Tensor:
        mask = required(batch, "loss_mask")
        return mask * per_token(counted.repeat_interleave(2), mask, batch)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        lengths, counted = counted_pairs(batch)
        per_pair = dict.fromkeys(("preference_loss", *REWARD_TERMS), counted.sum())
        return per_pair | {"chosen_nll": (lengths[:, 0] * counted).sum()}

    def terms(self, batch: Batch, output: Head | Tensor) -> dict[str, Tensor]:
        lengths, counted = counted_pairs(batch)
        batch = MicroBatch.of(batch).updated({"loss_mask": self._mask(batch, counted)})
        if isinstance(output, Head):  # only a pair that is past the hinge has no gradient
            output = output.trained_at(everywhere=self.kind != "hinge")
        log_probs = answer_log_probs(batch, output)
        reference = _reference_sums(batch, len(log_probs)) if self.needs_reference else None
        values = scores(self.kind, log_probs, reference, lengths.flatten()).view(-1, 2)
        chosen, rejected = torch.where(counted[:, None], values, -1).unbind(1)
        losses = FORMULAS[self.kind].losses(chosen, rejected, self._settings())
        rewards = reward_terms(self.beta * chosen, self.beta * rejected)
        per_pair = {"preference_loss": losses, **rewards, "chosen_nll": -log_probs[::2]}
        return {term: torch.where(counted, value, 0).sum() for term, value in per_pair.items()}

    def weight(self, term: str) -> float:
        if term == "chosen_nll":
            return FORMULAS[self.kind].nll_weight if self.nll_weight is None else self.nll_weight
        return float(term == "preference_loss")
