"""What the step driver does for any loss, under ``ForwardStep``."""

import weakref
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

from tests.megatron.harness import (
    LENGTH,
    VOCABULARY,
    dense_mean,
    gpt_in_ddp,
    micro_batches,
    run_schedule,
    sequences_of,
    text,
    trained_on,
)

# isort: split
from megatron.core import parallel_state

from nemo_distloss.losses import Field, MaskedTokenLoss
from nemo_distloss.losses.batch import MicroBatch
from nemo_distloss.megatron import ForwardStep, Objective
from nemo_distloss.megatron.batch.slicing import this_ranks_part
from tests import dense_models
from tests.own_losses import Rewarded, Spread, dense_rewarded, dense_spread, with_rewards
from tests.parity import assert_exact, copies, gradients, layout_id, whole

BATCH = with_rewards(text(8))


def one_step(loss, batch=BATCH, get_batch=None, iterate=iter, **layout):
    core, model = gpt_in_ddp(**layout)
    ours = torch.arange(8).chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    batches = [{key: value[row, None] for key, value in batch.items()} for row in ours]
    options = {"get_batch": get_batch} if get_batch else {}
    step = ForwardStep(loss, vocab_size=VOCABULARY, num_microbatches=len(batches), **options)
    found = []
    for trains in (False, True):
        model.train(trains)
        reports = run_schedule(step, model, iterate(batches), len(batches), 1, forward_only=not trains)
        found.append(step.objective.metrics(step.objective.reduce(reports)))
    assert found[0] == pytest.approx(found[1])
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=found[1]["loss"], metrics=found[1])


def logits_of(weights):
    return dense_models.llama(weights, BATCH["tokens"])[0][..., :VOCABULARY]


@pytest.mark.parametrize("layout", [{}, {"cp": 2}], ids=layout_id)
def test_declared_fields_and_extremes(megatron_ranks, layout):
    """The first row counts nothing, and so must not enter an extreme."""
    results = megatron_ranks(2, one_step, Rewarded(), **layout)
    assert_exact(results, lambda weights: dense_rewarded(logits_of(weights), BATCH)[0])
    log_probs = dense_rewarded(logits_of(whole(results, "weights")), BATCH)[1]
    expected = [log_probs.max(), log_probs.min(), BATCH["rewards"].max()]
    for result in results:
        names = "most_likely", "least_likely", "largest_reward"
        assert [result.metrics[name] for name in names] == pytest.approx([x.item() for x in expected], 1e-5)


def slicing():
    gpt_in_ddp(cp=2)
    square = torch.zeros(2, LENGTH)
    values = text(2) | dict.fromkeys(("bonus", "ref_log_probs", "rewards"), square) | {"short": square[:, :3]}

    def widths(**fields):
        part = this_ranks_part(MicroBatch(values, fields=dict.fromkeys(("bonus", "short"), Field("batch")) | fields))
        return [part[key].shape[1] for key in ("bonus", "ref_log_probs", "rewards", "short")]

    assert widths(ref_log_probs=Field("token"), rewards=Field("sequence")) == [LENGTH, LENGTH // 2, LENGTH, 3]
    for read in (MicroBatch.__getitem__, MicroBatch.get):
        with pytest.raises(ValueError, match="'short' needs a layout"):
            read(this_ranks_part(MicroBatch(values)), "short")
    with pytest.raises(ValueError, match=r"'short' is per token, so its shape must begin with \(2, 16\), got \(2, 3\)"):
        widths(short=Field("token"))


def test_only_a_declaration_decides_what_is_sliced(megatron_ranks):
    megatron_ranks(2, slicing)


class OnlyNamed(Rewarded):
    batch_keys = ("labels", "loss_mask", "rewards")
    batch_fields: ClassVar = {"ref_log_probs": Field("token")}


def undeclared(batch=BATCH, **layout):
    with pytest.raises(ValueError, match=r"'rewards' needs a layout.*batch_fields"):
        trained_on(micro_batches(batch), OnlyNamed(), **layout)


def test_a_key_without_a_field_is_refused_wherever_a_batch_is_sliced_or_packed(megatron_ranks):
    megatron_ranks(2, undeclared, cp=2)
    megatron_ranks(1, undeclared, BATCH | {"cu_seqlens": torch.tensor([0, 4, LENGTH]).repeat(8, 1)})
    results = megatron_ranks(1, one_step, OnlyNamed())
    assert_exact(results, lambda weights: dense_rewarded(logits_of(weights), BATCH)[0])


def test_a_key_that_nothing_reads_needs_no_field(megatron_ranks):
    results = megatron_ranks(2, trained_on, micro_batches(BATCH), cp=2)
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(BATCH)))


