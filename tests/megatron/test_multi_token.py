"""Multi-token prediction: each depth is a term with its own count."""

import random
from itertools import accumulate, pairwise

import pytest
import torch

from tests.megatron.harness import (
    BOUNDARIES,
    RELEASE,
    VOCABULARY,
    dense_mean,
    gpt_in_ddp,
    micro_batches,
    packed_text,
    run_schedule,
    sequences_of,
    since,
    text,
    trained_on,
)

# isort: split
from nemo_distloss.losses import DistillationLoss, PolicyLoss, PreferenceLoss
from nemo_distloss.losses.tokens.multi_token import later_targets
from nemo_distloss.megatron import ForwardStep, FusedHead, Objective
from tests import dense, dense_models
from tests.parity import assert_exact, layout_id, whole
from tests.schedules import SCHEDULES

MTP = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.6}
NEEDS_NO_METADATA = pytest.mark.skipif(RELEASE == (0, 16), reason="a later stage cannot list its weights there")


def mtp_means(weights, sequences):
    """Each depth's mean loss, acceptance rate and count."""
    totals = torch.zeros(2, 3, dtype=torch.float64)
    for sequence in sequences:
        for depth, logits in enumerate(dense_models.multi_token_logits(weights, sequence["tokens"], 2)):
            labels, mask = (sequence[key][:, depth + 1 :] for key in ("labels", "loss_mask"))
            logits = logits[..., :VOCABULARY]
            losses = dense.cross_entropy(logits, labels, reduction="none")
            totals[depth] += torch.stack([losses, 100.0 * (logits.argmax(-1) == labels), 1 + 0 * losses])[:, mask].sum(
                1
            )
    return totals[:, 0] / totals[:, 2].detach(), totals[:, 1] / totals[:, 2], totals[:, 2].detach()


def assert_matches(results, sequences):
    assert_exact(results, lambda w: dense_mean(w, sequences) + 0.3 * mtp_means(w, sequences)[0].sum())
    losses, rates, _ = mtp_means(whole(results, "weights"), sequences)
    for depth in (1, 2):
        assert results[0].metrics[f"mtp_{depth}_loss"] == pytest.approx(losses[depth - 1].item(), 1e-5)
        assert results[0].metrics[f"mtp_{depth}_acceptance_rate"] == pytest.approx(rates[depth - 1].item(), 1e-5)


@pytest.mark.parametrize(
    ("layout", "step"),
    [
        ({"ddp": {"overlap_grad_reduce": True}}, SCHEDULES["chunk"]),
        ({"tp": 2, "tied": True}, SCHEDULES["chunk"]),
        ({"tp": 2}, {"fused_head": False}),
        ({"cp": 2}, SCHEDULES["keep"]),
        ({"cp": 2, "calculate_per_token_loss": True}, SCHEDULES["chunk"]),
        pytest.param({"pp": 2}, SCHEDULES["recompute"], marks=NEEDS_NO_METADATA),
    ],
    ids=layout_id,
)
def test_the_gradient_is_exact(megatron_ranks, layout, step):
    results = megatron_ranks(2, trained_on, micro_batches(text(8)), step=step, **MTP, **layout)[::-1]
    assert_matches(results, sequences_of(text(8)))


def test_advantages_of_0_give_no_gradient(megatron_ranks):
    batches = micro_batches(text(8) | {"advantages": torch.zeros(8)})
    results = megatron_ranks(2, trained_on, batches, PolicyLoss(), ddp={"overlap_grad_reduce": True}, **MTP)
    assert not any(grad.any() for grad in whole(results, "grads").values())
    assert results[0].loss == 0


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (PolicyLoss, {"advantages": torch.linspace(-1, 1, 8)}),
        (PreferenceLoss, {"ref_log_probs": -torch.arange(8.0)}),
        (DistillationLoss, {"teacher_logits": torch.arange(8 * 16 * VOCABULARY).view(8, 16, -1).sin()}),
    ],
    ids=["policy", "preference", "distillation"],
)
def test_only_an_alignment_losss_own_option_trains_the_depths(megatron_ranks, kind, fields):
    plain, asked = (
        megatron_ranks(1, trained_on, micro_batches(text(8) | fields), loss, **MTP)
        for loss in (kind(), kind(mtp_weight=0.2))
    )
    before = whole(plain, "grads")
    assert not any(grad.any() for key, grad in before.items() if key.startswith("mtp."))
    weights = {key: dense.leaf(value) for key, value in whole(asked, "weights").items()}
    added = 0.1 * mtp_means(weights, sequences_of(text(8)))[0].sum()
    assert asked[0].loss - plain[0].loss == pytest.approx(added.item(), 1e-4)
    expected = torch.autograd.grad(added, list(weights.values()), materialize_grads=True)
    after = whole(asked, "grads")
    for key, grad in zip(weights, expected, strict=True):
        torch.testing.assert_close(after[key] - before[key], grad, atol=1e-5, rtol=1e-3)


