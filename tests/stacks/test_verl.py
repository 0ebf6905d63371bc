"""verl's own code as a peer, wherever it runs on a CPU. Its fused Triton kernel does not."""

import inspect

import pytest
import torch
from verl.trainer.ppo import core_algos, rollout_corr_helper
from verl.utils.experimental.torch_functional import FusedLinearForPPO
from verl.utils.kernel.linear_cross_entropy import LinearCrossEntropy
from verl.workers.config import ActorConfig

from nemo_distloss import Head, rl
from nemo_distloss.losses import PolicyLoss, kl_estimates
from tests.dense import assert_near, leaf


def assert_same_function(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    assert_near(ours, theirs)
    for actual, expected in zip(*(torch.autograd.grad(x, inputs, upstream) for x in (ours, theirs)), strict=True):
        assert_near(actual, expected)


def test_the_drop_in_has_the_kernels_signature_and_the_results_of_its_torch_twin():
    def arguments(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert arguments(rl.linear_cross_entropy) == arguments(LinearCrossEntropy.forward)[1:]
    inputs, labels = (leaf(torch.randn(9, 5)), leaf(torch.randn(37, 5))), torch.randint(37, (9,))
    ours, theirs = (torch.stack(f(*inputs, labels, 0.7)) for f in (rl.linear_cross_entropy, FusedLinearForPPO()))
    assert_same_function(ours, theirs, inputs)


CLIPS = {"clip_low": 0.1, "clip_high": 0.3}


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("vanilla", "token-mean", {"dual_clip": 1.5, **CLIPS}),
        (
            "vanilla",
            "seq-mean-token-sum-norm",
            {"dual_clip": 1.5, "average": "constant", "constant_length": 7, **CLIPS},
        ),
        ("gspo", "seq-mean-token-mean", {"kind": "gspo", "average": "sequence", **CLIPS}),
        ("cispo", "token-mean", {"kind": "cispo", **CLIPS}),
        ("sapo", "seq-mean-token-mean", {"kind": "sapo", "average": "sequence"}),
        ("gpg", "token-mean", {"kind": "reinforce"}),
    ],
)
def test_policy_losses(name, mode, options):
    logits, labels = leaf(torch.randn(12, 7, 11)), torch.randint(11, (12, 7))
    mask, advantages = torch.rand(12, 7) < torch.linspace(0, 1, 12)[:, None], torch.randn(12, 7)
    log_probs = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    old = log_probs.detach() + 0.5 * torch.randn(12, 7)
    clips = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.3, "clip_ratio_c": 1.5}
    config = ActorConfig(strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **clips)
    theirs, _ = core_algos.get_policy_loss_fn(name)(old, log_probs, advantages, mask, mode, config)
    loss, batch = PolicyLoss(**options), {"labels": labels, "loss_mask": mask, "advantages": advantages}
    ours = loss.terms(batch | {"old_log_probs": old}, Head.from_logits(logits))["policy_loss"]
    assert_same_function(ours / loss.counts(batch)["policy_loss"], theirs, [logits])


@pytest.mark.parametrize(("kind", "cap"), [("k1", None), ("k2", None), ("k3", 10)])
def test_kl_estimates(kind, cap):
    log_probs, ref = leaf(-6 * torch.rand(4, 9)), -6 * torch.rand(4, 9)
    ours = kl_estimates(log_probs, ref, kind=kind, cap=cap)
    assert_same_function(ours, core_algos.kl_penalty(log_probs, ref, kind), [log_probs])


def _rollouts():
    logits, labels = leaf(2 * torch.randn(40, 7, 4)), torch.randint(4, (40, 7))
    log_probs = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    old, rollout, teacher = log_probs.detach() + torch.randn(3, 40, 7)
    fields = {"old_log_probs": old, "rollout_log_probs": old + rollout.tanh() / 4, "teacher_log_probs": teacher}
    mask = torch.rand(40, 7) < torch.linspace(0.3, 1, 40)[:, None]
    return logits, log_probs, {"labels": labels, "loss_mask": mask, "advantages": torch.randn(40, 7), **fields}


def _assert_same_as_dppo(loss, logits, log_probs, batch, advantages, weights=None):
    clips = {"clip_ratio_low": 0.1, "clip_ratio_high": 0.3, "clip_ratio_c": 20.0}
    config = ActorConfig(strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **clips)
    arguments = batch["old_log_probs"], log_probs, advantages, batch["loss_mask"], "token-mean", config, weights
    theirs, metrics = core_algos.get_policy_loss_fn("dppo_tv")(*arguments)
    assert metrics["actor/pg_clipfrac"] > 0.05
    ours = loss.terms(batch, Head.from_logits(logits))["policy_loss"]
    assert_same_function(ours / loss.counts(batch)["policy_loss"], theirs, [logits])


@pytest.mark.parametrize(
    ("options", "threshold"),
    [({"rollout_correction": "truncate"}, 2.0), ({"rollout_correction": "mask", "rollout_min": 1.5}, "1.5_2.0")],
)
def test_dppo_with_a_weight_for_each_sequence(options, threshold):
    logits, log_probs, batch = _rollouts()
    gaps = batch["old_log_probs"] - batch["rollout_log_probs"]
    weights, _ = rollout_corr_helper.compute_rollout_correction_weights(gaps, batch["loss_mask"], "sequence", threshold)
    loss = PolicyLoss("dppo", rollout_level="sequence", **CLIPS, **options)
    _assert_same_as_dppo(loss, logits, log_probs, batch, batch["advantages"], weights)


def test_distillation_from_sampled_tokens_is_verls_k1_as_an_advantage():
    logits, log_probs, batch = _rollouts()
    advantages = -core_algos.kl_penalty(log_probs, batch["teacher_log_probs"], "k1").detach()
    loss = PolicyLoss("dppo", distillation_weight=1.0, **CLIPS)
    _assert_same_as_dppo(loss, logits, log_probs, batch | {"advantages": None}, advantages)
