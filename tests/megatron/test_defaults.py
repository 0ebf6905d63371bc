"""With no option given, a step is right or it raises."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.megatron.harness import (
    LENGTH,
    VOCABULARY,
    dense_mean,
    gpt_in_ddp,
    micro_batches,
    packed_text,
    run_schedule,
    sequences_of,
    text,
    trained_on,
)

# isort: split
from megatron.core import parallel_state

from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, FusedHead, Objective, model_hidden_states, model_log_probs
from nemo_distloss.megatron.batch import gpt_forward
from tests.parity import assert_exact, copies, gradients


def result_of(core, objective, reports):
    loss = objective.metrics(objective.reduce(reports))["loss"]
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


def scoring_after_a_step():
    _, model = gpt_in_ddp(tp=2)
    batch = text(2)
    model_hidden_states(model, [batch])  # which has no softmax, and so settles nothing
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=1)
    loss = step.objective.metrics(step.objective.reduce(run_schedule(step, model, iter([batch]), 1, 2)))["loss"]
    (log_probs,) = model_log_probs(model, [batch])
    assert -log_probs[batch["loss_mask"]].mean().item() == pytest.approx(loss, 1e-5)
    with pytest.raises(ValueError, match="vocab_size is 40, and this model's softmax has already run over 37"):
        model_log_probs(model, [batch], vocab_size=40)


def scoring_before_a_step():
    _, model = gpt_in_ddp()
    model_log_probs(model, [text(2)])
    with pytest.raises(ValueError, match="vocab_size is 37, and this model's softmax has already run over 48"):
        run_schedule(ForwardStep(vocab_size=VOCABULARY, num_microbatches=1), model, iter([text(2)]), 1, 2)


def test_a_models_log_probs_have_the_vocabulary_that_it_trains_on(megatron_ranks):
    megatron_ranks(2, scoring_after_a_step)
    megatron_ranks(1, scoring_before_a_step)


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def after_an_exception(place, new_step):
    core, model = gpt_in_ddp()
    new = partial(ForwardStep, vocab_size=VOCABULARY, num_microbatches=4, schedule="chunk", chunk_size=4)
    step = new()
    calls = []

    def in_the_second(*_):
        calls.append(None)
        return out_of_memory() if len(calls) == 2 else None

    batches = micro_batches(text(8))
    failing = map(lambda batch: in_the_second() or batch, batches) if place == "data" else iter(batches)  # noqa: C417
    hooks = {
        "forward": core.decoder.register_forward_hook,
        "backward": core.embedding.word_embeddings.weight.register_hook,
    }
    if place in hooks:
        hooks[place](in_the_second)
    with pytest.raises(torch.OutOfMemoryError):
        run_schedule(step, model, failing, 4, 2)
    step = new() if new_step else step
    for _ in range(2):
        reports = run_schedule(step, model, iter(batches), 4, 2)
    return result_of(core, step.objective, reports)


@pytest.mark.parametrize("place", ["data", "forward", "backward"])
@pytest.mark.parametrize("new_step", [False, True])
def test_the_step_after_a_caught_exception_is_exact(megatron_ranks, place, new_step):
    results = megatron_ranks(1, after_an_exception, place, new_step)
    assert_exact(results, lambda weights: dense_mean(weights, sequences_of(text(8))))


def uncounted(batch, steps=1):
    """``Objective`` without ``count``. The DP ranks take the micro-batches in turn."""
    core, model = gpt_in_ddp()
    objective = Objective(MaskedTokenLoss())
    ours = micro_batches(batch)[parallel_state.get_data_parallel_rank() :: 2]

    def forward_step(batches, model):
        with FusedHead(VOCABULARY).on(model):
            output = gpt_forward(model, part := next(batches))
        return output, partial(objective.loss_func, part, config=core.config)

    for _ in range(steps - 1):  # with other counts, and nothing but the optimizer to mark its end
        full = [part | {"loss_mask": torch.ones(2, LENGTH)} for part in ours]
        run_schedule(forward_step, model, iter(full), len(ours), 2)
        torch.optim.SGD(core.parameters(), lr=0).step()
    return result_of(core, objective, run_schedule(forward_step, model, iter(ours), len(ours), 2))


def uncounted_and_uneven():
    with pytest.raises(ValueError, match=r"Add trainer\.callbacks\+=distloss.* have equal counts"):
        uncounted(text(8))


def test_an_uncounted_step_is_exact_or_raises(megatron_ranks):
    megatron_ranks(2, uncounted_and_uneven)
    lengths = torch.tensor([1, 2, 9, 8, 16, 1, 3, 0])  # the ranks differ, and each pair of micro-batches has 20
    batch = text(8) | {"loss_mask": torch.arange(LENGTH) < lengths[:, None]}
    assert_exact(megatron_ranks(2, uncounted, batch, 2), lambda weights: dense_mean(weights, sequences_of(batch)))


def on_the_end_stages():
    return parallel_state.is_pipeline_first_stage() or parallel_state.is_pipeline_last_stage()


def without_data_in_the_middle(key, batch, **settings):
    """The earlier stages would wait for the last one's gradient, so nothing is trained."""
    _, model = gpt_in_ddp(pp=3, num_layers=3, **settings)
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=1)
    run = partial(run_schedule, step, model, iter([batch]) if on_the_end_stages() else None, 1, 1, forward_only=True)
    if not parallel_state.is_pipeline_last_stage():
        return run()
    with pytest.raises(ValueError, match=f"the batch has {key}, .* stage 1 has no data iterator"):
        run()