def policy_without_a_driver():
    core, _ = gpt_in_ddp(**MTP)
    with pytest.raises(ValueError, match=r"mtp_weight of PolicyLoss is 0\.0, but here Megatron adds its own"):
        Objective(PolicyLoss()).loss_func(text(2) | {"advantages": torch.ones(2)}, torch.ones(2, 16), core.config)


def test_megatrons_own_loss_never_joins_a_policy_loss(megatron_ranks):
    megatron_ranks(1, policy_without_a_driver)


def per_token_losses(model, batch):
    head = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return head.cross_entropy(batch["labels"], reduction="none")


def test_a_forward_of_the_users_own_need_not_return_the_head(megatron_ranks):
    results = megatron_ranks(1, trained_on, micro_batches(text(4)), step={"forward": per_token_losses}, **MTP)
    assert_matches(results, sequences_of(text(4)))


@since(16)  # before that, Megatron's own MTP layer refuses them
@pytest.mark.parametrize("layout", [{}, {"cp": 2}], ids=layout_id)
def test_no_depth_looks_into_the_next_packed_sequence(megatron_ranks, layout):
    results = megatron_ranks(2, trained_on, packed_text(), step={"fused_head": True}, **MTP, **layout)
    assert_matches(results, sequences_of(text(4), BOUNDARIES))


@since(21)
def test_depths_can_be_weighted_and_divided_by_the_main_tokens(megatron_ranks):
    settings = {"mtp_ce_loss_weight": 0.5, "mtp_normalize_loss_by_main_tokens": True, "calculate_per_token_loss": True}
    results = megatron_ranks(2, trained_on, micro_batches(text(8)), **MTP, **settings)
    sequences = sequences_of(text(8))

    def objective(weights):
        losses, _, counts = mtp_means(weights, sequences)
        return dense_mean(weights, sequences) + 0.15 * (losses * counts).sum() / text(8)["loss_mask"].sum()

    assert_exact(results, objective)


@since(21)
def test_detached_heads_train_nothing_but_themselves(megatron_ranks):
    results = megatron_ranks(1, trained_on, micro_batches(text(4)), mtp_detach_heads=True, **MTP)
    sequences = sequences_of(text(4))

    def objective(weights):
        detached = {key: value if key.startswith("mtp.") else value.detach() for key, value in weights.items()}
        return dense_mean(weights, sequences) + 0.3 * mtp_means(detached, sequences)[0].sum()

    assert_exact(results, objective)


def plans_of_a_step():
    plans = []
    _, model = gpt_in_ddp(**MTP)
    step = ForwardStep(vocab_size=VOCABULARY, num_microbatches=1, schedule="chunk", chunk_size=4)
    step._head._report = lambda _, plan: plans.append(plan)
    run_schedule(step, model, iter([text(2)]), 1, 2)
    return [(plan.rows, plan.nbytes) for plan in plans]


def test_each_mtp_layer_holds_one_chunk_and_no_gradient_of_its_own(megatron_ranks):
    rows = [text(2)["loss_mask"][:, depth:].sum() for depth in range(3)]
    assert megatron_ranks(1, plans_of_a_step) == [[(count, 4 * 64 * 4) for count in rows]]  # rows, columns, bytes


def left_to_megatron(**settings):
    """Outside a step driver, and under a setting that we do not implement, the depths still learn."""
    core, model = gpt_in_ddp(**MTP, **settings)
    batch = text(2)
    if settings:
        with pytest.raises(ValueError, match="keeps Megatron's own loss"):
            run_schedule(ForwardStep(fused_head=True, num_microbatches=1), model, iter([batch]), 1, 2)
        assert "mtp_1_loss" not in run_schedule(ForwardStep(num_microbatches=1), model, iter([batch]), 1, 2)[0]
        with pytest.raises(ValueError, match="as a mean of means, so it needs calculate_per_token_loss"):
            ForwardStep(num_microbatches=2)(iter(micro_batches(text(4))), model)
    else:
        with FusedHead(VOCABULARY).on(model):
            head = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        head.cross_entropy(batch["labels"]).backward()
    assert all(parameter.main_grad.any() for parameter in core.mtp.parameters())


@pytest.mark.parametrize("settings", [{}, pytest.param({"mtp_kl_loss_weight": 0.5}, marks=since(21))], ids=layout_id)
def test_megatrons_own_loss_is_never_dropped(megatron_ranks, settings):
    megatron_ranks(1, left_to_megatron, **settings)


@pytest.mark.parametrize("seed", range(20))
def test_later_targets(seed):
    draw = random.Random(seed)
    boundaries = [0, *accumulate(draw.choices(range(5), k=4), initial=1)]
    labels = torch.tensor([draw.choices([-100, *range(9)], k=boundaries[-1])])
    mask = torch.rand(labels.shape).double()
    found, weights = later_targets({"labels": labels, "loss_mask": mask, "cu_seqlens": torch.tensor(boundaries)}, 3)
    expected = torch.zeros_like(weights)
    for start, end in pairwise(boundaries):
        for position in range(start, end):
            for depth, target in enumerate(range(position + 1, min(end, position + 4))):
                expected[depth, 0, position] = mask[0, target] * (labels[0, target] != -100)
                assert found[depth, 0, position] == labels[0, target]
    assert torch.equal(weights, expected)
