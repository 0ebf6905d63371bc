"""The policy-gradient family as a ``Loss`` on batches of rollouts."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nemo_distloss._checks import check_float, check_number, check_positive, check_range, check_shape
from nemo_distloss._storable import storable
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.losses.averaging import Average, counted_only, token_weights
from nemo_distloss.losses.batch import Batch, Field, required
from nemo_distloss.losses.loss import HeadUse, Loss, check_mtp_weight
from nemo_distloss.losses.policy.formulas import FORMULAS, KlEstimate, Policy, PolicyTerms, with_value
from nemo_distloss.losses.policy.rollout import RolloutCorrection, over_sequences
from nemo_distloss.losses.sequences import at_each_token
from nemo_distloss.vocab.formula import TokenLogProbs
from nemo_distloss.vocab.geometry import IGNORE_INDEX
from nemo_distloss.vocab.head import Head

#: Tensors of one shape, for all of a micro-batch's tokens or for a slice of them. The batch's have its keys.
Inputs = dict[str, Tensor]


@storable
@dataclass
class PolicyLoss(Loss):
    """The average of ``policy_losses + kl_weight * kl_estimates - entropy_weight * entropy``.

    Beside ``labels`` and ``loss_mask``, a batch has ``advantages``, one for each sequence or for each token, and
    ``old_log_probs``, without which the loss is on-policy. Over the step's tokens it reports the share that is
    ``clipped``, the mean ``ratio`` and ``max_ratio``, the ``entropy`` and, with a reference, the ``kl``.

    If the batch has ``support_ids``, every log-prob and the entropy are over those, as with ``token_log_probs``.

    Args:
        kind: As in ``policy_losses``. So are the clips and the two ``tau``.
        average: ``"token"`` weighs all the step's tokens alike. ``"sequence"`` is the mean of each sequence's own
            mean, and ``"constant"`` the mean of each one's sum divided by ``constant_length``.
        kl_weight: Unless it is 0, the batch needs ``ref_log_probs``.
        kl_kind: The ``kind`` of ``kl_estimates``, as ``kl_cap`` is its ``cap``. The reference does not occur in the
            gradient of ``"k1"``, so that estimate is reported, and the policy is pulled with the gradient of ``"k2"``.
        temperature: That at which the rollouts were sampled. The batch's log-probs must have been taken at it.
        rollout_correction: Multiplies the policy term by ``exp(old_log_probs - rollout_log_probs)``, for a sampler
            that rounds differently from the trainer. ``"truncate"`` lowers that factor to ``rollout_max``.
            ``"mask"`` makes it 0 outside ``[rollout_min, rollout_max]``.
        rollout_level: ``"token"`` gives each token its own factor. With ``"sequence"``, all of a sequence's tokens get
            the product of theirs, so ``"mask"`` rejects whole sequences. ``"sequence_mean"`` is their geometric mean.
        distillation_weight: Adds this times ``teacher_log_probs - log_probs``, without a gradient, to each token's
            advantage. The batch then needs no ``advantages``, and the loss reports the ``teacher_kl``.
        mtp_weight: The weight of the cross-entropy of a model's multi-token prediction, which imitates every rollout.
    """

    kind: str = Policy.kind
    _: KW_ONLY
    clip_low: float = Policy.clip_low
    clip_high: float = Policy.clip_high
    dual_clip: float | None = None
    tau_positive: float = Policy.tau_positive
    tau_negative: float = Policy.tau_negative
    average: str = "token"
    constant_length: float | None = None
    kl_weight: float = 0.0
    kl_kind: str = "k3"
    kl_cap: float | None = None
    entropy_weight: float = 0.0
    temperature: float = 1.0
    rollout_correction: str | None = None
    rollout_level: str = "token"
    rollout_min: float = 0.0
    rollout_max: float = 2.0
    distillation_weight: float = 0.0
    mtp_weight: float | None = 0.0

    batch_fields: ClassVar = dict.fromkeys(("old_log_probs", "ref_log_probs", "rollout_log_probs"), Field("token"))
    batch_keys = ("labels", "loss_mask", "cu_seqlens", "advantages", "support_ids", "teacher_log_probs", *batch_fields)
    head_use = HeadUse("policy_loss", trained=lambda loss, batch: loss._trained_in(batch), masks_fields=True)
    maxima = ("max_ratio",)

    def __post_init__(self) -> None:
        self._policy()
        self._average()
        self._kl()
        self._rollout()
        check_mtp_weight(self)
        check_range("kl_weight", self.kl_weight, 0)
        check_number("entropy_weight", self.entropy_weight)
        check_range("the size of entropy_weight", abs(self.entropy_weight), 0)
        check_positive("temperature", self.temperature)
        check_range("distillation_weight", self.distillation_weight, 0)
        needs = {
            "kl_kind": ("a kl_weight", self.kl_weight),
            "kl_cap": ("a kl_weight", self.kl_weight),
            "rollout_level": ("a rollout_correction", self.rollout_correction),
            "rollout_max": ("a rollout_correction", self.rollout_correction),
            "rollout_min": ("rollout_correction='mask'", self.rollout_correction == "mask"),
        }
        for option, (needed, is_there) in needs.items():
            if getattr(self, option) != getattr(PolicyLoss, option) and not is_there:
                raise ValueError(f"{option}={getattr(self, option)!r} has no effect without {needed}")

    def _policy(self) -> Policy:
        return Policy(self.kind, self.clip_low, self.clip_high, self.dual_clip, self.tau_positive, self.tau_negative)

    def _average(self) -> Average:
        return Average(self.average, self.constant_length)

    def _kl(self) -> KlEstimate:
        return KlEstimate(self.kl_kind, self.kl_cap, prefix="kl_")

    def _rollout(self) -> RolloutCorrection:
        return RolloutCorrection(self.rollout_correction, self.rollout_level, self.rollout_min, self.rollout_max)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = token_weights(batch)
        optional = {"kl": self.kl_weight, "teacher_kl": self.distillation_weight}
        reported = ["clipped", "ratio", "max_ratio", "entropy", *(term for term in optional if optional[term])]
        return {"policy_loss": self._average().count(tokens, batch)} | dict.fromkeys(reported, tokens.sum())

    def _read(self, batch: Batch, mask: Tensor, dtype: torch.dtype) -> Inputs:
        """The batch's numbers for each token, which are 0 where it is masked."""
        is_read = {
            "old_log_probs": batch.get("old_log_probs") is not None,
            "ref_log_probs": self.kl_weight,
            "rollout_log_probs": self.rollout_correction,
            "teacher_log_probs": self.distillation_weight,
        }
        inputs = {key: required(batch, key) for key in is_read if is_read[key]}
        for key, values in inputs.items():
            check_float(key, values)
            check_shape(key, values, tuple(mask.shape), mask.device)
        has_none = self.distillation_weight and batch.get("advantages") is None
        inputs["advantages"] = torch.zeros_like(mask) if has_none else at_each_token(batch, "advantages", mask)
        inputs = {key: torch.where(mask, values.detach(), 0) for key, values in inputs.items()}
        if self.rollout_correction and "old_log_probs" in inputs:
            rollout_log_probs = inputs.pop("rollout_log_probs")
            inputs["corrections"] = self._rollout().weights(inputs["old_log_probs"], rollout_log_probs, mask, batch)
        return {key: values.to(dtype) for key, values in inputs.items()}

    @property
    def _trains_every_token(self) -> bool:
        return bool(self.kl_weight or self.entropy_weight or self.distillation_weight)

    def _trained_in(self, batch: Batch) -> Tensor | None:
        if self._trains_every_token:
            return None
        return _with_an_advantage(self._read(batch, token_weights(batch) != 0, torch.float64))

    def _may_drop_others(self, inputs: Inputs) -> bool:
        """Whether the model's output can take the gradient from further tokens."""
        clips = FORMULAS[self.kind].drops_clipped and "old_log_probs" in inputs
        rejects = self.rollout_correction == "mask" and (self.distillation_weight or "corrections" not in inputs)
        return bool(clips or rejects) and not (self.kl_weight or self.entropy_weight)

    def _policy_terms(self, log_probs: Tensor, inputs: Inputs) -> tuple[PolicyTerms, Tensor]:
        """And the log-ratios that they come from."""
        old_log_probs = inputs.get("old_log_probs", log_probs.detach())
        log_ratios = log_probs - old_log_probs
        if "sequence_log_ratios" in inputs:
            log_ratios = with_value(log_probs, inputs["sequence_log_ratios"])
        advantages = inputs["advantages"]
        if self.distillation_weight:
            advantages = advantages + self.distillation_weight * (inputs["teacher_log_probs"] - log_probs.detach())
        # Every kind's loss is proportional to the size of the advantage.
        if "corrections" in inputs:
            advantages = advantages * inputs["corrections"]
        elif self.rollout_correction:
            corrections = self._rollout().of_tokens(old_log_probs, inputs["rollout_log_probs"])
            advantages = advantages * corrections.to(advantages.dtype)
        return FORMULAS[self.kind].terms(log_probs, log_ratios, advantages, self._policy()), log_ratios

    def _losses(self, found: TokenLogProbs, inputs: Inputs) -> Tensor:
        """Each token's share of the sum."""
        losses = self._policy_terms(found.log_probs, inputs)[0].losses
        if self.kl_weight:
            losses = losses + self.kl_weight * self._kl().penalty(inputs["ref_log_probs"] - found.log_probs)
        if self.entropy_weight and found.entropy is not None:
            losses = losses - self.entropy_weight * found.entropy
        return losses * inputs["weights"]

    @torch.no_grad()
    def _reported(self, found: TokenLogProbs, inputs: Inputs, tokens: Tensor) -> dict[str, Tensor]:
        terms, log_ratios = self._policy_terms(found.log_probs, inputs)
        ratios = torch.where(found.mask, log_ratios.double().exp(), 0)
        values = {"clipped": terms.is_clipped, "ratio": ratios, "entropy": found.entropy}
        if self.kl_weight:
            values["kl"] = self._kl()(inputs["ref_log_probs"] - found.log_probs)
        if self.distillation_weight:
            values["teacher_kl"] = found.log_probs - inputs["teacher_log_probs"]
        sums = {term: (value * tokens).sum() for term, value in values.items() if value is not None}
        return sums | {"max_ratio": ratios.max()}

    def _token_log_probs(self, output: Head | Tensor, labels: Tensor, support: Tensor | None) -> TokenLogProbs:
        if isinstance(output, Head):
            return output.token_log_probs(labels, temperature=self.temperature, entropy=True, support=support)
        if self.entropy_weight or self.temperature != 1 or support is not None:  # the model ran its own cross-entropy
            raise ValueError("support_ids, entropy_weight and temperature need the logits: add the DistLoss callback")
        check_shape("the per-token losses", output, tuple(labels.shape), labels.device)
        mask = labels != IGNORE_INDEX
        return TokenLogProbs(torch.where(mask, -output.to(stat_dtype(output.dtype)), 0), None, mask)

    def terms(self, batch: Batch, output: Head | Tensor) -> dict[str, Tensor]:
        tokens = token_weights(batch)
        labels = counted_only(batch, tokens)
        support = batch.get("support_ids")
        dtype = stat_dtype(output.dtype)
        mask = tokens != 0
        inputs = self._read(batch, mask, dtype)
        inputs["weights"] = torch.where(mask, self._average().weights(tokens, batch).to(dtype), 0)
        if isinstance(output, Head):
            trained = None if self._trains_every_token else _with_an_advantage(inputs)
            output = output.trained_at(trained, everywhere=not self._may_drop_others(inputs))
        # These two need the log-probs of whole sequences first. On-policy, every ratio is 1.
        has_sequence_ratios = FORMULAS[self.kind].by_sequence and "old_log_probs" in inputs
        lacks_corrections = self.rollout_level != "token" and "corrections" not in inputs
        if isinstance(output, Head) and not (has_sequence_ratios or lacks_corrections):
            loss, found = output.sum_over_tokens(
                lambda found, *slices: self._losses(found, dict(zip(inputs, slices, strict=True))),
                labels,
                *inputs.values(),
                temperature=self.temperature,
                entropy=True,
                support=support,
            )
        else:
            found = self._token_log_probs(output, labels, support)
            log_probs = found.log_probs.detach()
            if has_sequence_ratios:
                log_ratios = log_probs - inputs["old_log_probs"]
                inputs["sequence_log_ratios"] = over_sequences(log_ratios, found.mask, batch, mean=True)
            if lacks_corrections:
                corrections = self._rollout().weights(log_probs, inputs["rollout_log_probs"], found.mask, batch)
                inputs["corrections"] = corrections.to(dtype)
            loss = self._losses(found, inputs).sum()
        return {"policy_loss": loss, **self._reported(found, inputs, tokens)}

    def weight(self, term: str) -> float:
        return float(term == "policy_loss")


def _with_an_advantage(inputs: Inputs) -> Tensor:
    """False where the batch already shows that a token's policy term has neither a loss nor a gradient."""
    has_advantage = inputs["advantages"] != 0
    return has_advantage & (inputs["corrections"] != 0) if "corrections" in inputs else has_advantage
