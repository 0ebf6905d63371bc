"""The policy formulas, and ``PolicyLoss`` in one process. The layouts are tested through Megatron."""

import math

import pytest
import torch

import nemo_distloss as dl
from nemo_distloss.losses import PolicyLoss, kl_estimates, policy_losses
from tests import dense
from tests.costs import Costs
from tests.dense import assert_near, leaf

KINDS = [
    {"kind": "ppo", "clip_low": 0.1, "clip_high": 0.3},
    {"kind": "ppo", "dual_clip": 1.5},
    {"kind": "gspo", "clip_low": 0.05, "clip_high": 0.1, "dual_clip": 1.2},
    {"kind": "cispo", "clip_high": 0.4},
    {"kind": "cispo", "clip_low": 3},
    {"kind": "dppo", "clip_low": 0.02, "clip_high": 0.05},
    {"kind": "sapo"},
    {"kind": "reinforce"},
]


def assert_same(actual, expected, inputs, tolerance=1e-10):
    upstream = torch.randn_like(expected)
    assert_near(actual, expected, tolerance)
    grads = (torch.autograd.grad(x, inputs, upstream.to(x.dtype), retain_graph=True) for x in (actual, expected))
    for ours, plain in zip(*grads, strict=True):
        assert_near(ours, plain, tolerance)


def poisoned(values, mask):
    return torch.where(mask, values, math.nan)


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize("per_token", [False, True])
def test_each_kind_is_its_formula_whatever_lies_under_the_mask(options, per_token):
    log_probs, noise, advantages = torch.randn(3, 20, 9, dtype=torch.float64)
    log_probs, mask = leaf(log_probs), torch.rand(20, 9) < torch.linspace(0, 1, 20)[:, None]
    old = log_probs.detach() + 0.5 * noise
    given = poisoned(advantages, mask) if per_token else advantages[:, 0]
    actual = policy_losses(poisoned(log_probs, mask), poisoned(old, mask), given, mask=mask, **options)
    expected = dense.policy_losses(log_probs, old, advantages if per_token else advantages[:, :1], mask, **options)
    assert_same(actual, expected, [log_probs])


@pytest.mark.parametrize("kind", ["k1", "k2", "k3"])
@pytest.mark.parametrize("cap", [None, 0.3])
def test_each_estimate_is_its_formula(kind, cap):
    log_probs, ref = leaf(torch.randn(5, 9, dtype=torch.float64)), torch.randn(5, 9, dtype=torch.float64)
    mask = torch.rand(5, 9) < 0.6
    actual = kl_estimates(poisoned(log_probs, mask), poisoned(ref, mask), kind=kind, cap=cap, mask=mask.float())
    assert_same(actual, dense.kl_estimates(log_probs, ref, kind, cap) * mask, [log_probs])


def test_an_estimate_that_overflows():
    log_probs = leaf(torch.tensor([[-101, -1.5]]))
    estimates = kl_estimates(log_probs, torch.tensor([[-1.0, -1]]), cap=10)
    estimates.sum().backward()
    assert estimates[0].tolist() == pytest.approx([10, 0.14872], abs=1e-5)
    assert log_probs.grad[0].tolist() == pytest.approx([0, -0.64872], abs=1e-5)


@pytest.mark.parametrize(("kind", "capped"), [("k1", [-10, 10]), ("k2", [10, 10]), ("k3", [10, 10])])
def test_a_capped_estimate_of_an_impossible_token(kind, capped):
    log_probs = leaf(torch.tensor([[-math.inf, -1]]))
    estimates = kl_estimates(log_probs, torch.tensor([[-1, -math.inf]]), kind=kind, cap=10)
    estimates.sum().backward()
    assert estimates.tolist() == [capped]
    assert log_probs.grad.tolist() == [[0, 0]]


