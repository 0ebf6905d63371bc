"""``forward_backward`` gives the dense gradient of the whole step, however much of it is left out."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

from nemo_distloss.losses import (
    DistillationLoss,
    Field,
    HeadUse,
    Loss,
    MaskedTokenLoss,
    PolicyLoss,
    PreferenceLoss,
    sequence_sums,
)
from nemo_distloss.megatron import forward_backward, model_log_probs
from nemo_distloss.megatron.batch.balance import share_out
from nemo_distloss.megatron.weights import initialise
from tests import dense, dense_models
from tests.dense import assert_near
from tests.megatron.harness import (
    LENGTH,
    VOCABULARY,
    gpt,
    gpt_in_ddp,
    micro_batches,
    packed_text,
    since,
    start,
    text,
    virtual_stages,
)
from tests.megatron.test_post_training import TEACHER_WEIGHT, VARIABLE, logits_of, split
from tests.own_losses import Spread, dense_spread
from tests.parity import assert_exact, copies, gradients, layout_id, whole
from tests.schedules import SCHEDULES

ENDS = [5, 16, 9, 3, 12, 7, 16, 4, 10, 6, 13, 8]
ADVANTAGES = [0, 0, 1.5, -1, 0, 0, 0, 0, 0.5, -2, 0, 1]
LAYOUTS = [
    {"dp": 2},
    {"tp": 2, "cp": 2},
    {"tp": 2, "pp": 2, "tied": True, "calculate_per_token_loss": True},
    {"pp": 2, "cp": 2, **VARIABLE},
    {"dp": 2, "cp": 2, "calculate_per_token_loss": True},
    {"dp": 3},
]


def rollouts():
    """Each row has a prompt, an answer with a gap in it, and padding."""
    draw, places, ends = torch.Generator().manual_seed(4), torch.arange(LENGTH), torch.tensor(ENDS)[:, None]
    rows = text(len(ENDS)) | {"loss_mask": (places >= ends // 3) & (places < ends) & (places != ends - 2)}
    rows["old_log_probs"], rows["ref_log_probs"] = torch.randn(2, len(ENDS), LENGTH, generator=draw) * 0.3 - 3.8
    return rows | {"advantages": torch.tensor(ADVANTAGES)}


def models(wrapped=True, **settings):
    if wrapped:
        core, model = gpt_in_ddp(**settings)
        core.config.finalize_model_grads_func = core.config.no_sync_func = None
        return core, model
    tied = settings.pop("tied", False)
    core = gpt(start(**settings), tied=tied).to(torch.cuda.current_device())
    initialise(core, 1, VOCABULARY)
    return core, core


def this_replicas(batches):
    """Neighbours stay together, so the ranks have very different shares of what runs."""
    each = -(-len(batches) // parallel_state.get_data_parallel_world_size())
    return batches[parallel_state.get_data_parallel_rank() * each :][:each]


def stepped(batches, loss, options=None, calls=1, **settings):
    core, model = models(**settings)
    lengths = []
    core.decoder.register_forward_hook(lambda _, __, output: lengths.append(len(output)))
    for _ in range(calls):
        metrics = forward_backward(model, this_replicas(batches), loss, vocab_size=VOCABULARY, **options or {})
    for parameter in core.parameters():
        parameter.main_grad = (parameter.grad if model is core else parameter.main_grad) / calls
    found = {"weights": copies([core]), "grads": gradients([core]), "lengths": lengths}
    return SimpleNamespace(**found, loss=metrics["loss"], metrics=metrics)


def dense_policy(rows, kind="ppo", average="token", kl_weight=0):
    def plain(weights):
        logits = logits_of(weights, rows)
        if "support_ids" in rows:
            log_probs = dense.over_support(logits, rows["labels"], rows["support_ids"])[0]
        else:
            log_probs = dense.log_probs_and_entropy(logits, rows["labels"])[0]
        losses = dense.policy_losses(
            log_probs, rows["old_log_probs"], rows["advantages"][:, None], rows["loss_mask"], kind
        )
        return dense.average(
            losses + kl_weight * dense.kl_estimates(log_probs, rows["ref_log_probs"]), rows["loss_mask"], average
        )

    return plain


@pytest.mark.parametrize("max_tokens", [24, None])
@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_two_calls_add_up_the_whole_steps_gradient(megatron_ranks, layout, wrapped, max_tokens):
    size, settings, _ = split(layout)
    options = {"max_tokens": max_tokens, **SCHEDULES["chunk"]}
    loss = PolicyLoss(average="sequence")
    results = megatron_ranks(size, stepped, micro_batches(rollouts()), loss, options, 2, wrapped=wrapped, **settings)
    assert_exact(results, dense_policy(rollouts(), average="sequence"))
    assert all(result.metrics == results[0].metrics for result in results)
    if max_tokens:
        assert results[0].metrics["skipped_sequences"] == pytest.approx(7 / 12)
        assert results[0].metrics["skipped_tokens"] == pytest.approx(1 - 36 / (12 * LENGTH))
        assert len({len(result.lengths) for result in results}) == 1


def test_only_what_has_a_gradient_runs_evenly_and_the_reports_cover_that(megatron_ranks):
    rows = rollouts()
    results = megatron_ranks(2, stepped, micro_batches(rows), PolicyLoss(), {"max_tokens": 20})
    assert [result.lengths for result in results] == [[18], [18]]
    entropy = dense.log_probs_and_entropy(logits_of(whole(results, "weights"), rows), rows["labels"])[1]
    assert_near(results[0].metrics["entropy"], entropy[rows["loss_mask"] & (rows["advantages"] != 0)[:, None]].mean())


@pytest.mark.parametrize("layout", LAYOUTS[:4], ids=layout_id)
@pytest.mark.parametrize("options", [{"kind": "dppo"}, {"kind": "gspo"}, {"kl_weight": 0.3}], ids=str)
def test_a_support_and_a_kl(megatron_ranks, layout, options):
    size, settings, _ = split(layout)
    rows = rollouts() | {"support_ids": torch.randint(VOCABULARY, (12, LENGTH, 4))}
    rows["old_log_probs"] += 2.2
    rows["support_ids"][:2, :, 3] = -1
    batches = micro_batches(rows)
    batches[0]["support_ids"] = batches[0]["support_ids"][..., :3]
    results = megatron_ranks(size, stepped, batches, PolicyLoss(**options), {"max_tokens": 32}, **settings)
    assert_exact(results, dense_policy(rows, **options))
    assert results[0].metrics["skipped_sequences"] == pytest.approx(0 if "kl_weight" in options else 7 / 12)


def packed(rows):
    """Three sequences to a micro-batch, without their padding. Some have their advantages for each token."""
    batches = []
    for first, last in pairwise(range(0, 13, 3)):
        ends = torch.tensor(ENDS[first:last])
        is_real = torch.arange(LENGTH) < ends[:, None]
        batch = {key: value[first:last][is_real][None] for key, value in rows.items() if value.dim() > 1}
        advantages = rows["advantages"][first:last]
        batch["advantages"] = advantages.repeat_interleave(ends)[None] if first % 2 else advantages
        batches.append(batch | {"cu_seqlens": F.pad(ends.cumsum(0), (1, 0))[None].int(), "prompts": ["a", "b", "c"]})
    return batches


@pytest.mark.parametrize("layout", [{"dp": 3}, {"tp": 2, "cp": 2}], ids=layout_id)
def test_packed_micro_batches_and_a_rank_without_any(megatron_ranks, layout):
    size, settings, _ = split(layout)
    results = megatron_ranks(size, stepped, packed(rollouts()), PolicyLoss(), {"max_tokens": 16}, **settings)
    assert_exact(results, dense_policy(rollouts()))


@pytest.mark.parametrize("layout", [{"dp": 2}, LAYOUTS[2]], ids=layout_id)
def test_a_step_with_nothing_left_has_a_zero_gradient(megatron_ranks, layout):
    size, settings, _ = split(layout)
    batches = micro_batches(rollouts() | {"advantages": torch.zeros(12)})
    for result in megatron_ranks(size, stepped, batches, PolicyLoss(), {"max_tokens": 4}, **settings):
        assert result.metrics == {"policy_loss": 0, "loss": 0, "skipped_tokens": 1, "skipped_sequences": 1}
        assert not any(piece.data.any() for piece in result.grads)


def test_a_skipped_rollout_still_counts(megatron_ranks):
    rows = text(2) | {"loss_mask": torch.arange(LENGTH) < torch.tensor([[1], [3]]), "advantages": torch.tensor([2, 0])}
    (result,) = megatron_ranks(1, stepped, [rows], PolicyLoss(), {"max_tokens": 1})
    assert (result.loss, result.lengths) == (pytest.approx(-0.5), [1])


def test_rejected_sequences_do_not_run(megatron_ranks):
    rows = rollouts()
    rows["rollout_log_probs"] = rows["old_log_probs"] - (torch.arange(12) == 2)[:, None].float()
    loss = PolicyLoss(rollout_correction="mask", rollout_level="sequence")
    results = megatron_ranks(2, stepped, micro_batches(rows), loss, {"max_tokens": 32}, cp=2)
    assert_exact(results, dense_policy(rows | {"advantages": rows["advantages"] * (torch.arange(12) != 2)}))
    assert results[0].metrics["skipped_sequences"] == pytest.approx(8 / 12)


@pytest.mark.parametrize("layout", [{"dp": 2, "cp": 2}, {"pp": 2}], ids=layout_id)
def test_pairs_stay_together(megatron_ranks, layout):
    size, settings, _ = split(layout)
    rows = rollouts()
    rows["loss_mask"][3] = False
    rows["ref_log_probs"] = (rows["ref_log_probs"] * rows["loss_mask"]).sum(1)

    def plain(weights):
        log_probs = dense.log_probs_and_entropy(logits_of(weights, rows), rows["labels"])[0]
        chosen, rejected = ((log_probs * rows["loss_mask"]).sum(1) - rows["ref_log_probs"]).view(-1, 2).T
        return -F.logsigmoid(0.1 * (chosen - rejected))[[0, 2, 3, 4, 5]].mean()

    results = megatron_ranks(size, stepped, micro_batches(rows), PreferenceLoss(), {"max_tokens": 32}, **settings)
    assert_exact(results, plain)
    assert results[0].metrics["skipped_sequences"] == pytest.approx(2 / 12)


def test_a_teachers_hidden_states_follow_their_tokens(megatron_ranks):
    rows = rollouts() | {"teacher_hidden": torch.randn(12, LENGTH, 6)}
    teacher = (rows["teacher_hidden"] @ TEACHER_WEIGHT.T).double()
    loss = DistillationLoss(teacher_weight=TEACHER_WEIGHT)
    results = megatron_ranks(4, stepped, micro_batches(rows), loss, {"max_tokens": 20}, tp=2)
    assert_exact(results, lambda weights: dense.divergence(logits_of(weights, rows), teacher, mask=rows["loss_mask"]))


class Scaled(Loss):
    """It declares no ``head_use``, so all its tokens run."""

    batch_fields = {"bonus": Field("token"), "scale": Field("sequence"), "shift": Field("batch")}  # noqa: RUF012

    def counts(self, batch):
        return {"scaled": (sequence_sums(batch["loss_mask"], batch) > 0).sum()}

    def terms(self, batch, output):
        values = output.token_log_probs(batch["labels"]).log_probs * batch["bonus"] * batch["loss_mask"]
        return {"scaled": (sequence_sums(values, batch) * (batch["scale"] + batch["shift"])).sum()}


def test_a_loss_of_ones_own(megatron_ranks):
    rows = rollouts() | {"bonus": torch.rand(12, LENGTH), "scale": torch.rand(12)}
    batches = [batch | {"shift": torch.tensor(2.0)} for batch in micro_batches(rows)]

    def plain(weights):
        log_probs = dense.log_probs_and_entropy(logits_of(weights, rows), rows["labels"])[0]
        return ((log_probs * rows["bonus"] * rows["loss_mask"]).sum(1) * (rows["scale"] + 2)).mean()

    results = megatron_ranks(4, stepped, batches, Scaled(), {"max_tokens": 50}, cp=2)
    assert_exact(results, plain)
    assert results[0].metrics["skipped_tokens"] == 0


EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 8, "moe_aux_loss_coeff": 0.0}


@pytest.mark.parametrize(
    "layout",
    [{"dp": 2, "ep": 2}, {"tp": 2, "cp": 2, "calculate_per_token_loss": True}, {"dp": 2, "ep": 2, "wrapped": False}],
    ids=layout_id,
)
@pytest.mark.parametrize("z_weight", [0.5, None])
def test_an_moe_runs_what_its_statistics_need(megatron_ranks, layout, z_weight):
    size, settings, _ = split(layout)
    rows = rollouts() | {"padding_mask": torch.arange(LENGTH) >= torch.tensor(ENDS)[:, None] + 1}
    settings |= EXPERTS | {"moe_z_loss_coeff": z_weight}
    results = megatron_ranks(size, stepped, micro_batches(rows), PolicyLoss(), {"max_tokens": 32}, **settings)

    def plain(weights):
        z_loss = sum(z for _, z in dense_models.llama(weights, rows["tokens"], real=~rows["padding_mask"])[1])
        return dense_policy(rows)(weights) + (z_weight or 0) * (z_loss - z_loss.detach())

    assert_exact(results, plain)
    kept = (~rows["padding_mask"]).sum().item() if z_weight else 36
    assert results[0].metrics["skipped_tokens"] == pytest.approx(1 - kept / (12 * LENGTH))


@pytest.mark.parametrize(
    ("settings", "max_tokens"),
    [
        ({"moe_router_load_balancing_type": "seq_aux_loss"}, 48),
        ({"moe_router_load_balancing_type": "seq_aux_loss", "calculate_per_token_loss": True}, 80),
        ({"moe_router_load_balancing_type": "aux_loss"}, 200),
    ],
    ids=str,
)
def test_a_balance_loss_is_that_of_the_whole_step(megatron_ranks, settings, max_tokens):
    """``aux_loss`` belongs to a micro-batch, so that holds only if there is one."""
    settings = EXPERTS | settings | {"moe_aux_loss_coeff": 0.5}
    rows = rollouts() | {"padding_mask": torch.arange(LENGTH) >= torch.tensor(ENDS)[:, None]}
    cut, given = (
        whole(megatron_ranks(1, stepped, [rows], PolicyLoss(), {"max_tokens": each}, **settings), "grads")
        for each in (max_tokens, None)
    )
    for key, grad in given.items():
        assert_near(cut[key], grad)


@since(16)
@pytest.mark.parametrize("mtp_weight", [0.4, 0.0])
def test_mtp_with_a_weight_needs_every_scored_token(megatron_ranks, mtp_weight):
    loss, settings = PolicyLoss(mtp_weight=mtp_weight), {"mtp_num_layers": 1}
    cut, given = (
        megatron_ranks(2, stepped, micro_batches(rollouts()), loss, {"max_tokens": each}, **settings)
        for each in (24, None)
    )
    assert cut[0].loss == pytest.approx(given[0].loss)
    assert cut[0].metrics["skipped_sequences"] == pytest.approx(0 if mtp_weight else 7 / 12)
    for key, grad in whole(given, "grads").items():
        assert_near(whole(cut, "grads")[key], grad)


def in_virtual_stages(batches):
    chunks = virtual_stages()
    metrics = forward_backward(chunks, batches, PolicyLoss(), max_tokens=16, vocab_size=VOCABULARY)
    for parameter in torch.nn.ModuleList(chunks).parameters():
        parameter.main_grad = parameter.grad
    return SimpleNamespace(weights=copies(chunks), grads=gradients(chunks), loss=metrics["loss"])


def test_virtual_stages(megatron_ranks):
    assert_exact(megatron_ranks(2, in_virtual_stages, micro_batches(rollouts())), dense_policy(rollouts()))


def test_overlapped_reduction(megatron_ranks):
    options = {"max_tokens": 12}, 2
    results = megatron_ranks(
        2, stepped, micro_batches(rollouts()), PolicyLoss(), *options, ddp={"overlap_grad_reduce": True}
    )
    assert_exact(results, dense_policy(rollouts()))


def after_a_step_without_a_gradient(batches):
    core, model = models(ddp={"overlap_grad_reduce": True})
    for scale in (0, 1):
        ours = [batch | {"advantages": scale * batch["advantages"]} for batch in this_replicas(batches)]
        metrics = forward_backward(model, ours, PolicyLoss(), vocab_size=VOCABULARY)
    with pytest.raises(ValueError, match="give forward_backward that wrapper"):
        forward_backward(core, ours, PolicyLoss())
    return SimpleNamespace(weights=copies([core]), grads=gradients([core]), loss=metrics["loss"])


def test_ddp_reduces_again_after_a_step_without_a_gradient(megatron_ranks):
    results = megatron_ranks(2, after_a_step_without_a_gradient, micro_batches(rollouts()))
    assert_exact(results, dense_policy(rollouts()))


class Rewarded(Loss):
    batch_fields = {"rewards": Field("token")}  # noqa: RUF012
    head_use = HeadUse()

    def counts(self, batch):
        return {"rewarded": batch["loss_mask"].sum()}

    def terms(self, batch, output):
        log_probs = output.token_log_probs(batch["labels"].masked_fill(~batch["loss_mask"], -100)).log_probs
        return {"rewarded": -(sequence_sums(log_probs, batch) * sequence_sums(batch["rewards"], batch)).sum()}


def test_a_reward_on_a_masked_last_token_is_kept_and_harmless_extras_are_taken(megatron_ranks):
    ends = torch.tensor(ENDS)[:, None]
    rows = rollouts() | {"rewards": torch.rand(12, 1) * (torch.arange(LENGTH) == ends.clamp(max=LENGTH - 1))}
    rows["attention_mask"] = (torch.arange(LENGTH) <= ends).long()

    def plain(weights):
        log_probs = dense.log_probs_and_entropy(logits_of(weights, rows), rows["labels"])[0]
        return -(log_probs * rows["rewards"].sum(1, keepdim=True))[rows["loss_mask"]].mean()

    batches = [{key: value[:0] for key, value in rows.items()}, rows]
    results = megatron_ranks(1, stepped, batches, Rewarded(), {"max_tokens": 50})
    assert_exact(results, plain)
    assert results[0].metrics["skipped_tokens"] == pytest.approx(1 - (sum(ENDS) + 10) / (12 * LENGTH))


def with_megatrons_experts():
    settings = EXPERTS | {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.1}
    with pytest.raises(ValueError, match="seq_aux_loss would take a packed row for one sequence"):
        forward_backward(gpt(start(**settings), ours=False), [rollouts()], PolicyLoss(), max_tokens=32)


def test_megatrons_own_seq_aux_loss_is_refused(megatron_ranks):
    megatron_ranks(1, with_megatrons_experts)


@since(16)
def test_a_row_that_the_cut_leaves_alone_keeps_the_z_loss_of_its_mtp_layer(megatron_ranks):
    settings = EXPERTS | {"moe_z_loss_coeff": 0.5, "mtp_num_layers": 1}
    cut, given = (
        whole(
            megatron_ranks(1, stepped, packed_text()[3:], MaskedTokenLoss(), {"max_tokens": each}, **settings), "grads"
        )
        for each in (16, None)
    )
    for key, grad in given.items():
        assert_near(cut[key], grad)


def test_a_loss_that_looks_ahead_under_pp(megatron_ranks):
    rows = text(8)
    results = megatron_ranks(4, stepped, micro_batches(rows), Spread(), pp=2)
    assert_exact(results, lambda weights: dense_spread(logits_of(weights, rows), rows))


def log_probs_with_max_tokens(batches, **settings):
    core, model = gpt_in_ddp(**settings)
    found = model_log_probs(model, iter(this_replicas(batches)), max_tokens=24, vocab_size=VOCABULARY)
    return SimpleNamespace(weights=copies([core]), found=found, rows=this_replicas(batches))


@pytest.mark.parametrize("layout", LAYOUTS[:5], ids=layout_id)
@pytest.mark.parametrize("has_support", [False, True])
def test_log_probs_come_back_to_where_they_were_asked_for(megatron_ranks, layout, has_support):
    size, settings, _ = split(layout)
    support = (
        torch.randint(VOCABULARY, (12, LENGTH, 3)) if has_support else torch.arange(VOCABULARY).expand(12, LENGTH, -1)
    )
    rows = rollouts() | ({"support_ids": support} if has_support else {}) | {"expected_support": support}
    rows["loss_mask"][1] = False
    results = megatron_ranks(size, log_probs_with_max_tokens, micro_batches(rows), **settings)
    weights = whole(results, "weights")
    for result in results:
        for found, batch in zip(result.found, result.rows, strict=True):
            expected = dense.over_support(logits_of(weights, batch), batch["labels"], batch["expected_support"])[0]
            assert_near(found, expected * batch["loss_mask"])


class ByRow(MaskedTokenLoss):
    def counts(self, batch):
        return super().counts(batch) | {"lm_loss": len(batch["labels"])}


class UndeclaredPairs(PreferenceLoss):
    sequences_per_example = 1


def with_bad_input():
    core, _ = models(wrapped=False)
    rows, policy = rollouts(), PolicyLoss()
    documents = torch.ones(LENGTH, LENGTH).tril().bool() & (torch.arange(LENGTH) > 0)
    local = GPTModel(core.config, get_gpt_layer_local_spec(normalization="RMSNorm"), 48, LENGTH)
    without_old = {key: value for key, value in rows.items() if key != "old_log_probs"}
    for model, batches, loss, problem in [
        (local, [rows], policy, "its attention, DotProductAttention, cannot take packed rows"),
        (core, [rows], MaskedTokenLoss(), "max_tokens must be at least 16 for the step's longest example, got 15"),
        (core, [], policy, "got none"),
        (core, [rows, without_old], policy, "'old_log_probs' must be in every micro-batch"),
        (core, [rows | {"attention_mask": ~documents[None, None]}], policy, "no attention_mask but a causal one"),
        (core, [rows | {"advantages": torch.ones(5)}], policy, "'advantages' must have a value for each of 12"),
        (core, [rows], ByRow(), "max_tokens would change ByRow"),
        (core, [rows | {"ref_log_probs": torch.zeros(12)}], UndeclaredPairs(), "whole pairs"),
        (core, [rows], Spread(), "runs each step twice"),
    ]:
        with pytest.raises(ValueError, match=problem):
            forward_backward(model, batches, loss, max_tokens=15)
    assert all(parameter.grad is None for parameter in core.parameters())


def test_bad_input(megatron_ranks):
    megatron_ranks(1, with_bad_input)


@pytest.mark.parametrize("seed", range(30))
def test_examples_are_shared_out_evenly_in_few_micro_batches(seed):
    draw = random.Random(seed)
    ranks, capacity, multiple = draw.choice([1, 2, 8]), draw.choice([400, 1000, 4000]), draw.choice([1, 1, 2])
    sizes = [draw.randint(100, 400) for _ in range(ranks * draw.randint(4, 40))]
    plan = share_out(sizes, ranks, capacity, multiple)
    assert sorted(example for bins in plan for each in bins for example in each) == list(range(len(sizes)))
    loads = [[sum(sizes[example] for example in each) for each in bins] for bins in plan]
    (count,) = {len(each) for each in loads}
    assert max(map(max, loads)) <= capacity
    assert max(map(sum, loads)) <= 1.1 * sum(sizes) / ranks
    assert count % multiple == 0
    assert count <= multiple + sum(sizes) / ranks / capacity * (1.5 if capacity == 400 else 1.05)
