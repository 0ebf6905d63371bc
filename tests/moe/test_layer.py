import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from nemo_distloss.moe import (
    ExpertBias,
    Experts,
    FP32LinearGate,
    ModuleExperts,
    MoeLayer,
    NormalNoise,
    Top1Router,
    Top2Router,
    TopKRouter,
    UniformJitter,
    looped,
)
from tests import dense_models
from tests.dense import assert_near, leaf
from tests.ranks import grid


def build(router, activation="swiglu", ep=None, tp=None, **options):
    torch.manual_seed(1)
    layer = MoeLayer(6, 4, router, Experts(4, 6, 10, activation=activation, ep_group=ep, tp_group=tp), **options)
    layer.gate.weight.data *= 10
    return layer.double()


def against_the_loop(tp_size, counts, activation, favourites):
    """Each rank holds counts[rank] tokens, and one of padding with a NaN in it."""
    (tp, ep), rank = grid(tp_size), dist.get_rank()
    whole, layer = (
        build(TopKRouter(2), activation),
        build(TopKRouter(2), activation, ep, tp, balance_group=dist.group.WORLD),
    )
    tokens, upstream = torch.randn(sum(counts), 6).double(), torch.randn(sum(counts), 6).double()
    if favourites:  # every token goes to the first two experts
        tokens[:, 0] = 30
        whole.gate.weight.data[:, 0] = layer.gate.weight.data[:, 0] = torch.tensor([1.0, 1, -1, -1])
    inputs = leaf(tokens), whole.gate.weight, whole.experts.fc1, whole.experts.fc2
    output, balance, z = dense_models.moe(*inputs, k=2, normalize=False)
    grads = torch.autograd.grad((output * upstream).sum() + balance + 0.1 * z, inputs)

    ours = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    hidden = leaf(torch.cat([torch.full((1, 6), math.nan), tokens[ours]]))
    result = layer(hidden, torch.arange(len(hidden)) == 0)
    ((result.output[1:] * upstream[ours]).sum() + result.aux_loss + 0.1 * result.z_loss).backward()
    dist.all_reduce(layer.gate.weight.grad)
    experts, width = list(layer.experts.local), slice(tp.rank() * 10 // tp_size, (tp.rank() + 1) * 10 // tp_size)
    for actual, expected in [
        (result.output[1:], output[ours]),
        (result.aux_loss, balance),
        (result.z_loss, z),
        (hidden.grad[1:], grads[0][ours]),
        (layer.gate.weight.grad, grads[1]),
        (layer.experts.fc1.grad, grads[2][experts].unflatten(1, (-1, 10))[:, :, width].flatten(1, 2)),
        (layer.experts.fc2.grad, grads[3][experts][:, :, width]),
    ]:
        assert_near(actual, expected, 1e-11)
    assert not result.output[0].any()
    assert not hidden.grad[0].any()
    assert result.tokens_per_expert.sum() == 2 * counts[rank]


@pytest.mark.parametrize(
    ("tp", "counts"), [(1, [9]), (1, [7, 2]), (1, [0, 5]), (2, [3, 8]), (2, [6, 0]), (2, [5, 0, 2, 7])], ids=str
)
@pytest.mark.parametrize(("activation", "favourites"), [("swiglu", False), ("gelu", False), ("swiglu", True)])
def test_against_a_loop_over_tokens(ranks, tp, counts, activation, favourites):
    ranks(len(counts), against_the_loop, tp, counts, activation, favourites)


def with_a_plain_empty_tensor():
    whole, split = build(TopKRouter(2)), build(TopKRouter(2), ep=dist.group.WORLD)
    tokens = leaf(torch.randn(5, 6).double())
    split(torch.empty(0, 6).double() if dist.get_rank() else tokens).output.sum().backward()
    if not dist.get_rank():
        assert_near(tokens.grad, torch.autograd.grad(whole(tokens).output.sum(), tokens)[0])


def test_an_empty_rank_needs_no_gradient_of_its_own(ranks):
    ranks(2, with_a_plain_empty_tensor)


def own_modules():
    def layer(group):
        torch.manual_seed(1)
        experts = ModuleExperts(4, lambda: nn.Sequential(nn.Linear(6, 6), nn.Tanh()), ep_group=group)
        return MoeLayer(6, 4, TopKRouter(1), experts, shared_experts=nn.Linear(6, 6))

    whole, split, tokens = layer(None), layer(dist.group.WORLD), torch.randn(3, 6)
    weights, chosen = whole.gate(tokens).softmax(-1).max(-1)
    rows = [w * whole.experts.experts[e](x) for w, e, x in zip(weights, chosen, tokens, strict=True)]
    output = split(tokens[: 3 * dist.get_rank()]).output  # the first rank has no tokens at all
    assert_near(output, (torch.stack(rows) + whole.shared_experts(tokens))[: len(output)])
    output.sum().backward()
    assert all(parameter.grad is not None for parameter in split.parameters())


def test_own_and_shared_experts(ranks):
    ranks(2, own_modules)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("tile", [5, 13])
def test_tiles_and_dropped_choices(monkeypatch, backend, tile):
    monkeypatch.setattr(looped, "_CPU_TILE", tile)
    monkeypatch.setenv("DISTLOSS_BACKEND", backend)
    layer, tokens = build(TopKRouter(2, capacity_factor_train=0.6, normalize=True)), leaf(torch.randn(20, 6).double())
    slots, kept, choices = [6] * 4, set(), layer.gate(tokens).topk(2).indices
    for choice in range(2):
        for token, expert in enumerate(choices[:, choice].tolist()):
            slots[expert] -= 1
            kept |= {(token, expert)} if slots[expert] >= 0 else set()
    inputs, result = (tokens, *layer.parameters()), layer(tokens)
    expected = dense_models.moe(*inputs, k=2, kept=kept)[0]
    assert result.dropped == 40 - len(kept) > 0
    assert_near(result.output, expected, 1e-12)
    for grads in zip(*(torch.autograd.grad(y.square().sum(), inputs) for y in (result.output, expected)), strict=True):
        assert_near(*grads, 1e-11)


def with_logits(router, logits):
    """A layer whose gate hands its input through."""
    count = logits.shape[1]
    layer = MoeLayer(count, count, router, ModuleExperts(count, nn.Identity))
    layer.gate.weight.data = torch.eye(count)
    return layer, layer(logits)


def test_top_1_gate_and_balance_loss():
    logits = torch.tensor([[1 + math.log(3), 1]] * 3)
    layer, result = with_logits(Top1Router(), logits)
    result.output.sum().backward()
    assert_near(result.output, 0.75 * logits)
    assert_near(result.aux_loss, 1.5)
    assert layer.gate.weight.grad.any()
    assert_near(with_logits(TopKRouter(1, score_function="sigmoid"), logits)[1].output, logits[0, 0].sigmoid() * logits)


def test_tiny_scores_are_normalised_too():
    weights = TopKRouter(2, score_function="sigmoid", normalize=True)(torch.tensor([[-200.0, -201, -300]])).weights
    assert_near(weights, torch.tensor([[1.0, 0]]).softmax(1))


def test_top_2_at_perfect_balance_drops_nothing():
    result = with_logits(Top2Router(), (2 * torch.eye(8) + torch.eye(8).roll(1, 1)).repeat(8, 1))[1]
    assert result.dropped == 0
    assert result.tokens_per_expert.tolist() == [16] * 8
    assert_near(result.aux_loss, 1)


@pytest.mark.parametrize(
    ("tokens", "training", "slots"),
    [(3, True, 3), (9, True, 4), (18, True, 6), (21, True, 6), (23, True, 8), (18, False, 10)],
)
def test_capacity(tokens, training, slots):
    logits, padding = torch.eye(4)[:1].repeat(tokens + 5, 1), torch.arange(tokens + 5) < 5
    experts = Top1Router().train(training)(logits, padding).experts
    assert (experts[:, 0] == 0).nonzero()[:, 0].tolist() == list(range(5, 5 + slots))


@pytest.mark.parametrize("factor", [1e18, 1e30, 1e308])
def test_a_huge_capacity_drops_nothing(factor):
    assert not Top1Router(capacity_factor_train=factor)(torch.eye(4)[:1].repeat(50, 1)).experts.any()


def test_drop_policies():
    logits = torch.eye(4)[:1] * torch.arange(1.0, 13)[:, None] / 4
    kept = {policy: Top1Router(select_policy=policy)(logits).experts[:, 0] == 0 for policy in ("score", "random")}
    assert kept["score"].tolist() == [False] * 8 + [True] * 4
    assert kept["random"].sum() == 4
    assert not kept["random"][:4].all()


@pytest.mark.parametrize("noise", [NormalNoise(), UniformJitter(0.5)])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_routes_alike_and_counts_once(noise, reentrant):
    found, tokens = [], leaf(torch.randn(30, 6).double())
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        layer = build(Top2Router(noise=noise, select_policy="random"), expert_bias=ExpertBias(4))
        wrap(lambda x, layer=layer: layer(x).output, tokens).square().sum().backward()
        found.append((layer.experts.fc1.grad, layer.balancer.local_tokens_per_expert))
    assert all(map(torch.equal, *found))
    assert found[1][1].sum() == 60
    assert not torch.equal(layer(tokens).output, layer(tokens).output)
    assert torch.equal(layer.eval()(tokens).output, layer(tokens).output)


def test_expert_bias_evens_out_the_load():
    layer, tokens = (
        build(TopKRouter(1, score_function="sigmoid"), expert_bias=ExpertBias(4, 0.01)),
        torch.randn(200, 6).double() + 1,
    )
    layer.gate.weight.data /= 4  # saturated scores would tie
    before = layer(tokens).tokens_per_expert
    for _ in range(300):
        layer(tokens).output.sum().backward()
        layer.balancer.update()
    assert before.max() > 100
    assert layer(tokens).tokens_per_expert.max() < 70


def test_the_gate_stays_fp32():
    gate, tokens = FP32LinearGate(6, 4), torch.randn(5, 6).bfloat16()
    expected = tokens.float() @ gate.weight.T
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(nn.Sequential(gate).half().bfloat16()(tokens), expected)
        result = build(TopKRouter(2)).float()(tokens)
    result.output.sum().backward()
    assert (result.output.dtype, result.aux_loss.dtype) == (torch.bfloat16, torch.float32)
    gate.load_state_dict({"weight": gate.weight.bfloat16()}, assign=True)
    assert gate.weight.dtype == torch.float32
