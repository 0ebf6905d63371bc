"""``global_aux_loss``, and the balance losses that are taken over a whole step."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.megatron.harness import (
    LENGTH,
    RELEASE,
    VOCABULARY,
    gpt,
    gpt_in_ddp,
    micro_batches,
    run_schedule,
    since,
    start,
    text,
    trained_on,
    virtual_stages,
)

# isort: split
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from nemo_distloss.losses import MaskedTokenLoss
from nemo_distloss.megatron import ForwardStep, forward_backward, moe_metrics
from nemo_distloss.megatron.batch import gpt_forward
from tests import dense, dense_models
from tests.dense import assert_near
from tests.megatron.test_deepseek import ODD, PER_TOKEN, RECOMPUTE, cut, oddly_packed, selective
from tests.megatron.test_forward_backward import stepped
from tests.megatron.test_post_training import VARIABLE, split
from tests.parity import copies, errors, gradients, layout_id, whole

GLOBAL = {"num_moe_experts": 4, "moe_router_load_balancing_type": "global_aux_loss", "moe_aux_loss_coeff": 0.5}
EXACT = {"exact_balance": True}
WITH_Z = GLOBAL | {"moe_z_loss_coeff": 0.1, "build": partial(gpt, ours=EXACT)}
LENGTHS = [16, 5, 11, 9, 2, 16, 13, 7]


def padded():
    padding = torch.arange(LENGTH) >= torch.tensor(LENGTHS)[:, None]
    batch = text(8) | {"padding_mask": padding}
    return batch | {"loss_mask": batch["loss_mask"] & ~padding}


def replaying(layers=2):
    choices = torch.rand(8, LENGTH, layers, 4, generator=torch.Generator().manual_seed(1)).argsort(-1)[..., :2]
    return padded() | {"routed_experts": choices.masked_fill(padded()["padding_mask"][..., None, None], -1)}


def real_parts(batch):
    return [sequence for (sequence,) in cut(batch, [[0, length] for length in LENGTHS])]


def dense_pass(weights, sequences):
    """The mean token loss, and for each sequence its router logits and its choices, as [layers, positions, ...]."""
    total, found = 0, []
    for sequence in sequences:
        logits, choices = [], []

        def experts_of(number, p, hidden, sequence=sequence, logits=logits, choices=choices):
            x, (fc1, fc2) = hidden[0], (p[f"mlp.experts.experts.linear_fc{i}.weight"] for i in (1, 2))
            logits.append(x @ p["mlp.router.weight"].T)
            replayed = sequence.get("routed_experts")
            choices.append(logits[-1].topk(2).indices if replayed is None else replayed[0, :, number])
            outputs = torch.stack([dense_models.mlp(x, *expert) for expert in zip(fc1, fc2, strict=True)], 1)
            chosen = outputs[torch.arange(len(x))[:, None], choices[-1]]
            return (logits[-1].gather(1, choices[-1]).softmax(1)[..., None] * chosen).sum(1)

        scores = dense_models.llama(weights, sequence["tokens"], experts_of=experts_of)[0][..., :VOCABULARY]
        total += (dense.cross_entropy(scores, sequence["labels"], reduction="none") * sequence["loss_mask"]).sum()
        found.append((torch.stack(logits), torch.stack(choices)))
    return total / sum(sequence["loss_mask"].sum() for sequence in sequences), found


def pooled(found):
    """[layers, tokens, experts] logits, and [layers, experts] numbers of choices."""
    logits, choices = (torch.cat(part, 1) for part in zip(*found, strict=True))
    return logits, torch.nn.functional.one_hot(choices, 4).sum((1, 2)).double()


def balance(logits, counts):
    return 4 * (logits.softmax(-1).mean(1) * counts / (2 * logits.shape[1])).sum()


def assert_whole_step(results, sequences, z_weight=0.1):
    def objective(weights):
        loss, found = dense_pass(weights, sequences)
        logits, counts = pooled(found)
        return loss + 0.5 * balance(logits, counts) + z_weight * logits.logsumexp(-1).square().mean(1).sum()

    assert errors(results[::-1], objective)[1] < 1e-5


def two_steps(batches, **settings):
    """The second must not notice the first. The DP ranks take the micro-batches in turn."""
    core, model = gpt_in_ddp(**settings)
    ours = batches[parallel_state.get_data_parallel_rank() :: parallel_state.get_data_parallel_world_size()]
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=len(ours))
    passes = []
    core.decoder.register_forward_hook(lambda *_: passes.append(None))
    for each in ([batch | {"tokens": batch["tokens"] // 2} for batch in ours], ours):
        passes.clear()
        run_schedule(step, model, iter(each), len(ours), len(ours[0]["tokens"]))
        metrics = moe_metrics([model])
    found = {"weights": copies([core]), "grads": gradients([core]), "metrics": metrics}
    return SimpleNamespace(**found, loss=1, passes=len(passes) // len(ours))


def run(ranks, function, batches, layout, *args):
    size, settings, _ = split(layout)
    return ranks(size, function, batches, *args, **settings)


@pytest.mark.parametrize(
    "layout",
    [{}, {"dp": 2, "ep": 2}, {"cp": 2, **RECOMPUTE}, {"pp": 2}, {"dp": 2, "tp": 2, **PER_TOKEN}],
    ids=layout_id,
)
def test_global_aux_loss_takes_a_running_mean(megatron_ranks, layout):
    size = 2 * layout.get("dp", 1)

    def objective(weights):
        loss, found = dense_pass(weights, real_parts(padded()))
        pools = [pooled(found[first : first + size]) for first in range(0, 8, size)]
        for number, (logits, _) in enumerate(pools, start=1):
            by_tokens = "calculate_per_token_loss" in layout and RELEASE >= (0, 16)
            weight = logits.shape[1] / sum(LENGTHS) if by_tokens else 1 / len(pools)
            loss = loss + 0.5 * weight * balance(logits, sum(counts for _, counts in pools[:number]) / number)
        return loss

    results = run(megatron_ranks, two_steps, micro_batches(padded()), GLOBAL | layout)
    assert errors(results, objective)[1] < 1e-5
    assert results[0].passes == 1


@pytest.mark.parametrize("dp", [1, 2])
def test_the_running_mean_is_megatrons_whose_gradient_is_divided_by_dp(megatron_ranks, dp):
    megatrons = GLOBAL | {"moe_aux_loss_coeff": 0.5 * dp, "build": partial(gpt, ours=False)}
    ours, theirs = (
        whole(megatron_ranks(dp, two_steps, micro_batches(text(8)), **each), "grads") for each in (GLOBAL, megatrons)
    )
    for key, grad in theirs.items():
        assert_near(ours[key], grad)


@pytest.mark.parametrize(
    "layout",
    [
        {"moe_router_load_balancing_type": "aux_loss"},
        {"dp": 2, "ep": 2, **PER_TOKEN, **selective("moe")},
        {"cp": 2, **RECOMPUTE},
        {"tp": 2, "cp": 2, **PER_TOKEN},
        {"pp": 2, "dp": 2, **RECOMPUTE},
        {"pp": 2, "tp": 2, **VARIABLE},
        {"pp": 3, "num_layers": 3, **PER_TOKEN},
    ],
    ids=layout_id,
)
def test_exact_balance_is_one_process_on_the_whole_batch(megatron_ranks, layout):
    results = run(megatron_ranks, two_steps, micro_batches(padded()), WITH_Z | layout)
    assert_whole_step(results, real_parts(padded()))
    logits, counts = pooled(dense_pass(whole(results, "weights"), real_parts(padded()))[1])
    name = layout.get("moe_router_load_balancing_type", "global_aux_loss")
    assert_near(results[0].metrics[f"moe/{name}"], balance(logits, counts) / len(logits))
    assert_near(results[0].metrics["moe/z_loss"], logits.logsumexp(-1).square().mean())
    assert results[0].passes == 2


def test_a_step_of_one_micro_batch_does_not_run_ahead(megatron_ranks):
    results = run(megatron_ranks, two_steps, micro_batches(padded(), 4), WITH_Z | {"dp": 2, **PER_TOKEN})
    assert_whole_step(results, real_parts(padded()))
    assert results[0].passes == 1


def warmed_up(config, **options):
    config.moe_aux_loss_coeff = 0.0
    model = gpt(config, EXACT, **options)
    config.moe_aux_loss_coeff = 0.5
    return model


def test_the_coefficient_may_be_set_later(megatron_ranks):
    results = run(megatron_ranks, two_steps, micro_batches(padded()), GLOBAL | {"build": warmed_up})
    assert_whole_step(results, real_parts(padded()), 0)


def test_sequences_that_cp_pads(megatron_ranks):
    results = run(megatron_ranks, two_steps, micro_batches(oddly_packed()), WITH_Z | {"cp": 2, **PER_TOKEN})
    assert_whole_step(results, [sequence for row in cut(text(4), ODD) for sequence in row])


@pytest.mark.parametrize(
    ("layout", "z_weight"),
    [(GLOBAL | {"dp": 2, "ep": 2}, 0), (GLOBAL | {"pp": 2, "cp": 2, **PER_TOKEN}, 0), (WITH_Z | {"tp": 2}, 0.1)],
    ids=["dp", "pp cp", "tp exact"],
)
def test_a_replay_is_counted_in_the_batch(megatron_ranks, layout, z_weight):
    results = run(megatron_ranks, two_steps, micro_batches(replaying()), layout)
    assert_whole_step(results, real_parts(replaying()), z_weight)
    assert results[0].passes == 1


@pytest.mark.parametrize(
    ("rows", "layout", "max_tokens"),
    [
        (padded(), {"dp": 2, "moe_router_load_balancing_type": "aux_loss"}, 24),
        (padded(), {"pp": 2, "cp": 2, **PER_TOKEN, **VARIABLE}, 32),
        (padded(), {"dp": 3}, None),  # whose ranks have 3, 3 and 2 micro-batches
        (replaying(), {"dp": 2, "cp": 2, **PER_TOKEN}, 32),
    ],
    ids=["dp", "pp cp", "uneven", "replay"],
)
def test_forward_backward(megatron_ranks, rows, layout, max_tokens):
    options = MaskedTokenLoss(), {"max_tokens": max_tokens}, 2
    assert_whole_step(run(megatron_ranks, stepped, micro_batches(rows, 1), WITH_Z | layout, *options), real_parts(rows))


def test_the_pass_ahead_has_the_steps_dropout_and_jitter(megatron_ranks):
    settings = WITH_Z | {"hidden_dropout": 0.3, "moe_input_jitter_eps": 0.3}
    ((ahead, trained),) = megatron_ranks(1, loads_in_both_passes, **settings)
    assert torch.equal(ahead, trained)


def loads_in_both_passes(**settings):
    core, model = gpt_in_ddp(**settings)
    loads = {False: [], True: []}
    router = core.decoder.layers[-1].mlp.layer.router
    router.register_forward_hook(lambda _, __, routing: loads[torch.is_grad_enabled()].append(routing.choices))
    run_schedule(ForwardStep(num_microbatches=4), model, iter(micro_batches(text(8))), 4, 2)
    return [torch.stack(each) for each in loads.values()]


@since(21)
@pytest.mark.parametrize(
    "rows", [text(8), text(8) | {"routed_experts": replaying()["routed_experts"].clamp(min=0)}], ids=["", "replay"]
)
@pytest.mark.parametrize("repeated", [False, True])
def test_the_experts_of_mtp_layers(megatron_ranks, rows, repeated):
    settings = WITH_Z | {"mtp_num_layers": 2, "mtp_use_repeated_layer": repeated}
    alone, apart = (
        whole(megatron_ranks(ranks, trained_on, micro_batches(rows, size), **settings), "grads")
        for ranks, size in ((1, 8), (2, 1))
    )
    for key, grad in alone.items():
        assert_near(apart[key], grad, 1e-4)


def in_virtual_stages():
    chunks = virtual_stages(EXACT, **GLOBAL, finalize_model_grads_func=finalize_model_grads)
    models = [DistributedDataParallel(chunk.config, DistributedDataParallelConfig(), chunk) for chunk in chunks]
    results = []
    forward_backward(models, micro_batches(padded()), MaskedTokenLoss(), vocab_size=VOCABULARY)
    results.append(SimpleNamespace(weights=copies(chunks), grads=gradients(chunks), loss=1))
    for model in models:
        model.zero_grad_buffer()
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=4)
    iterators = [iter(micro_batches(replaying(4))) for _ in models]
    sizes = {"num_microbatches": 4, "seq_length": LENGTH, "micro_batch_size": 2}
    get_forward_backward_func()(forward_step_func=step, data_iterator=iterators, model=models, **sizes)
    results.append(SimpleNamespace(weights=copies(chunks), grads=gradients(chunks), loss=1))
    with pytest.raises(ValueError, match="ForwardStep cannot do with virtual pipeline stages"):
        step(iter(micro_batches(padded())), models[0])
    return results


def test_virtual_stages(megatron_ranks):
    ahead, replayed = zip(*megatron_ranks(2, in_virtual_stages), strict=True)
    assert_whole_step(ahead, real_parts(padded()), 0)
    assert_whole_step(replayed, real_parts(replaying(4)), 0)


def with_a_dense_stage(dense_stage):
    def build(config, **options):
        model = gpt(config, EXACT, **options)
        if parallel_state.get_pipeline_model_parallel_rank() == dense_stage:
            model.decoder.layers[0].mlp = Nothing()
        return model

    return build


class Nothing(torch.nn.Module):
    def forward(self, hidden, **_):
        return hidden * 0, None


def beside_a_dense_stage(dense_stage, size, in_one_call):
    core, model = gpt_in_ddp(**GLOBAL, pp=2, build=with_a_dense_stage(dense_stage))
    batches = micro_batches(text(8), size)
    if in_one_call:
        forward_backward(model, batches, MaskedTokenLoss())
    else:
        run_schedule(ForwardStep(num_microbatches=len(batches)), model, iter(batches), len(batches), size)
    return torch.cat([parameter.main_grad.flatten() for parameter in core.parameters()])


@pytest.mark.parametrize(("dense_stage", "in_one_call"), [(0, True), (1, False)])
def test_a_stage_without_experts_runs_ahead_too(megatron_ranks, dense_stage, in_one_call):
    alone, apart = (megatron_ranks(2, beside_a_dense_stage, dense_stage, size, in_one_call) for size in (8, 2))
    assert_near(torch.cat(apart), torch.cat(alone))


def after_a_dense_first_stage():
    _, model = gpt_in_ddp(**GLOBAL, pp=2, build=with_a_dense_stage(0))
    call = partial(ForwardStep(num_microbatches=4), iter(micro_batches(text(8))), model)
    if not parallel_state.get_pipeline_model_parallel_rank():
        call()
        return
    with pytest.raises(ValueError, match="needs an MoE layer on the first pipeline stage"):
        call()


def refusals():
    with pytest.raises(ValueError, match="leave balance_over_dp out"):
        gpt(start(**GLOBAL), EXACT | {"balance_over_dp": True})
    with pytest.raises(ValueError, match="moe_router_load_balancing_type is 'seq_aux_loss'"):
        gpt(start(**GLOBAL | {"moe_router_load_balancing_type": "seq_aux_loss"}), EXACT)
    model = gpt(start(**GLOBAL), EXACT)
    forward_backward(model, micro_batches(padded()), MaskedTokenLoss())
    with pytest.raises(ValueError, match="exact_balance needs the experts' load in the whole step"):
        gpt_forward(model, text(2))
    model = gpt(start(**GLOBAL))
    with pytest.raises(ValueError, match="global_aux_loss with routed_experts needs the experts' load"):
        gpt_forward(model, replaying())
    with pytest.raises(ValueError, match="must have routed_experts, or none, got 1 of 2"):
        forward_backward(model, [padded(), replaying()], MaskedTokenLoss())

    def forward(model, batch):
        return gpt_forward(model, {**batch, "routed_experts": None})

    with pytest.raises(ValueError, match="must pass routed_experts on"):
        forward_backward(model, [replaying()], MaskedTokenLoss(), forward=forward)


def with_unequal_ranks_and_a_tuple():
    model = gpt(start(**GLOBAL))
    batches = micro_batches(text(4))[: 1 + parallel_state.get_data_parallel_rank()]
    with pytest.raises(ValueError, match="needs equally many micro-batches on all DP ranks"):
        forward_backward(model, batches, MaskedTokenLoss())
    _, model = gpt_in_ddp(**GLOBAL, pp=2)
    if not parallel_state.get_pipeline_model_parallel_rank():
        with pytest.raises(TypeError, match="get_batch must return a dict on every pipeline stage"):
            ForwardStep(num_microbatches=1, get_batch=next)(iter([(1, 2)]), model)


def test_refusals(megatron_ranks):
    megatron_ranks(2, with_unequal_ranks_and_a_tuple)
    megatron_ranks(1, refusals)
    megatron_ranks(2, after_a_dense_first_stage)
