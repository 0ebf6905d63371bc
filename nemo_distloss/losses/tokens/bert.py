"""BERT's two losses: masked tokens and sentence order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from nemo_distloss._storable import storable
from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.losses.batch import Batch, Field, MicroBatch, real_samples, required
from nemo_distloss.losses.loss import HeadUse, Loss
from nemo_distloss.losses.tokens.masked_token import MaskedTokenLoss
from nemo_distloss.vocab.cross_entropy import cross_entropy
from nemo_distloss.vocab.geometry import Vocab

_ORDERS = Vocab(2, group=None)


def sentence_order_prediction_loss(tensor: Tensor, sentence_order: Tensor) -> Tensor:
    """The mean cross-entropy of ``[..., 2]`` logits. A label of -1 is ignored; if all are, the loss is 0."""
    return cross_entropy(tensor.reshape(-1, 2), sentence_order.reshape(-1), vocab=_ORDERS, ignore_index=-1)


def _orders(batch: Batch) -> Tensor:
    """``is_random``, but -1 on every CP rank except the first: only that one holds the pooled position."""
    orders = required(batch, "is_random").reshape(-1).long()
    counted = real_samples(batch, len(orders), orders.device) & (rank_in(MicroBatch.of(batch).groups.cp) == 0)
    return torch.where(counted, orders, -1)


@storable
@dataclass
class BertLoss(Loss):
    """The masked-token mean plus the sentence-order mean, each over its own count.

    The model's output is NeMo's dict with ``lm_loss`` and ``binary_logits``, or Megatron's pair of them.
    """

    add_sop_loss: bool = True

    batch_fields: ClassVar = {"is_random": Field("sequence", padding=-1)}
    batch_keys = ("labels", "loss_mask", "sample_mask", *batch_fields)
    head_use = HeadUse("lm_loss")
    token_term = "lm_loss"

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = MaskedTokenLoss().counts(batch)
        if self.add_sop_loss:
            counts["sop_loss"] = counts["sop_accuracy"] = (_orders(batch) != -1).sum()
        return counts

    def terms(self, batch: Batch, output: Any) -> dict[str, Tensor]:
        tokens, logits = (output["lm_loss"], output.get("binary_logits")) if isinstance(output, Mapping) else output
        terms = MaskedTokenLoss().terms(batch, tokens)
        if self.add_sop_loss:
            if logits is None:
                raise ValueError("add_sop_loss needs a model with a binary head, and this one gave no binary_logits")
            logits = logits.reshape(-1, 2)
            orders = _orders(batch)
            terms["sop_loss"] = cross_entropy(logits, orders, vocab=_ORDERS, ignore_index=-1, reduction="sum")
            terms["sop_accuracy"] = (logits.argmax(-1) == orders).sum()
        return terms

    def weight(self, term: str) -> float:
        return float(term in ("lm_loss", "sop_loss"))

    def report(self, means: Mapping[str, float]) -> dict[str, float]:
        return MaskedTokenLoss().report(means)
