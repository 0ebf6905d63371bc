"""Group limits and replay, against a loop over tokens."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from nemo_distloss.moe import ExpertBias, Experts, MoeLayer, TopKRouter
from tests import dense_models
from tests.dense import assert_near, leaf
from tests.ranks import grid


def deepseek(k=4, groups=4, group_topk=2, ep=None, tp=None):
    torch.manual_seed(1)
    router = TopKRouter(
        k, score_function="sigmoid", normalize=True, scale=2.5, num_groups=groups, group_topk=group_topk
    )
    layer = MoeLayer(6, 12, router, Experts(12, 6, 10, ep_group=ep, tp_group=tp), expert_bias=ExpertBias(12))
    layer.gate.weight.data *= 10
    layer.balancer.expert_bias.normal_(-1, 0.2)  # every biased score is negative, so a closed group must be below 0
    return layer.double()


def against_the_loop(tp_size, sizes, replays):
    (tp, ep), rank = grid(tp_size), dist.get_rank()
    whole, layer = deepseek(*sizes), deepseek(*sizes, ep, tp)
    tokens, upstream = torch.randn(2, 11 * dist.get_world_size(), 6).double()
    choices = torch.rand(len(tokens), 12).argsort(1)[:, : sizes[0]] if replays else None
    inputs = leaf(tokens), *whole.parameters()
    output, chosen = dense_models.deepseek_moe(*inputs, *sizes, whole.balancer.expert_bias, 2.5, choices)
    grads = torch.autograd.grad(output, inputs, upstream)

    ours = slice(11 * rank, 11 * rank + 11)
    hidden = leaf(tokens[ours])
    result = layer(hidden, choices=choices[ours].short() if replays else None)
    result.output.backward(upstream[ours])
    dist.all_reduce(layer.gate.weight.grad)
    width = slice(tp.rank() * 10 // tp_size, (tp.rank() + 1) * 10 // tp_size)
    assert_near(result.output, output[ours], 1e-11)
    assert_near(hidden.grad, grads[0][ours], 1e-11)
    assert_near(layer.gate.weight.grad, grads[1], 1e-11)
    assert_near(layer.experts.fc2.grad, grads[3][list(layer.experts.local)][:, :, width], 1e-11)
    assert torch.equal(result.tokens_per_expert, chosen[ours].flatten().bincount(minlength=12))
    assert replays or torch.equal(layer.choose(hidden), chosen[ours])


@pytest.mark.parametrize(("count", "tp"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize(
    ("sizes", "replays"), [((4, 4, 2), False), ((3, 3, 2), False), ((6, 2, 1), False), ((4, 4, 2), True)], ids=str
)
def test_against_a_loop_over_tokens(ranks, count, tp, sizes, replays):
    ranks(count, against_the_loop, tp, sizes, replays)


def test_a_group_scores_its_best_experts_together():
    logits = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.1, 0.5]]).logit()
    assert TopKRouter(2, score_function="sigmoid", num_groups=2, group_topk=1)(logits).experts.tolist() == [[3, 5]]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recorded_choices_outlast_a_change_of_the_gate(reentrant):
    layer, hidden, padding = deepseek(), leaf(torch.randn(2, 5, 6).double()), torch.rand(2, 5) < 0.3
    choices = layer.choose(hidden, padding)
    assert torch.equal(layer(hidden, padding, choices=choices).output, layer(hidden, padding).output)
    layer.gate.weight.data.normal_()
    assert not torch.equal(layer.choose(hidden, padding), choices)
    output = checkpoint(lambda x: layer(x, padding, choices=choices).output, hidden, use_reentrant=reentrant)
    output.square().sum().backward()
    expected = dense_models.deepseek_moe(hidden[~padding], *layer.parameters(), 4, scale=2.5, choices=choices[~padding])
    assert_near(output[~padding], expected[0], 1e-11)
    assert_near(layer.gate.weight.grad, torch.autograd.grad(expected[0].square().sum(), layer.gate.weight)[0], 1e-11)


@pytest.mark.parametrize(
    ("choices", "error", "problem"),
    [
        (torch.full((3, 4), 12), ValueError, "from 0 to 11, got 12"),
        (torch.full((3, 4), -1), ValueError, "from 0 to 11, got -1"),
        (torch.zeros(3, 2).long(), ValueError, r"choices must have shape \(3, 4\)"),
        (torch.zeros(3, 4), TypeError, "choices must be an integer tensor"),
    ],
)
def test_bad_choices(choices, error, problem):
    with pytest.raises(error, match=problem):
        deepseek()(torch.randn(3, 6).double(), choices=choices)


@pytest.mark.parametrize(
    ("sizes", "problem"),
    [
        ((4, 5, 2), "multiple of num_groups = 5"),
        ((4, 4, 1), "k = 4 is more than it can choose from: group_topk = 1 of 4 groups hold 3"),
        ((4, 4, 5), r"group_topk must be in \[1, 4\]"),
        ((4, None, 2), "go together"),
    ],
)
def test_bad_groups(sizes, problem):
    with pytest.raises(ValueError, match=problem):
        deepseek(*sizes)


@pytest.mark.parametrize("normalize", [True, False])
def test_sqrtsoftplus(normalize):
    router = TopKRouter(2, score_function="sqrtsoftplus", normalize=normalize)
    logits = leaf(torch.linspace(-60, 40, 60).double()[torch.randperm(60)].view(15, 4))
    routing, scores = router(logits), logits.exp().log1p().sqrt()
    best = scores.topk(2).values
    expected = best / best.sum(1, keepdim=True) if normalize else best, scores / scores.sum(1, keepdim=True)
    for actual, plain in zip((routing.weights, routing.probs), expected, strict=True):
        torch.testing.assert_close(actual, plain, rtol=1e-12, atol=0)
        grads = (torch.autograd.grad(each.square().sum(), logits, retain_graph=True) for each in (actual, plain))
        torch.testing.assert_close(*grads)
    far = leaf(torch.tensor([[-300.0, -301, -500, -400], [300, -300, 0, 1]]))
    router(far).weights.square().sum().backward()
    assert far.grad.isfinite().all()
