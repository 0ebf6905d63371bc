"""Small inputs that other libraries get wrong, with values worked out by hand."""

import math

import pytest
import torch
import torch.distributed as dist

import nemo_distloss as dl
from tests.dense import assert_near, leaf


def mine(tensor, dim=-1):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def vocab(size=None):
    return dl.Vocab(size, dist.group.WORLD)


def padded_vocabulary():
    logits = leaf(mine(torch.zeros(1, 8)))
    loss = dl.cross_entropy(logits, torch.tensor([0]), vocab=vocab(5))
    loss.backward()
    assert_near(loss, 1.60944)
    assert_near(logits.grad, mine(torch.tensor([[-0.8, 0.2, 0.2, 0.2, 0.2, 0, 0, 0]])))


def smoothing_across_shards():
    logits = mine(torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log())
    assert_near(dl.cross_entropy(logits, torch.tensor([0]), vocab=vocab(), label_smoothing=0.1), 2.22313)


def a_certain_token_still_counts():
    logits = mine(torch.tensor([[100.0, 0], [0, 0]]))
    assert_near(dl.cross_entropy(logits, torch.tensor([0, 0]), vocab=vocab()), 0.34657, 2e-5)


def first_id_of_a_shard():
    labels = torch.tensor([[0, 1, 2, 3, -100]])
    sums, lengths, _ = dl.compute_log_probs(mine(torch.zeros(1, 5, 4)), labels, vocab=vocab())
    assert_near(sums, [-5.54518])
    assert lengths.tolist() == [4]
    assert labels.tolist() == [[0, 1, 2, 3, -100]]


def gradient_through_the_normaliser():
    logits = leaf(mine(torch.zeros(4)))
    dl.token_log_probs(logits, torch.tensor(0), vocab=vocab()).log_probs.backward()
    assert_near(logits.grad, mine(torch.tensor([0.75, -0.25, -0.25, -0.25])))


def upstream_gradient_per_token():
    labels, upstream = torch.tensor([0, 0]), torch.tensor([2.0, 0])
    logits, weight = leaf(mine(torch.zeros(2, 4))), leaf(mine(torch.zeros(4, 2), 0))
    dl.token_log_probs(logits, labels, vocab=vocab()).log_probs.backward(upstream)
    dl.linear_token_log_probs(torch.eye(2), weight, labels, vocab=vocab()).log_probs.backward(upstream)
    expected = mine(torch.tensor([[1.5, -0.5, -0.5, -0.5], [0, 0, 0, 0]]))
    assert_near(logits.grad, expected)
    assert_near(weight.grad.T, expected)


def low_precision():
    logits = mine(torch.zeros(32000, dtype=torch.bfloat16))
    log_prob = dl.token_log_probs(logits, torch.tensor(7), vocab=vocab()).log_probs
    assert log_prob.dtype == torch.float32
    assert_near(log_prob, -10.37349, 1e-6)


def nothing_counts():
    labels = torch.full((3,), -100)
    hidden, weight = leaf(torch.full((3, 2), math.nan)), leaf(torch.ones(2, 2))
    for skip in (True, False):
        loss = dl.linear_cross_entropy(hidden, weight, labels, vocab=vocab(), skip_ignored=skip)
        loss = loss + dl.cross_entropy(hidden, labels, vocab=vocab())
        loss.backward()
        assert loss == 0
        assert not hidden.grad.any()
        assert not weight.grad.any()


def packing_with_cp():
    size, rank = dist.get_world_size(), dist.get_rank()
    labels = torch.tensor([[0, 1, -100, -100, 0, 1, 2, 3, -100, -100, -100, -100]])
    labels = labels[:, [[0, 3, 4, 5, 10, 11], [1, 2, 6, 7, 8, 9]][rank]] if size == 2 else labels
    logits, boundaries = torch.zeros(1, 12 // size, 4), torch.tensor([0, 4, 12])
    result = dl.compute_log_probs(logits, labels, cu_seqlens=boundaries, cp_group=dist.group.WORLD)
    assert_near(result.sums, [-2.77259, -5.54518])
    assert result.lengths.tolist() == [2, 4]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "case",
    [
        padded_vocabulary,
        smoothing_across_shards,
        a_certain_token_still_counts,
        first_id_of_a_shard,
        gradient_through_the_normaliser,
        upstream_gradient_per_token,
        low_precision,
        nothing_counts,
        packing_with_cp,
    ],
)
def test_case(ranks, size, case):
    ranks(size, case)
