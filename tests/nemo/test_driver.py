"""What the step driver does for any loss, under ``DistLoss``."""

from functools import partial

import pytest
from torch.utils.data import default_collate

from nemo_distloss.nemo.step import data_step
from tests.nemo.harness import run, text_samples
from tests.nemo.test_gpt import distloss, logits_of
from tests.own_losses import Rewarded, Spread, dense_rewarded, dense_spread, with_rewards
from tests.parity import assert_exact, layout_id, whole


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


@pytest.mark.parametrize("layout", [{"cp": 2, "mbs": 2}, {"cp": 2, "data_step_fn": data_step}], ids=layout_id)
def test_declared_fields_and_extremes(megatron_ranks, layout):
    batch, held_out = (with_rewards(default_collate(text_samples(count))) for count in (8, 13))
    results = run(
        megatron_ranks, layout, partial(distloss, Rewarded()), samples=rows_of(batch), held_out=rows_of(held_out)
    )
    assert_exact(results, lambda weights: dense_rewarded(logits_of(weights, batch), batch)[0])
    logged = results[0].logged
    for prefix, data in {"": batch, "val_": held_out}.items():
        log_probs = dense_rewarded(logits_of(whole(results, "weights"), data), data)[1]
        assert logged[f"{prefix}most_likely"] == pytest.approx(log_probs.max().item(), 1e-5)
        assert logged[f"{prefix}least_likely"] == pytest.approx(log_probs.min().item(), 1e-5)
    assert logged["largest_reward"] < logged["val_largest_reward"] == 1  # the padding, in the last batch's filler


@pytest.mark.parametrize("layout", [{"pp": 2, "vp": 2}, {"dp": 2, "mbs": 2, "sampler": "batch"}], ids=layout_id)
def test_a_loss_that_looks_ahead(megatron_ranks, layout):
    batch = default_collate(text_samples())
    results = run(megatron_ranks, layout, partial(distloss, Spread()), held_out=text_samples())
    assert_exact(results, lambda weights: dense_spread(logits_of(weights, batch), batch))
    assert results[0].logged["val_loss"] == pytest.approx(results[0].loss, 1e-5)
