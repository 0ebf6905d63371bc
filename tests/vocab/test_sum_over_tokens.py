"""A user's formula, from logits and under every schedule."""

import math

import pytest
import torch
import torch.distributed as dist

import nemo_distloss as dl
from nemo_distloss.vocab import formula as formulas
from tests import dense
from tests.dense import assert_near, leaf

HEADS = [
    None,
    {"schedule": "keep"},
    {"schedule": "chunk", "chunk_size": 4},
    {"schedule": "chunk", "chunk_size": 4, "skip_ignored": False, "sequence_parallel": True},
    {"schedule": "recompute", "chunk_size": 4, "skip_ignored": False},
]


def clipped(log_probs, entropy, old, advantages, bonus):
    ratio = (log_probs - old).exp()
    advantages = advantages.sum(-1)
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) - bonus * entropy


def clipped_ratio(options, never_waits):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(3)
    labels = torch.randint(22, (6, 3)).masked_fill(torch.rand(6, 3) < 0.3, -100)
    labels[:2] = -100  # a whole chunk
    counts = labels >= 0
    whole = [leaf(torch.randn(shape, dtype=torch.float64)) for shape in ((6, 3, 5), (24, 5), (6, 3, 2), ())]
    transform = {"temperature": 0.7, "softcap": 3.0}
    log_probs, entropy = dense.log_probs_and_entropy(whole[0] @ whole[1][:22].T, labels, **transform)
    old = (log_probs.detach() + torch.randn(6, 3) / 4).masked_fill(~counts, math.nan)
    expected = clipped(log_probs[counts], entropy[counts], old[counts], whole[2][counts], whole[3]).sum()
    expected_grads = torch.autograd.grad(expected * 0.3, whole)

    columns = slice(rank * 24 // ranks, (rank + 1) * 24 // ranks)
    split = options and options.get("sequence_parallel")
    parts = slice(rank * 6 // ranks, (rank + 1) * 6 // ranks) if split else ..., columns, ..., ...
    hidden, weight, advantages, bonus = inputs = [leaf(x[part]) for x, part in zip(whole, parts, strict=True)]
    vocab, seen = dl.Vocab(22, dist.group.WORLD), []

    def formula(tokens, *per_token):
        seen.append(tokens.mask)
        return clipped(tokens.log_probs, tokens.entropy, *per_token, bonus)

    if options is None:
        head = dl.Head.from_logits(hidden @ weight.T, vocab=vocab)
    else:
        head = dl.Head.from_hidden(hidden, weight, vocab=vocab, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formulas, "_is_free_to_read", lambda _: not never_waits)
        loss, tokens = head.sum_over_tokens(formula, labels, old, advantages, entropy=True, **transform)
    assert_near(loss, expected, 1e-12)
    assert_near(tokens.log_probs, log_probs, 1e-12)
    assert_near(tokens.entropy, entropy, 1e-12)
    assert torch.equal(tokens.mask, counts)
    assert not tokens.log_probs.requires_grad
    assert never_waits or torch.cat(seen).tolist() == [True] * counts.sum()
    for _ in range(2):
        grads = torch.autograd.grad(loss * 0.3, inputs, retain_graph=True)
        if options is None:
            dist.all_reduce(grads[0])
        for grad, wanted, part in zip(grads, expected_grads, parts, strict=True):
            assert_near(grad, wanted[part], 1e-11)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("never_waits", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("options", HEADS, ids=str)
def test_a_clipped_ratio_with_entropy(ranks, size, options, never_waits):
    ranks(size, clipped_ratio, options, never_waits)


@pytest.fixture(params=["keep", "chunk", "recompute"])
def head(request):
    return dl.Head.from_hidden(leaf(torch.randn(5, 4)), leaf(torch.randn(9, 4)), schedule=request.param)


def test_where_nothing_counts_the_sum_is_zero_and_backward_runs(head):
    loss = head.sum_over_tokens(lambda tokens: 1 / tokens.log_probs, torch.full((5,), -100)).loss
    loss.backward()
    assert loss == 0
    assert not head.source.weight.grad.any()


@pytest.mark.parametrize("schedule", ["chunk", "recompute"])
@pytest.mark.parametrize("labels", [[1, 2, -100, -100], [-100] * 4])
def test_a_chunk_in_which_nothing_counts_leaves_the_formulas_parameters_finite(monkeypatch, schedule, labels):
    monkeypatch.setattr(formulas, "_is_free_to_read", lambda _: False)  # as on a GPU
    hidden, weight, factor = (leaf(torch.randn(shape)) for shape in ((4, 3), (9, 3), ()))
    labels = torch.tensor(labels)
    lengths = torch.tensor([2.0, 3, 0, math.nan])
    head = dl.Head.from_hidden(hidden, weight, schedule=schedule, chunk_size=2, skip_ignored=False)
    loss = head.sum_over_tokens(lambda tokens, n: factor * (-tokens.log_probs).log() / n, labels, lengths).loss
    log_probs = dense.log_probs_and_entropy(hidden.double() @ weight.double().T, labels)[0]
    assert_near(torch.autograd.grad(loss, factor)[0], ((-log_probs).log() / lengths)[labels >= 0].sum())


def test_a_formula_may_ignore_the_log_probs(head):
    labels = torch.arange(5)
    loss = head.sum_over_tokens(lambda tokens: tokens.entropy, labels, entropy=True).loss
    expected = dense.log_probs_and_entropy(head.hidden.double() @ head.source.weight.double().T, labels)[1].sum()
    assert_near(*(torch.autograd.grad(value, head.source.weight)[0] for value in (loss, expected)))


@pytest.mark.parametrize(
    ("formula", "per_token", "error", "message"),
    [
        (lambda tokens: tokens.log_probs.mean(), [], ValueError, r"one loss for each token, must have shape \(5,\)"),
        (lambda tokens: 1.0, [], TypeError, "the formula's result must be"),
        (lambda tokens, x: x, [torch.ones(4)], ValueError, r"per_token\[0\] must have shape \(5,\), got \(4,\)"),
        (lambda tokens, x: x, [0.2], TypeError, r"per_token\[0\] must be a tensor"),
    ],
)
def test_bad_input_is_named(head, formula, per_token, error, message):
    with pytest.raises(error, match=message):
        head.sum_over_tokens(formula, torch.arange(5), *per_token)
