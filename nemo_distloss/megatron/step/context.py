"""What a step knows before a micro-batch runs. Every function of the step gets it as an argument."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses.batch import Batch
from nemo_distloss.losses.loss import Loss
from nemo_distloss.losses.tokens.multi_token import MtpTerms
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.head.mtp import mtp_layers_of, mtp_terms, obstacle_to_terms
from nemo_distloss.megatron.stacks.model import MODELS_TAKE_PADDING, language_model
from nemo_distloss.vocab.head.source import HeadHint

#: These stay on the host while a step is counted, unless its loss names or reads them.
FOR_THE_MODEL = frozenset({"attention_mask", "position_ids", "routed_experts"})


def unpadded_tokens(batch: Batch) -> Tensor | None:
    """The count of an MoE layer in per-token mode. ``None`` means all positions."""
    padding = batch.get("padding_mask") if MODELS_TAKE_PADDING else None
    padding = batch.get("cp_padding") if padding is None else padding
    return None if padding is None else (padding == 0).sum(dtype=torch.float64)


@dataclass
class StepCounts:
    """The counts of a whole step, over all its micro-batches and its DP and CP ranks."""

    totals: dict[str, Tensor]  # each term's
    tokens: Tensor  # what per-token mode divides the gradients by
    ranks: int
    each: Tensor  # [this rank's micro-batches, terms], in the order of ``totals``
    tokens_in_each: Tensor  # [this rank's micro-batches], the count that Megatron's schedule is given
    factors: dict[torch.dtype, dict[str, Tensor]]  # what a term's sum is multiplied by, in fp32 and in fp64
    are_final: bool  # no code can change a batch on its way to the loss, so it is not counted again there
    # These two fall as the micro-batches reach the loss, and must end at 0.
    counts_to_come: Tensor
    micro_batches_to_come: int

    @property
    def micro_batches(self) -> int:
        return len(self.each)


@dataclass(frozen=True)
class StepContext:
    loss: Loss
    config: TransformerConfig  # which may be None for an Objective that is used alone
    groups: Groups
    vocab_size: int | None = None  # None is all the columns of the output layer
    mtp: MtpTerms | None = None  # None if there are no MTP layers, or if Megatron takes their loss
    model_gets_mask: bool = True  # NeMo's models do not, so Megatron's own MTP loss covers every position there
    counts: StepCounts | None = None  # None in a step that was not counted
    hints: Sequence[Sequence[HeadHint]] = ()  # for each micro-batch: for the main head, then for each MTP layer's

    @property
    def is_per_token(self) -> bool:
        return getattr(self.config, "calculate_per_token_loss", False)

    @property
    def megatron_takes_mtp_loss(self) -> bool:
        return bool(getattr(self.config, "mtp_num_layers", None)) and self.mtp is None

    def weight(self, term: str) -> float:
        return self.mtp.weights[term] if self.mtp and term in self.mtp.weights else self.loss.weight(term)

    def counts_of(self, batch: Batch, device: torch.device) -> dict[str, Tensor]:
        """Each term's count in one micro-batch, in the order of their names."""
        counts = sorted({**self.loss.counts(batch), **(self.mtp.counts(batch) if self.mtp else {})}.items())
        return {term: torch.as_tensor(count, device=device, dtype=torch.float64).detach() for term, count in counts}

    def token_count(self, batch: Batch) -> Tensor:
        """The count that Megatron is told in per-token mode.

        Our loss cancels it, but Megatron's auxiliary losses do not. An MoE layer expects to be divided by the
        positions that it routes, and Megatron's own MTP loss by the unmasked tokens.
        """
        if self.megatron_takes_mtp_loss and self.model_gets_mask and batch.get("loss_mask") is not None:
            return (batch["loss_mask"] != 0).sum(dtype=torch.float64)
        if (tokens := unpadded_tokens(batch)) is not None:
            return tokens
        for key in ("labels", "tokens", "input_ids", *batch):
            if key not in FOR_THE_MODEL and isinstance(tensor := batch.get(key), Tensor):
                return tensor.new_full((), tensor.numel(), dtype=torch.float64)
        raise ValueError(f"the batch must hold a tensor, got the keys {list(batch)}")


def mtp_terms_for(loss: Loss, head: FusedHead, model: nn.Module) -> MtpTerms | None:
    """The terms of the model's MTP layers, unless Megatron must keep their loss."""
    core = language_model(model)
    if not mtp_layers_of(core):
        return None
    if obstacle := obstacle_to_terms(loss, core):
        head.warn_once(model, f"Multi-token prediction keeps Megatron's own loss, on the logits: {obstacle}.")
        return None
    return mtp_terms(loss, core)
