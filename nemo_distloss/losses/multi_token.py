"""Multi-token prediction (Gloeckle et al., 2024; DeepSeek-V3), as further terms of any loss."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.distributed.sequence import checked_boundaries
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch, MicroBatch, required
from nemo_distloss.losses.loss import HeadUse, Loss
from nemo_distloss.losses.sequences import packed_boundaries, positions_held
from nemo_distloss.vocab.formula import CrossEntropy


def later_targets(batch: Batch, depths: int) -> tuple[Tensor, Tensor]:
    """The labels and weights of 1 to ``depths`` positions later, each ``[depths, rows, this rank's positions]``.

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
    if (boundaries := packed_boundaries(batch)) is not None:
        boundaries = checked_boundaries(boundaries, rows, length).to(ours.device)
        ends = boundaries[torch.searchsorted(boundaries, positions, right=True)]
    later = positions + torch.arange(1, depths + 1, device=ours.device)[:, None]
    labels, weights = torch.where(later < ends, whole[..., later.clamp(max=length - 1)], 0).transpose(1, 2)
    return labels.long(), weights


class WithMultiTokenPrediction(Loss):
    """``loss``, and the cross-entropy of each depth as the term ``mtp_1_loss``, ``mtp_2_loss`` and so on.

    Args:
        weight: Of the depths together, which share it equally.
        by_main_tokens: Divide each depth by the tokens of the loss mask, and not by its own, which are fewer.
    """

    def __init__(self, loss: Loss, depths: int, weight: float, by_main_tokens: bool) -> None:
        self.loss = loss
        self.by_main_tokens = by_main_tokens
        self._weight = weight / depths
        self._losses = [f"mtp_{depth}_loss" for depth in range(1, depths + 1)]
        self._rates = [f"mtp_{depth}_acceptance_rate" for depth in range(1, depths + 1)]

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.get("mtp_input_mask") is not None:
            raise ValueError("the batch's mtp_input_mask is not implemented")
        return later_targets(batch, len(self._losses))

    def _weights_at(self, index: int, batch: Batch) -> Tensor:
        return self._targets(batch)[1][index]

    def head_uses(self) -> list[HeadUse]:
        """What each depth promises about its head."""
        return [HeadUse(partial(self._weights_at, index), term) for index, term in enumerate(self._losses)]

    def counts(self, batch: Batch) -> dict[str, Tensor | float]:
        counts = dict(self.loss.counts(batch))
        for loss, rate, tokens in zip(self._losses, self._rates, self._targets(batch)[1].sum((1, 2)), strict=True):
            counts[loss] = token_weights(batch).sum() if self.by_main_tokens else tokens
            counts[rate] = tokens
        return counts

    def terms(self, batch: Batch, output: Any) -> dict[str, Tensor]:
        heads = MicroBatch.of(batch).depth_heads
        if not heads:
            raise ValueError("multi-token prediction has no heads for this batch: the model must be given its labels")
        terms = dict(self.loss.terms(batch, output))
        depths = zip(self._losses, self._rates, heads, *self._targets(batch), strict=True)
        for loss, rate, head, labels, weights in depths:
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._weight != 0):
                terms[loss], rows = head._cross_entropy(CrossEntropy(0.0, 0.0), labels, weights, "sum", argmax=True)
            terms[rate] = 100 * ((rows.argmax == labels) * weights).sum()  # in percent, as Megatron logs it
        heads.clear()  # the batch may outlive its loss
        return terms

    def weight(self, term: str) -> float:
        if term in self._losses:
            return self._weight
        return 0.0 if term in self._rates else self.loss.weight(term)

    def report(self, means: Mapping[str, float]) -> dict[str, float]:
        ours = {term: means[term] for term in (*self._losses, *self._rates)}
        return {**self.loss.report({term: mean for term, mean in means.items() if term not in ours}), **ours}