def test_both_clips():
    log_ratios = torch.tensor([[1.5, 0.5], [5, 0.5]]).log()
    losses = policy_losses(log_ratios, torch.zeros(2, 2), torch.tensor([1, -1]), dual_clip=3)
    assert_near(losses, [[-1.2, -0.5], [3, 0.8]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("options", "losses", "grads"),
    [
        ({"dual_clip": 3}, [-1.2, 0, 3], [0, 0, 0]),
        ({"kind": "gspo", "dual_clip": 3}, [-1.2, 0, 3], [0, 0, 0]),
        ({"kind": "cispo"}, [1.2, 0, -1.2], [-1.2, 0, 1.2]),
        ({"kind": "sapo"}, [-4, 0, 4 / 1.05], [0, 0, 0]),
    ],
)
def test_a_ratio_that_overflows(dtype, options, losses, grads):
    log_probs = leaf(-torch.ones(3, 1), dtype)
    actual = policy_losses(log_probs, torch.full((3, 1), -1e3), torch.tensor([1.0, 0, -1]), **options)
    actual.sum().backward()
    assert actual.dtype == torch.float32
    assert actual.flatten().tolist() == pytest.approx(losses)
    assert log_probs.grad.flatten().tolist() == pytest.approx(grads, rel=1e-3)


@pytest.mark.parametrize("kind", ["ppo", "gspo", "dppo", "cispo", "sapo", "reinforce"])
def test_on_policy_every_kind_has_the_plain_policy_gradient(kind):
    log_probs, advantages = leaf(-torch.rand(4, 3)), torch.randn(4, 3)
    for old in (None, log_probs):
        assert_near(
            torch.autograd.grad(policy_losses(log_probs, old, advantages, kind=kind).sum(), log_probs)[0], -advantages
        )


def rollouts():
    hidden, weight = leaf(torch.randn(6, 7, 5, dtype=torch.float64)), leaf(torch.randn(11, 5, dtype=torch.float64))
    labels, mask = torch.randint(11, (6, 7)), torch.rand(6, 7) < torch.linspace(0, 1, 6)[:, None]
    log_probs, entropy = dense.log_probs_and_entropy(hidden @ weight.T, labels, temperature=0.7)
    old, ref, rollout = log_probs.detach() + 0.4 * torch.randn(3, 6, 7)
    fields = {"old_log_probs": old, "ref_log_probs": ref, "rollout_log_probs": rollout}
    batch = {"labels": labels, "loss_mask": mask, "advantages": torch.randn(6)}
    return (hidden, weight), log_probs, entropy, batch | fields


def means(loss, batch, output):
    counts = loss.counts(batch)
    return {term: total / counts[term] for term, total in loss.terms(batch, output).items()}


@pytest.mark.parametrize("options", KINDS, ids=str)
@pytest.mark.parametrize(
    ("average", "correction", "on_policy"),
    [
        ({}, {}, False),
        ({"average": "sequence"}, {"rollout_correction": "truncate", "rollout_max": 1.2}, False),
        ({"average": "constant", "constant_length": 9}, {"rollout_correction": "mask", "rollout_min": 0.8}, False),
        ({}, {"rollout_correction": "truncate"}, True),
    ],
)
def test_the_loss_and_its_report(options, average, correction, on_policy):
    inputs, log_probs, entropy, batch = rollouts()
    mask, old = batch["loss_mask"], log_probs.detach() if on_policy else batch["old_log_probs"]
    policy = dense.policy_losses(log_probs, old, batch["advantages"][:, None].double(), mask, **options)
    factor = (old - batch["rollout_log_probs"]).exp()
    if correction.get("rollout_correction") == "truncate":
        policy = policy * factor.clamp(max=correction.get("rollout_max", 2))
    elif correction:
        policy = policy * factor * ((factor >= 0.8) & (factor <= 2))
    kl = dense.kl_estimates(log_probs, batch["ref_log_probs"], "k2", 0.2)
    expected = dense.average(policy + 0.3 * kl - 0.1 * entropy, mask, *average.values())

    terms = {"kl_weight": 0.3, "kl_kind": "k2", "kl_cap": 0.2, "entropy_weight": 0.1, "temperature": 0.7}
    loss = PolicyLoss(**options, **average, **correction, **terms)
    batch |= {key: poisoned(batch[key], mask) for key in loss.batch_fields}
    batch |= {"old_log_probs": None} if on_policy else {}
    for head in (dl.Head.from_hidden(*inputs, chunk_size=4), dl.Head.from_logits(inputs[0] @ inputs[1].T)):
        found = means(loss, batch, head)
        assert_same(found["policy_loss"], expected, inputs)
    log_ratios = (log_probs - old) * mask
    if options["kind"] == "gspo":
        log_ratios = (log_ratios.sum(1) / mask.sum(1))[:, None].expand_as(mask)
    for term, values in {"kl": kl, "entropy": entropy, "ratio": log_ratios.exp()}.items():
        assert_near(found[term], values[mask].mean(), 1e-10)
    assert_near(loss.terms(batch, head)["max_ratio"], log_ratios[mask].max().exp(), 1e-10)


@pytest.mark.parametrize("on_policy", [False, True])
@pytest.mark.parametrize("level", ["sequence", "sequence_mean"])
@pytest.mark.parametrize("correction", ["truncate", "mask"])
def test_one_rollout_weight_for_each_sequence(correction, level, on_policy):
    inputs, log_probs, _, batch = rollouts()
    mask, old = batch["loss_mask"], log_probs.detach() if on_policy else batch["old_log_probs"]
    gaps = ((old - batch["rollout_log_probs"]) * mask).sum(1) / (mask.sum(1).clamp(min=1) if "mean" in level else 1)
    weights = gaps.exp().clamp(max=1.1) if correction == "truncate" else gaps.exp() * (gaps.exp() <= 1.1)
    assert 0 < (gaps.exp() > 1.1).sum() < 5
    expected = dense.average(dense.policy_losses(log_probs, old, (batch["advantages"] * weights)[:, None], mask), mask)
    loss = PolicyLoss(temperature=0.7, rollout_correction=correction, rollout_level=level, rollout_max=1.1)
    batch |= {
        "rollout_log_probs": poisoned(batch["rollout_log_probs"], mask),
        "old_log_probs": None if on_policy else old,
    }
    assert_same(means(loss, batch, dl.Head.from_hidden(*inputs, chunk_size=4))["policy_loss"], expected, inputs)


@pytest.mark.parametrize("has_advantages", [False, True])
def test_distillation_from_the_sampled_tokens(has_advantages):
    inputs, log_probs, _, batch = rollouts()
    mask, teacher = batch["loss_mask"], batch["ref_log_probs"]
    advantages = has_advantages * batch["advantages"][:, None] + 0.5 * (teacher - log_probs.detach())
    expected = dense.average(dense.policy_losses(log_probs, batch["old_log_probs"], advantages, mask), mask)
    batch |= {"teacher_log_probs": poisoned(teacher, mask)} | ({} if has_advantages else {"advantages": None})
    found = means(
        PolicyLoss(temperature=0.7, distillation_weight=0.5), batch, dl.Head.from_hidden(*inputs, chunk_size=4)
    )
    assert_same(found["policy_loss"], expected, inputs)
    assert_near(found["teacher_kl"], (log_probs - teacher)[mask].mean())


def test_the_newer_options_refuse_what_they_cannot_use():
    with pytest.raises(ValueError, match="rollout_level='sequence' has no effect without a rollout_correction"):
        PolicyLoss(rollout_level="sequence")
    _, log_probs, _, batch = rollouts()
    with pytest.raises(ValueError, match="needs 'teacher_log_probs'"):
        PolicyLoss(distillation_weight=1).terms(batch, -log_probs)
    with pytest.raises(ValueError, match=r"support_ids.* need the logits"):
        PolicyLoss().terms(batch | {"support_ids": batch["labels"][..., None]}, -log_probs)


def test_the_clipped_share_is_that_of_the_tokens_without_a_gradient():
    """The model has run its own cross-entropy here."""
    ratios = torch.tensor([[1.5, 0.5, 1.1], [5, 0.5, 2]])
    losses = leaf(-ratios.log())
    batch = {"labels": torch.zeros(2, 3).long(), "loss_mask": torch.ones(2, 3), "old_log_probs": torch.zeros(2, 3)}
    found = means(PolicyLoss(dual_clip=3), batch | {"advantages": torch.tensor([1.0, -1])}, losses)
    found["policy_loss"].backward()
    assert found["clipped"] == (losses.grad == 0).float().mean() == 0.5
    with pytest.raises(ValueError, match="need the logits: add the DistLoss callback"):
        means(PolicyLoss(temperature=2), batch | {"advantages": torch.ones(2)}, losses)


@pytest.mark.parametrize(("kind", "products"), [("ppo", 3), ("cispo", 3), ("sapo", 3), ("reinforce", 3), ("gspo", 4)])
@pytest.mark.parametrize("rows", [4, 40])
def test_costs_and_that_the_host_never_waits(kind, products, rows):
    inputs = [torch.empty(*shape, 512, device="meta", requires_grad=True) for shape in ((rows, 1024), (50304,))]
    values = torch.empty(rows, 1024, device="meta")
    batch = dict.fromkeys(("loss_mask", "advantages", *PolicyLoss.batch_fields), values) | {"labels": values.long()}
    loss = PolicyLoss(kind, average="sequence", kl_weight=0.1, entropy_weight=0.1, rollout_correction="mask")
    with Costs() as found:
        head = dl.Head.from_hidden(*inputs, chunk_size=512, skip_ignored=False)
        torch.autograd.grad(loss.terms(batch, head)["policy_loss"], inputs)
    assert found.multiplications == products * rows * 1024 * 512 * 50304
    assert found.peak <= sum(x.nbytes for x in inputs) / 2**20 + 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "grpo"}, "kind must be one of 'ppo'"),
        ({"clip_low": -0.1}, "clip_low must be finite and at least 0"),
        ({"clip_high": -0.1}, "clip_high must be finite and at least 0"),
        ({"dual_clip": 1}, "dual_clip must be above 1"),
        ({"kind": "cispo", "dual_clip": 3}, "kind='cispo' has no dual_clip"),
        ({"kind": "sapo", "clip_high": 0.28}, "kind='sapo' has no clip_high"),
        ({"kind": "reinforce", "clip_low": 0.1}, "kind='reinforce' has no clip_low"),
        ({"tau_negative": 2}, "kind='ppo' has no tau_negative"),
    ],
)
def test_a_bad_option_of_a_kind(options, message):
    with pytest.raises(ValueError, match=message):
        PolicyLoss(**options)
    with pytest.raises(ValueError, match=message):
        policy_losses(*torch.zeros(3, 2, 2), **options)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"average": "batch"}, {}, "average must be one of"),
        ({"average": "constant"}, {}, "constant_length goes with average='constant'"),
        ({"constant_length": 8}, {}, "constant_length goes with average='constant'"),
        ({"kl_weight": -1}, {}, "kl_weight must be finite and at least 0"),
        ({"kl_weight": 1, "kl_kind": "k4"}, {}, "kl_kind must be one of"),
        ({"kl_cap": 10}, {}, "kl_cap=10 has no effect without a kl_weight"),
        ({"entropy_weight": math.nan}, {}, "entropy_weight must be finite"),
        ({"rollout_max": 5}, {}, "rollout_max=5 has no effect without a rollout_correction"),
        ({"rollout_correction": "truncate", "rollout_min": 0.5}, {}, "without rollout_correction='mask'"),
        ({"rollout_correction": "mask", "rollout_min": 3}, {}, r"rollout_min must be in \[0, 2.0\]"),
        ({}, {"advantages": None}, "needs 'advantages' in the batch"),
        ({"kl_weight": 1}, {"ref_log_probs": None}, "needs 'ref_log_probs' in the batch"),
        ({"rollout_correction": "mask"}, {"rollout_log_probs": None}, "needs 'rollout_log_probs' in the batch"),
        ({}, {"advantages": torch.ones(6, 1)}, r"advantages must have shape \(6,\), for each sequence, or \(6, 7\)"),
        ({}, {"advantages": torch.ones(7)}, r"advantages must have shape \(6,\)"),
        ({}, {"old_log_probs": torch.ones(6, 6)}, r"old_log_probs must have shape \(6, 7\)"),
        ({}, {"labels": torch.full((6, 7), 11)}, r"labels must be in \[0, 11\)"),
    ],
)
def test_bad_input_to_the_loss(options, changes, message):
    inputs, *_, batch = rollouts()
    with pytest.raises(ValueError, match=message):
        PolicyLoss(**options).terms(batch | changes, dl.Head.from_hidden(*inputs))