ROW = micro_batches(text(4), 1)[-1]
CAUSAL = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
EXPERTS = {"num_moe_experts": 4}


@pytest.mark.parametrize(
    ("key", "value", "settings"),
    [
        ("cu_seqlens", packed_text()[-1]["cu_seqlens"], {}),
        ("attention_mask", CAUSAL | (torch.arange(LENGTH) == 1), {}),
        ("padding_mask", torch.arange(LENGTH)[None] > 9, EXPERTS),
        ("routed_experts", torch.arange(2).expand(1, LENGTH, 3, 2), EXPERTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_middle_stage_would_miss_raises(megatron_ranks, key, value, settings):
    megatron_ranks(3, without_data_in_the_middle, key, ROW | {key: value}, **settings)


def test_a_middle_stage_needs_no_plain_batch(megatron_ranks):
    batches = [ROW | {"attention_mask": CAUSAL, "padding_mask": torch.zeros(1, LENGTH, dtype=torch.bool)}] * 3
    results = megatron_ranks(3, trained_on, batches, reads=on_the_end_stages, pp=3, num_layers=3)
    assert_exact(results[::-1], lambda weights: dense_mean(weights, sequences_of(ROW)))


def without_a_finaliser():
    core, model = gpt_in_ddp(pp=2)
    core.config.finalize_model_grads_func = None  # which is the config's default
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=4)
    reports = run_schedule(step, model, iter(micro_batches(text(8))), 4, 2)
    loss = step.objective.metrics(step.objective.reduce(reports))["loss"] if reports else None
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=loss)


def test_a_pipeline_needs_no_finaliser(megatron_ranks):
    results = megatron_ranks(2, without_a_finaliser)
    assert_exact(results[::-1], lambda weights: dense_mean(weights, sequences_of(text(8))))


def by_hand():
    core, model = gpt_in_ddp()
    for wrapped in (model, core):
        step = ForwardStep(num_microbatches=1)
        for batch in micro_batches(text(4)):
            output, loss_func = step(iter([batch]), wrapped)
            loss_func(output)[0].backward()
            model.finish_grad_sync()
            assert "set_is_first_microbatch" not in vars(wrapped)
            assert "finish_grad_sync" not in vars(model.bucket_groups[0])


def test_a_step_without_a_schedule_leaves_nothing_on_the_model(megatron_ranks):
    megatron_ranks(1, by_hand)
