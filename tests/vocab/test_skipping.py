"""A row whose upstream gradient is 0 takes no part in backward's GEMMs, and nothing else changes."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import nemo_distloss as dl
from nemo_distloss import rl
from nemo_distloss.kernels import thin_gemms
from nemo_distloss.losses import PolicyLoss
from tests import dense
from tests.costs import Costs
from tests.dense import assert_near, leaf
from tests.schedules import SCHEDULES

ROWS, WIDTH, SIZE = 20, 8, 33


def factors(dtype=torch.float32):
    return leaf(torch.randn(ROWS, WIDTH), dtype), leaf(torch.randn(SIZE, WIDTH), dtype)


def rows_multiplied(found):
    return found.multiplications / (WIDTH * SIZE)


def weighted(tokens, advantages):
    return (tokens.log_probs + 0.1 * tokens.entropy) * advantages


@pytest.mark.parametrize("live", [0, 7, ROWS])
@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)], ids=str)
def test_a_sum_over_tokens(schedule, live, told, dtype, tolerance):
    inputs, labels = factors(dtype), torch.randint(SIZE, (ROWS,))
    advantages = torch.randn(ROWS) * (torch.randperm(ROWS) < live)
    with Costs() as found:
        head = dl.Head.from_hidden(*inputs, **SCHEDULES[schedule])
        head = head.trained_at(advantages != 0, everywhere=True) if told else head
        loss, tokens = head.sum_over_tokens(weighted, labels, advantages, entropy=True)
        grads = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert rows_multiplied(found) == ROWS + live * (3 if schedule == "recompute" else 2)
    whole = [leaf(each, torch.float64) for each in inputs]
    log_probs, entropy = dense.log_probs_and_entropy(F.linear(*whole), labels)
    assert_near(torch.stack(tokens[:2]), torch.stack([log_probs, entropy]), tolerance)
    expected = torch.autograd.grad(((log_probs + 0.1 * entropy) * advantages).sum(), whole)
    for first, second, wanted in zip(grads, torch.autograd.grad(loss, inputs), expected, strict=True):
        assert_near(first, wanted, tolerance)
        assert_near(second, wanted, tolerance)


def test_the_callers_mask_in_verls_drop_in():
    inputs, mask = factors(), torch.arange(ROWS) >= 15
    with Costs() as found:
        log_probs, entropy = rl.linear_cross_entropy(*inputs, torch.randint(SIZE, (ROWS,)))
        ((log_probs + entropy) * mask).sum().backward()
    assert rows_multiplied(found) == ROWS + 2 * 5
    assert entropy.all()


def test_clipped_tokens_and_zero_advantages_in_the_policy_loss():
    hidden, weight = factors()
    head, labels = dl.Head.from_hidden(hidden.view(2, 10, WIDTH), weight), torch.randint(SIZE, (2, 10))
    old = head.token_log_probs(labels).log_probs.detach() - (torch.arange(10) < 4).float()
    batch = {
        "labels": labels,
        "loss_mask": torch.ones(2, 10),
        "advantages": torch.tensor([0, 1.0]),
        "old_log_probs": old,
    }
    with Costs() as found:
        PolicyLoss().terms(batch, head)["policy_loss"].backward()
    assert rows_multiplied(found) == ROWS + 2 * 6


def test_skip_ignored_false_multiplies_every_row():
    with Costs() as found:
        tokens = dl.linear_token_log_probs(*factors(), torch.randint(SIZE, (ROWS,)), skip_ignored=False)
        tokens.log_probs[3].backward()
    assert rows_multiplied(found) == 3 * ROWS


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_wrong_mask_raises(schedule):
    head = dl.Head.from_hidden(*factors(), **SCHEDULES[schedule]).trained_at(torch.arange(ROWS) > 0)
    with pytest.raises(ValueError, match="outside the mask of trained_at must get no gradient"):
        head.sum_over_tokens(lambda tokens: tokens.log_probs, torch.randint(SIZE, (ROWS,))).loss.backward()


def test_a_nan_comes_through_a_gradient_of_zero():
    hidden, weight = factors()
    hidden.data[0] = math.nan
    dl.linear_token_log_probs(hidden, weight, torch.randint(SIZE, (ROWS,))).log_probs[1:].sum().backward()
    assert weight.grad.isnan().all()


def test_thin_gemms_give_the_same(monkeypatch):
    monkeypatch.setattr(thin_gemms, "_PART_BYTES", 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    inputs, labels = factors(), torch.randint(31, (ROWS,))
    loss = dl.linear_cross_entropy(*inputs, labels, vocab=dl.Vocab(31), chunk_size=7)
    plain = dense.cross_entropy(F.linear(*(each.double() for each in inputs))[:, :31], labels)
    for grads in zip(torch.autograd.grad(loss, inputs), torch.autograd.grad(plain, inputs), strict=True):
        assert_near(*grads)


def random_problem(seed):
    """Every op, with an upstream gradient that is 0 in some rows."""
    draw, rank, ranks = random.Random(seed), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    rows, size, pitch = ranks * draw.randint(1, 6), 13 * ranks - 3, 13
    whole = [
        leaf(torch.randn(shape, dtype=torch.float64)) for shape in ((rows, 5), (pitch * ranks, 5), (pitch * ranks,))
    ]
    labels = torch.randint(size, (rows,)).masked_fill(torch.rand(rows) < 0.2, -100)
    upstream = torch.randn(rows).double() * (torch.rand(rows) < draw.choice([0, 0.4, 0.9]))
    is_split, kind = draw.random() < 0.5, draw.choice(["sum", "told", "log-probs", "losses", "ids", "logits", "hidden"])

    def cut(hidden, *others):
        return [hidden.chunk(ranks)[rank] if is_split else hidden, *(each.chunk(ranks)[rank] for each in others)]

    ours, logits = [leaf(each) for each in cut(*whole)], F.linear(*whole)[:, :size]
    vocab = dl.Vocab(size, dist.group.WORLD)
    options = SCHEDULES[draw.choice(["keep", "recompute", *(["chunk"] * 2 if kind in ("sum", "told") else [])])]
    head = dl.Head.from_hidden(*ours[:2], bias=ours[2], vocab=vocab, sequence_parallel=is_split, **options)
    log_probs, entropy = dense.log_probs_and_entropy(logits, labels)
    if kind in ("sum", "told"):
        head = head.trained_at((upstream != 0) | (torch.rand(rows) < 0.3)) if kind == "told" else head
        found = head.sum_over_tokens(weighted, labels, upstream, entropy=True).loss
        plain, upstream = ((log_probs + 0.1 * entropy) * upstream).sum(), None
    elif kind == "log-probs":
        found, plain = head.token_log_probs(labels).log_probs, log_probs
    elif kind == "losses":
        found, plain = head.cross_entropy(labels, reduction="none"), -log_probs
    elif kind == "ids":
        ids = torch.randint(-1, size, (rows, 3))
        found, plain = head.log_probs_at(ids).sum(1), dense.log_probs_at(logits, ids).sum(1)
    else:
        states, weight = (torch.randn_like(each) for each in whole[:2])
        teacher = (states @ weight.T).chunk(ranks, 1)[rank]
        if kind == "hidden":
            teacher = dl.Head.from_hidden(*cut(states, weight), vocab=vocab, sequence_parallel=is_split)
        found = head.divergence(teacher, kind="jsd", mask=labels >= 0, reduction="none")
        plain = dense.divergence(logits, (states @ weight.T)[:, :size], "jsd", mask=labels >= 0, reduction="none")
    assert_near(found, plain, 1e-10)
    expected = cut(*torch.autograd.grad(plain, whole, upstream))
    for grads in zip(torch.autograd.grad(found, ours, upstream), expected, strict=True):
        assert_near(*grads, 1e-10)


def random_problems():
    for seed in range(70):
        random_problem(seed)


@pytest.mark.parametrize("size", [1, 3])
def test_on_real_ranks(ranks, size):
    ranks(size, random_problems)