def test_bad_input_to_the_formulas():
    values = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=r"advantages must be a tensor of shape \(2,\) or \(2, 3\), got \(3,\)"):
        policy_losses(values, values, torch.ones(3))
    with pytest.raises(ValueError, match="old_log_probs must have shape"):
        policy_losses(values, values[:1], values)
    with pytest.raises(ValueError, match="ref_log_probs must have shape"):
        kl_estimates(values, values[:, 0])
    with pytest.raises(ValueError, match="cap must be positive"):
        kl_estimates(values, values, cap=-1)


@pytest.mark.parametrize("reference", [-0.1, -9.0])
@pytest.mark.parametrize("cap", [None, 1.5])
def test_k1_is_reported_and_pulls_as_k2_does(reference, cap):
    inputs, log_probs, _, batch = rollouts()
    mask, ref = batch["loss_mask"], torch.full_like(log_probs, reference).detach()
    batch |= {"advantages": torch.zeros(6), "ref_log_probs": ref}
    loss = PolicyLoss(kl_weight=0.5, kl_kind="k1", kl_cap=cap, temperature=0.7)
    found = means(loss, batch, dl.Head.from_hidden(*inputs, chunk_size=4))
    k1 = dense.kl_estimates(log_probs, ref, "k1", cap)[mask].mean()
    k2 = ((log_probs - ref).square() / 2 * ((log_probs - ref).abs() <= (cap or math.inf)))[mask].mean()
    assert_same(found["policy_loss"], 0.5 * (k1.detach() + k2 - k2.detach()), inputs)
    assert_near(found["kl"], k1, 1e-10)
