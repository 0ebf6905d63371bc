import math

import pytest
import torch

from nemo_distloss.losses import (
    BertLoss,
    MaskedTokenLoss,
    masked_token_with_zero,
    sentence_order_prediction_loss,
    sequence_sums,
)
from tests.dense import assert_near, leaf


def test_a_masked_nan_reaches_nothing():
    losses = leaf(torch.tensor([2, 4, math.nan, 9]))
    loss = masked_token_with_zero(losses, torch.tensor([1, 1, 0, 0]))
    loss.backward()
    assert loss == 3
    assert losses.grad.tolist() == [0.5, 0.5, 0, 0]


def test_nothing_counts():
    losses, logits = leaf(torch.full((3,), math.nan)), leaf(torch.zeros(1, 2))
    loss = masked_token_with_zero(losses, torch.zeros(3)) + sentence_order_prediction_loss(logits, torch.tensor([-1]))
    loss.backward()
    assert loss == 0
    assert not losses.grad.any()
    assert not logits.grad.any()
    assert_near(loss + sentence_order_prediction_loss(logits, torch.tensor([0])), 0.69315)


@pytest.mark.parametrize(("average", "expected"), [("token", 1.75), ("sequence", 2.5)])
@pytest.mark.parametrize("filler", [-1, 6])
def test_packed_sequences_in_nemos_format(average, expected, filler):
    loss, batch = MaskedTokenLoss(average=average), {"loss_mask": torch.tensor([[1, 0, 1, 1, 1, 0]])}
    batch["cu_seqlens"] = torch.tensor([[0, 2, 5, 6, filler]])
    terms = loss.terms(batch, torch.tensor([[4.0, 7, 1, 1, 1, 7]]))
    assert_near(terms["lm_loss"] / loss.counts(batch)["lm_loss"], expected)


@pytest.mark.parametrize("padding", [[], [-1], [-1, -1]])
def test_packed_sequences_need_no_wait_for_the_device(padding):
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    boundaries = torch.tensor([[0, 2, 5, 6, *padding]])
    batch = {
        "loss_mask": torch.ones(1, 6, device="meta"),
        "cu_seqlens": boundaries.to("meta"),
        "cu_seqlens_argmin": boundaries.argmin(1, keepdim=True),
    }
    assert sequence_sums(batch["loss_mask"], batch).shape == (3,)
    assert MaskedTokenLoss(average="sequence").terms(batch, batch["loss_mask"])["lm_loss"].is_meta


def test_what_a_loss_cannot_do_is_named():
    batch = {"loss_mask": torch.ones(1, 2), "is_random": torch.tensor([0])}
    with pytest.raises(ValueError, match="need the logits"):
        MaskedTokenLoss(z_loss=0.1).terms(batch, torch.ones(1, 2))
    with pytest.raises(ValueError, match="needs 'loss_mask'"):
        MaskedTokenLoss().counts({"loss_mask": None})
    with pytest.raises(ValueError, match="binary head"):
        BertLoss().terms(batch, (torch.ones(1, 2), None))
