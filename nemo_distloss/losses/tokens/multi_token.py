"""Multi-token prediction (Gloeckle et al., 2024; DeepSeek-V3), as further terms of any loss."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.distributed.sequence import checked_cu_seqlens
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch, MicroBatch, required
from nemo_distloss.losses.loss import HeadUse
from nemo_distloss.losses.sequences import cu_seqlens_of, positions_held
from nemo_distloss.vocab.head import Head


def later_targets(batch: Batch, layers: int) -> tuple[Tensor, Tensor]:
    """The labels and weights of 1 to ``layers`` positions later, each ``[layers, rows, this rank's positions]``.

    Past the end of a sequence, packed or not, the weight is 0. Under CP it takes one all-gather.
    """
    batch = MicroBatch.of(batch)
    group = batch.groups.cp
    ours = torch.stack([required(batch, "labels").double(), token_weights(batch)])
    rows = ours.shape[1]
    length = ours.shape[2] * size_of(group)
    held = [positions_held(batch, rows, length, ours.device, rank) for rank in range(size_of(group))]
    whole = all_gather(ours, group, dim=2)[..., torch.cat(held).argsort()]
    positions = held[rank_in(group)]
    ends: Tensor | int = length
    if (cu_seqlens := cu_seqlens_of(batch)) is not None:
        cu_seqlens = checked_cu_seqlens(cu_seqlens, rows, length).to(ours.device)
        ends = cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True)]
    later = positions + torch.arange(1, layers + 1, device=ours.device)[:, None]
    labels, weights = torch.where(later < ends, whole[..., later.clamp(max=length - 1)], 0).transpose(1, 2)
    return labels.long(), weights


class MtpTerms:
    """The cross-entropy of each MTP layer, as the terms ``mtp_1_loss``, ``mtp_2_loss`` and so on.

    Args:
        weight: That of all the MTP layers together, which share it equally.
        by_main_tokens: Divide each layer's sum by the unmasked tokens of the main loss, and not by its own.
    """

    def __init__(self, layers: int, weight: float, by_main_tokens: bool) -> None:
        self.by_main_tokens = by_main_tokens
        self._losses = [f"mtp_{layer}_loss" for layer in range(1, layers + 1)]
        self._rates = [f"mtp_{layer}_acceptance_rate" for layer in range(1, layers + 1)]
        self.weights = dict.fromkeys(self._losses, weight / layers) | dict.fromkeys(self._rates, 0.0)
        self.head_uses = [HeadUse(term, partial(self._mask_of, index)) for index, term in enumerate(self._losses)]

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.get("mtp_input_mask") is not None:
            raise ValueError("the batch's mtp_input_mask is not implemented")
        return later_targets(batch, len(self._losses))

    def _mask_of(self, index: int, batch: Batch) -> Tensor:
        return self._targets(batch)[1][index]

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = {}
        for loss, rate, tokens in zip(self._losses, self._rates, self._targets(batch)[1].sum((1, 2)), strict=True):
            counts[loss] = token_weights(batch).sum() if self.by_main_tokens else tokens
            counts[rate] = tokens
        return counts

    def terms(self, batch: Batch, heads: Sequence[Head]) -> dict[str, Tensor]:
        if not heads:
            raise ValueError("multi-token prediction has no heads for this batch: the model must be given its labels")
        terms = {}
        for loss, rate, head, labels, mask in zip(self._losses, self._rates, heads, *self._targets(batch), strict=True):
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.weights[loss] != 0):
                found = head.sum_cross_entropy(labels, mask)
            terms[loss] = found.loss
            terms[rate] = 100 * ((found.argmax == labels) * mask).sum()  # in percent, as Megatron logs it
        return terms
