"""verl's own code as a peer, wherever it runs on a CPU. Its fused Triton kernel does not."""

import inspect

import pytest
import torch
from verl.trainer.ppo import core_algos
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
