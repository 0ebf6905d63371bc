"""A softmax over the ids that the sampler could have drawn."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import nemo_distloss as dl
from tests import dense
from tests.costs import Costs
from tests.dense import assert_near, leaf
from tests.ranks import collectives


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("support", "log_prob", "grad"),
    [
        ([1, 3, -1], math.log(1 / 3), [0, 2 / 3, 0, -2 / 3]),
        ([3, 3, 3], math.log(1 / 3), [0, 2 / 3, 0, -2 / 3]),
        ([1, -1, -1], 0, [0] * 4),
    ],
)
def test_worked_cases(support, log_prob, grad, overwrite):
    logits = leaf(torch.tensor([1.0, 2, 3, 4]).log())
    copy = logits.clone()
    found = dl.token_log_probs(copy, torch.tensor(1), support=torch.tensor(support), overwrite_logits=overwrite)
    found.log_probs.backward()
    assert_near(found.log_probs, log_prob)
    assert_near(logits.grad, grad)
    assert torch.equal(copy, logits.grad if overwrite else logits)


def random_problem(seed):
    draw, rank, ranks = random.Random(seed), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    size = draw.choice([2, 5, 37])
    pitch = -(-size // ranks)
    width = draw.choice([None, pitch + 3, size + 1])  # a short tail; padded; whole shards of padding
    columns = slice(rank * (width or pitch), (rank + 1) * (width or pitch))
    total, shape = width * ranks if width else size, (ranks * draw.randint(0, 3), draw.randint(1, 4))
    labels = torch.randint(size, shape).masked_fill(torch.rand(shape) < 0.3, -100)
    support = torch.cat([torch.randint(-1, size, (*shape, draw.randint(0, 6))), torch.randint(size, (*shape, 1))], -1)
    whole = [leaf(torch.randn(s, dtype=torch.float64)) for s in ((*shape, 5), (total, 5), (total,))]
    options = {"temperature": draw.choice([1.0, 0.6]), "softcap": draw.choice([None, 2.0])}
    logits = F.linear(*whole)
    plain = torch.stack(dense.over_support(logits[..., :size], labels, support, **options))
    upstream, is_split = torch.randn_like(plain) * (torch.rand(shape) < 0.7), draw.random() < 0.5
    logits_grad, *grads = torch.autograd.grad(plain, [logits, *whole], upstream)

    def cut(hidden, weight, bias):
        return [hidden.chunk(ranks)[rank] if is_split else hidden, weight[columns], bias[columns]]

    is_masked, vocab = (labels < 0)[..., None], dl.Vocab(size, dist.group.WORLD)
    options |= {"entropy": True, "support": support.masked_fill(is_masked, 10**6)}
    inputs = [leaf(each) for each in cut(whole[0].masked_fill(is_masked, math.nan), *whole[1:])]
    own_logits = leaf(logits.masked_fill(is_masked, math.nan)[..., columns])
    fused = dl.Head.from_hidden(*inputs[:2], bias=inputs[2], vocab=vocab, sequence_parallel=is_split)
    for head, ours, expected in [
        (fused, inputs, cut(*grads)),
        (dl.Head.from_logits(own_logits, vocab=vocab), [own_logits], [logits_grad[..., columns]]),
    ]:
        found = torch.stack(head.token_log_probs(labels, **options)[:2])
        assert_near(found + 1, plain + 1, 1e-10)
        summed = head.sum_over_tokens(lambda t, a, b: a * t.log_probs + b * t.entropy, labels, *upstream, **options)
        for loss in ((found * upstream).sum(), summed.loss):
            for actual, wanted in zip(torch.autograd.grad(loss, ours), expected, strict=True):
                assert_near(actual + 1, wanted + 1, 1e-10)


def random_problems():
    for seed in range(40):
        random_problem(seed)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_on_real_ranks(ranks, size):
    ranks(size, random_problems)


def collectives_of_both_passes():
    inputs, ids = (leaf(torch.randn(6, 4)), leaf(torch.randn(5, 4))), torch.arange(6)
    options = {"vocab": dl.Vocab(group=dist.group.WORLD), "support": ids.flip(0)[:, None]}
    tokens, forward = collectives(lambda: dl.linear_token_log_probs(*inputs, ids, **options))
    return forward, collectives(tokens.log_probs.sum().backward)[1]


def test_tp_costs_one_all_gather_and_the_sum_of_the_hidden_gradient(ranks):
    assert ranks(2, collectives_of_both_passes)[0] == (["all_gather"], ["all_reduce"])


def test_it_takes_no_gemm_no_host_sync_and_little_more_than_the_gradients():
    shapes = (8192, 4096), (151936, 4096)
    inputs = [torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    ids = torch.empty(8192, 33, device="meta", dtype=torch.int64)
    with Costs() as found:
        torch.autograd.grad(dl.linear_token_log_probs(*inputs, ids[:, 0], support=ids[:, 1:]).log_probs.sum(), inputs)
    assert found.multiplications == 0
    assert found.peak <= sum(each.nbytes for each in inputs) / 2**20 + 20


def test_autocast_and_a_frozen_weight():
    hidden, weight, ids = leaf(torch.randn(6, 4), torch.bfloat16), torch.randn(9, 4), torch.randint(9, (6, 4))
    with torch.autocast("cpu"):
        found = dl.linear_token_log_probs(hidden, weight, ids[:, 0], support=ids[:, 1:]).log_probs
    plain = dense.over_support(hidden.double() @ weight.double().T, ids[:, 0], ids[:, 1:])[0]
    assert_near(found, plain)
    assert_near(*(torch.autograd.grad(each.sum(), hidden)[0] for each in (found, plain)), 1e-2)


@pytest.mark.parametrize(
    ("label", "support", "problem"),
    [
        (1, [[4]], r"support must be in \[0, 4\), or -1 for none, got 4"),
        (1, [[0, -2]], "got -2"),
        (1, [[-1, -1]], r"must have an id, got none at \(0,\)"),
        (1, [2], "one more dimension"),
        (4, [[2]], "labels must be in"),
        (-3, [[2]], "labels must be in"),
    ],
)
def test_bad_input(label, support, problem):
    for head in (dl.Head.from_logits(torch.zeros(1, 4)), dl.Head.from_hidden(torch.zeros(1, 2), torch.zeros(4, 2))):
        with pytest.raises(ValueError, match=problem):
            head.token_log_probs(torch.tensor([label]), support=torch.tensor(support))