def broadcasting():
    with pytest.raises(ValueError, match=r"'bonus' is per token, so its shape must begin with \(2, 16\), got \(2, 1"):
        this_ranks_part(MicroBatch(text(2) | {"bonus": torch.ones(2, 1)}, fields={"bonus": Field("token")}))
    with pytest.raises(ValueError, match=r"needs 'tokens' in the batch, which has only \['bonus'\]"):
        this_ranks_part(MicroBatch({"bonus": torch.ones(2, 1)}, fields={"bonus": Field("token")}))


def test_a_per_token_field_is_checked_without_cp_too(megatron_ranks):
    megatron_ranks(1, broadcasting)


def refilling(batches):
    buffers = {key: value.clone() for key, value in batches[0].items()}
    for batch in batches:
        yield {key: buffers[key].copy_(value) for key, value in batch.items()}


@pytest.mark.parametrize("get_batch", [None, next])
def test_an_iterator_may_refill_its_tensors(megatron_ranks, get_batch):
    results = megatron_ranks(1, one_step, Rewarded(), get_batch=get_batch, iterate=refilling)
    assert_exact(results, lambda weights: dense_rewarded(logits_of(weights), BATCH)[0])


def passing_through():
    core, model = gpt_in_ddp(pp=2)
    own = SimpleNamespace()
    step = ForwardStep(get_batch=lambda _: own, forward=lambda _, batch: batch)
    assert core.post_process or step(None, model)[0] is own


def test_an_earlier_stage_gets_what_get_batch_gave(megatron_ranks):
    megatron_ranks(2, passing_through)


def test_an_extreme_is_not_trained_on():
    class Trained(MaskedTokenLoss):
        maxima = ("lm_loss",)

    with pytest.raises(ValueError, match="'lm_loss' is a maximum or minimum, so its weight must be 0"):
        Objective(Trained()).loss_func({"loss_mask": torch.ones(1, 3)}, torch.ones(1, 3))


@pytest.mark.parametrize(("layout", "get_batch"), [({"cp": 2}, None), ({}, next)], ids=["cp", "dp, own get_batch"])
def test_a_loss_that_looks_ahead(megatron_ranks, layout, get_batch):
    results = megatron_ranks(2, one_step, Spread(), get_batch=get_batch, **layout)
    assert_exact(results, lambda weights: dense_spread(logits_of(weights), BATCH))


def looking_ahead_in_a_pipeline():
    _, model = gpt_in_ddp(pp=2)
    with pytest.raises(ValueError, match="Spread runs each step twice, which ForwardStep cannot do under pipeline"):
        ForwardStep(Spread(), num_microbatches=1)(iter([BATCH]), model)


def test_looking_ahead_in_a_pipeline_is_refused_on_every_stage(megatron_ranks):
    megatron_ranks(2, looking_ahead_in_a_pipeline)


def masks_alive_at_once():
    """Under CP the rank's part of a mask is a copy, as it is on a GPU."""
    masks, most = {}, [0]

    class Watching(MaskedTokenLoss):
        batch_keys = ("labels", "loss_mask", "attention_mask")

        def counts(self, batch):
            masks[id(batch["attention_mask"])] = weakref.ref(batch["attention_mask"])
            most[0] = max(most[0], sum(mask() is not None for mask in masks.values()))
            return super().counts(batch)

    causal = torch.ones(8, 1, LENGTH, LENGTH).triu(1).bool()
    one_step(Watching(), BATCH | {"attention_mask": causal}, cp=2)
    return most[0]


def test_the_steps_micro_batches_wait_on_the_host(megatron_ranks):
    assert max(megatron_ranks(2, masks_alive_at_once)) <= 2
