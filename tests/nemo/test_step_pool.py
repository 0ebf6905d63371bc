"""``pool="step"``: the gradient of one process on the whole batch."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state

import nemo_distloss as dl
from nemo_distloss.losses import RankingLoss
from nemo_distloss.megatron import forward_backward
from nemo_distloss.megatron.weights import initialise
from tests import dense_models
from tests.losses.test_ranking import plain
from tests.megatron.harness import start
from tests.nemo.harness import VOCABULARY, run
from tests.nemo.test_encoders import IN_BATCH, collate, encoder, ranking, triplets
from tests.parity import assert_exact, copies, gradients, layout_id, whole

POOLED = {"pooled": True, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
QUERIES, POSITIVES = [0, 1, 2, 3, 4, 5, 6, 0], [0, 1, 2, 7, 4, 1, 6, 7]


def examples():
    return [(*example, *ids) for example, *ids in zip(triplets(), QUERIES, POSITIVES, strict=True)]


def with_ids(samples):
    ids = torch.tensor([sample[2:] for sample in samples])
    return collate([sample[:2] for sample in samples]) | {"query_ids": ids[:, 0], "positive_ids": ids[:, 1]}


def dense_losses(weights, samples, pooling="mean"):
    ids, mask, types, queries, positives = with_ids(samples).values()
    hidden = dense_models.bert(weights, ids, mask, types)[0]
    pooled = {
        "mean": (hidden * mask[..., None]).sum(1),
        "cls": hidden[:, 0],
        "last": hidden[torch.arange(len(ids)), mask.sum(1) - 1],
    }
    rows = F.normalize(pooled[pooling], dim=-1).view(len(samples), 3, -1)
    real = torch.ones(len(samples), 1).bool()
    return plain(rows[:, 0], rows[:, 1], rows[:, 2:], real, positives, scale=5, smoothing=0, query_ids=queries)[0]


@pytest.mark.parametrize(
    ("layout", "pooling"),
    [
        ({"dp": 2, "mbs": 1}, "mean"),
        ({"tp": 2, "mbs": 4, "calculate_per_token_loss": True}, "mean"),
        ({"pp": 2, "mbs": 2}, "cls"),
        ({"dp": 2, "cp": 2, "mbs": 2}, "last"),
    ],
    ids=lambda value: layout_id(value) if isinstance(value, dict) else value,
)
def test_every_query_meets_every_positive(megatron_ranks, layout, pooling):
    """Validation has one whole pool, and then a single example."""
    held_out = [*examples()[::-1], examples()[2]]
    options = {"collate": with_ids, "held_out": held_out, "embedder": {"pooling": pooling}, **POOLED}
    callbacks = partial(ranking, IN_BATCH, pool="step", val_drop_last=False)
    results = run(megatron_ranks, layout, callbacks, encoder, examples(), **options)
    assert_exact(results, lambda weights: dense_losses(weights, examples(), pooling).mean())
    pools = [dense_losses(whole(results, "weights"), pool, pooling) for pool in (held_out[:8], held_out[8:])]
    assert results[0].logged["val_loss"] == pytest.approx(torch.cat(pools).mean().item(), 1e-5)


def in_ones_own_loop():
    start(pp=2)
    config = encoder(pipeline_model_parallel_size=2, pipeline_dtype=torch.float32, **POOLED).config
    core = config.configure_model(SimpleNamespace(vocab_size=VOCABULARY))
    initialise(core, 1, VOCABULARY)
    ours = examples()[4 * parallel_state.get_data_parallel_rank() :][:4]
    metrics = forward_backward(core, [with_ids(ours[:2]), with_ids(ours[2:])], RankingLoss(scale=5, pool="step"))
    for parameter in core.parameters():
        parameter.main_grad = parameter.grad
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=metrics["loss"])


def test_forward_backward_serves_it_under_pp(megatron_ranks):
    assert_exact(megatron_ranks(4, in_ones_own_loop), lambda weights: dense_losses(weights, examples()).mean())


class ComparesItsPasses(RankingLoss):
    def add_to_batches(self, seen, groups):
        assert not torch.allclose(seen[0][0], seen[1][0], atol=0.01)  # the same texts, under other masks
        additions = super().add_to_batches(seen, groups)
        return [each | {"first": rows} for each, (rows, _) in zip(additions, seen, strict=True)]

    def terms(self, batch, output):
        torch.testing.assert_close(output, batch["first"].flatten(0, 1))
        return super().terms(batch, output)


def comparing():
    return [dl.DistLoss(ComparesItsPasses(pool="step"))]


def with_dropout(**settings):
    model = encoder(**settings)
    model.config.hidden_dropout = model.config.attention_dropout = 0.5
    return model


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"pp": 2, "recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}],
    ids=["tp", "pp"],
)
def test_both_passes_see_the_same_dropout(megatron_ranks, layout):
    results = run(megatron_ranks, layout, comparing, with_dropout, triplets()[:1] * 4, collate=collate, **POOLED)
    assert results[0].logged["grad_norm"] > 0
