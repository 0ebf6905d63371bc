"""What the step driver does for any loss, under ``DistLoss``."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.llm.gpt.model.base import gpt_data_step
from torch.utils.data import default_collate

from nemo_distloss.losses import BlendLoss
from nemo_distloss.nemo.step import data_step
from tests.megatron.harness import dense_mean, sequences_of
from tests.megatron.test_multi_token import MTP, mtp_means
from tests.nemo.harness import one_step, run, text_samples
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


def test_multi_token_prediction_and_a_blend(megatron_ranks):
    batch = default_collate(text_samples()) | {"dataset_id": torch.arange(8) % 2}
    settings = {"cp": 2, "mbs": 2, "data_step_fn": partial(gpt_data_step, use_mtp=True), **MTP}
    loss = partial(distloss, BlendLoss(datasets=2))
    results = run(megatron_ranks, settings, loss, samples=rows_of(batch), held_out=rows_of(batch))
    sequences = sequences_of(batch | {"loss_mask": batch["loss_mask"].bool()})
    assert_exact(results, lambda w: dense_mean(w, sequences) + 0.3 * mtp_means(w, sequences)[0].sum())
    weights = whole(results, "weights")
    expected = {"mtp_2_loss": mtp_means(weights, sequences)[0][1], "lm_loss/1": dense_mean(weights, sequences[1::2])}
    for name, value in expected.items():
        assert results[0].logged[name] == pytest.approx(value.item(), 1e-5)
        assert results[0].logged[f"val_{name}"] == pytest.approx(value.item(), 1e-5)


class Logged(pl.loggers.CSVLogger):
    def log_metrics(self, metrics, step=None):
        self.rows = [*getattr(self, "rows", []), metrics]


def with_a_dataset_that_comes_and_goes():
    def logging_two_steps(trainer, *_, **__):
        trainer.loggers = [Logged(".")]
        trainer.log_every_n_steps = 1
        trainer.fit_loop.epoch_loop.max_steps = 2
        trainer.datamodule.samples = samples + [sample | {"dataset_id": torch.tensor(0)} for sample in samples]

    samples = rows_of(default_collate(text_samples()) | {"dataset_id": torch.arange(8) % 2})
    callbacks = [*distloss(BlendLoss(datasets=3)), pl.callbacks.LambdaCallback(setup=logging_two_steps)]
    return one_step(lambda: callbacks, samples=samples, after=lambda model: model.trainer.logger.rows).extra


def test_a_dataset_is_not_logged_for_a_step_that_lacks_it(megatron_ranks):
    (rows,) = megatron_ranks(1, with_a_dataset_that_comes_and_goes)
    assert [sorted(name for name in row if "/" in name) for row in rows] == [["lm_loss/0", "lm_loss/1"], ["lm_loss/0"]]
