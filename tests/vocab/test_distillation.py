"""``divergence`` and ``log_probs_at``, from logits and from hidden states."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

import nemo_distloss as dl
from tests import dense
from tests.costs import Costs
from tests.dense import assert_near, leaf

KINDS = [{"kind": "forward_kl"}, {"kind": "reverse_kl"}, {"kind": "jsd", "beta": 0.25}]


def random_problem(seed):
    draw, rank, ranks = random.Random(seed), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    size = draw.choice([2, 5, 37, 131])
    pitch = -(-size // ranks)
    width = draw.choice([None, pitch, pitch + 3, size + 1])  # a short tail; padded; whole shards of padding
    columns = slice(rank * (width or pitch), (rank + 1) * (width or pitch))
    total, vocab = width * ranks if width else size, dl.Vocab(size, dist.group.WORLD)
    shape = ranks * draw.randint(0, 3), draw.randint(1, 4)
    split = draw.random() < 0.5
    rows = slice(rank * shape[0] // ranks, (rank + 1) * shape[0] // ranks) if split else slice(None)
    parts = rows, columns, columns
    whole, teacher = (
        [leaf(torch.randn(s, dtype=torch.float64)) for s in ((*shape, h), (total, h), (total,))] for h in (5, 7)
    )
    all_logits = linear(*whole)
    options = {"temperature": draw.choice([1.0, 0.6])}
    schedules = ["auto", "keep", "recompute"]
    if draw.random() < 0.6:
        options |= draw.choice(KINDS) | {"reduction": draw.choice(["none", "sum", "mean"])}
        options["mask"] = draw.choice([None, torch.rand(shape) < 0.7])
        schedules += [] if options["reduction"] == "none" else ["chunk"]
        expected = dense.divergence(all_logits[..., :size], linear(*teacher)[..., :size], **options)
        unfused, fused = dl.divergence, dl.linear_divergence
        with_logits = [linear(*teacher)[..., : draw.choice([size, total])][..., columns]]
        *with_hidden, bias = (x[part] for x, part in zip(teacher, parts, strict=True))
        extra = {"teacher_bias": bias}
    else:
        options["softcap"] = draw.choice([None, 2.0])
        ids = torch.randint(-1, size, (*shape, draw.choice([0, 1, 6]))).masked_fill(torch.rand(*shape, 1) < 0.3, -1)
        expected = dense.log_probs_at(all_logits[..., :size], ids, **options)
        unfused, fused = dl.log_probs_at, dl.linear_log_probs_at
        with_logits, with_hidden, extra = [ids], [ids], {}
    upstream = torch.randn_like(expected)
    logits_grad, *grads = torch.autograd.grad(expected, [all_logits, *whole], upstream)

    logits = leaf(all_logits[..., columns])
    actual = unfused(logits, *with_logits, vocab=vocab, **options)
    assert_near(actual + 1, expected + 1, 1e-11)
    assert_near(*torch.autograd.grad(actual, logits, upstream), logits_grad[..., columns], 1e-9)
    assert torch.equal(logits, all_logits[..., columns])

    hidden, weight, bias = inputs = [leaf(x[part]) for x, part in zip(whole, parts, strict=True)]
    options |= extra | {"bias": bias, "sequence_parallel": split, "vocab": vocab}
    for schedule in schedules:
        chunk_size = None if schedule == "keep" else draw.choice([None, 1, 3])
        head = {"schedule": schedule, "chunk_size": chunk_size, "skip_ignored": draw.random() < 0.5}
        actual = fused(hidden, weight, *with_hidden, **options, **head)
        assert_near(actual + 1, expected + 1, 1e-11)
        for _ in range(2):  # the second backward recomputes
            *ours, none = torch.autograd.grad(
                actual, [*inputs, teacher[1]], upstream, retain_graph=True, allow_unused=True
            )
            assert none is None
            for grad, plain_grad, part in zip(ours, grads, parts, strict=True):
                assert_near(grad, plain_grad[part], 1e-9)


def random_problems():
    for seed in range(60):
        try:
            random_problem(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_problems(ranks, size):
    ranks(size, random_problems)


def each_direction():
    part = slice(None) if dist.get_world_size() == 1 else slice(dist.get_rank(), dist.get_rank() + 1)
    student, teacher = torch.tensor([[[0.3, 0.7]], [[0.8, 0.2]]]).log()[..., part]
    return [dl.divergence(student, teacher, vocab=dl.Vocab(2, dist.group.WORLD), **kind).item() for kind in KINDS]


@pytest.mark.parametrize("size", [1, 2])
def test_which_way_a_divergence_runs(ranks, size):
    assert ranks(size, each_direction) == [pytest.approx([0.53411, 0.58269, 0.09861], abs=1e-5)] * size


def test_minus_infinity_under_the_mask():
    student = leaf(torch.zeros(2, 2))
    teacher = torch.tensor([[0.8, 0.2], [0, 0]]).log()
    loss = dl.divergence(student, teacher, kind="reverse_kl", mask=torch.tensor([True, False]))
    loss.backward()
    assert loss.item() == pytest.approx(0.22314, abs=1e-5)
    assert student.grad.tolist() == [pytest.approx([-0.34657, 0.34657], abs=1e-5), [0, 0]]


@pytest.mark.parametrize("student_is_fused", [False, True])
@pytest.mark.parametrize("teacher_is_fused", [False, True])
def test_either_model_may_be_either_kind_of_head_with_any_strides(student_is_fused, teacher_is_fused):
    hidden, weight = leaf(torch.randn(4, 3, 5)), leaf(torch.randn(37, 5))
    teacher_hidden, teacher_weight, mask = torch.randn(3, 5, 6), torch.randn(37, 6), torch.rand(3, 4) < 0.7

    def head(hidden, weight, view, is_fused):
        if is_fused:
            return dl.Head.from_hidden(view(hidden), weight, chunk_size=2)
        return dl.Head.from_logits(view(linear(hidden, weight)))

    student = head(hidden, weight, lambda x: x.transpose(0, 1), student_is_fused)
    loss = student.divergence(head(teacher_hidden, teacher_weight, lambda x: x[:, 1:], teacher_is_fused), mask=mask)
    teacher_logits = linear(teacher_hidden, teacher_weight)[:, 1:].double()
    expected = dense.divergence(linear(hidden, weight).transpose(0, 1).double(), teacher_logits, mask=mask)
    assert_near(loss, expected)
    for actual, wanted in zip(*(torch.autograd.grad(x, [hidden, weight]) for x in (loss, expected)), strict=True):
        assert_near(actual, wanted)


def test_one_token_without_a_leading_dimension():
    logits, teacher, ids = torch.randn(9), torch.randn(9), torch.tensor([3, 3, -1, 8], dtype=torch.int8)
    assert_near(dl.divergence(logits, teacher, reduction="none"), dense.divergence(logits, teacher))
    assert_near(dl.log_probs_at(logits, ids), dense.log_probs_at(logits, ids.long()))
    assert_near(dl.linear_log_probs_at(logits, torch.eye(9), ids), dense.log_probs_at(logits, ids.long()))


@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)], ids=str)
def test_autocast_checkpointing_and_a_loss_scale(schedule, kind, dtype, tolerance):
    """Unscaled, the fp16 gradient of the logits would underflow."""
    hidden, weight = inputs = leaf(torch.randn(40, 8)), leaf(torch.randn(300, 8) / 3)
    with torch.inference_mode():
        teacher = torch.randn(40, 6), torch.randn(300, 6) / 3

    def ours(hidden, weight):
        with torch.autocast("cpu", dtype):
            head = {"schedule": schedule, "chunk_size": None if schedule == "keep" else 16}
            return dl.linear_divergence(hidden, weight, *teacher, **kind, **head)

    loss = checkpoint(ours, hidden, weight, use_reentrant=False)
    expected = dense.divergence(linear(hidden, weight).double(), linear(*teacher).double().clone(), **kind)
    assert loss.dtype == torch.float32
    assert_near(loss, expected, tolerance)
    for actual, wanted in zip(*(torch.autograd.grad(x * 2**14, inputs) for x in (loss, expected)), strict=True):
        assert_near(actual, wanted, tolerance)


@pytest.mark.parametrize("skip_ignored", [False, True])
def test_a_nan_in_either_model_reaches_nothing_where_it_does_not_count(skip_ignored):
    hidden, weight, teacher_hidden = torch.randn(3, 4), leaf(torch.randn(9, 4)), torch.randn(3, 4)
    hidden[0] = teacher_hidden[1] = math.nan
    mask = torch.tensor([0, 0, 1])
    loss = dl.linear_divergence(hidden, weight, teacher_hidden, weight, mask=mask, skip_ignored=skip_ignored)
    ids = torch.tensor([[-1], [2], [2]])
    (loss + dl.linear_log_probs_at(hidden, weight, ids, skip_ignored=skip_ignored).sum()).backward()
    assert weight.grad.isfinite().all()
    assert dl.linear_divergence(hidden, weight, teacher_hidden, weight, mask=mask * 0) == 0
    assert dl.linear_divergence(hidden, weight, teacher_hidden, weight, mask=torch.tensor([0, 1, 1])).isnan()


def test_the_gradient_at_a_likely_id_is_rounded_once():
    logits, ids = leaf(torch.tensor([[9.0, 0, 1]]), torch.bfloat16), torch.tensor([[0, 0]])
    whole = leaf(logits, torch.float64)
    dl.log_probs_at(logits, ids).sum().backward()
    dense.log_probs_at(whole, ids).sum().backward()
    assert_near(logits.grad, whole.grad, 5e-3)


def test_a_teacher_that_changes_before_backward_is_refused():
    teacher = torch.randn(2, 5)
    loss = dl.divergence(leaf(torch.randn(2, 5)), teacher)
    teacher.add_(1)
    with pytest.raises(RuntimeError, match="teacher's tensors, and one was changed in place"):
        loss.backward()


def other_vocabularies():
    rank, group = dist.get_rank(), dist.group.WORLD
    for size, width, teacher_width, sizes in [
        (None, 8, 9, "18 for the teacher and 16 for the student"),
        (13, 8, 10, r"20 for the teacher and 13 \(padded to 16\) for"),
        (13, 7 - rank, 7, "14 for the teacher and 13 for"),  # which only the second rank can see
    ]:
        vocab = dl.Vocab(size, group)
        with pytest.raises(ValueError, match=sizes):
            dl.divergence(torch.zeros(3, width), torch.zeros(3, teacher_width), vocab=vocab)
        with pytest.raises(ValueError, match=sizes):
            dl.linear_divergence(*(torch.zeros(n, 2) for n in (3, width, 3, teacher_width)), vocab=vocab)


def test_another_vocabulary_is_refused_on_every_rank(ranks):
    ranks(2, other_vocabularies)


def numbers_sent():
    hidden, weight, vocab = leaf(torch.randn(6, 4)), leaf(torch.randn(500, 4)), dl.Vocab(group=dist.group.WORLD)
    with torch.profiler.profile(record_shapes=True) as profile:
        dl.linear_divergence(hidden, weight, hidden, weight, kind="jsd", vocab=vocab).backward()
    sent = [event for event in profile.events() if event.name.startswith("gloo:")]
    return [(event.name.removeprefix("gloo:"), math.prod(event.input_shapes[0])) for event in sent]


def test_the_collectives_move_a_few_numbers_a_row(ranks):
    widths, stats, sums, hidden_grad = 3, (2 * 6 + 1) * 6, 6 * 2, 6 * 4
    expected = [("all_gather", widths), ("all_gather", stats), ("all_reduce", sums), ("all_reduce", hidden_grad)]
    assert ranks(2, numbers_sent)[0] == expected


@pytest.mark.parametrize(
    ("tokens", "options", "products"),
    [(4096, {}, 4), (40960, {}, 4), (4096, {"kind": "jsd"}, 4), (4096, {"reduction": "none"}, 6)],
)
def test_neither_models_logits_are_ever_whole(tokens, options, products):
    hidden, weight = inputs = [torch.empty(n, 512, device="meta", requires_grad=True) for n in (tokens, 50304)]
    with Costs() as found:
        loss = dl.linear_divergence(hidden, weight, *inputs, chunk_size=512, skip_ignored=False, **options)
        torch.autograd.grad(loss.sum(), inputs)
    assert found.multiplications == products * tokens * 512 * 50304
    assert found.peak <= (hidden.nbytes + weight.nbytes) / 2**20 + 256


LOGITS, IDS = torch.zeros(2, 5), torch.zeros(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dl.log_probs_at(LOGITS, IDS + 5), r"ids must be in \[0, 5\), or -1 for none, got 5"),
        (lambda: dl.log_probs_at(LOGITS, IDS + 4, vocab=dl.Vocab(4)), r"ids must be in \[0, 4\)"),
        (lambda: dl.log_probs_at(LOGITS, IDS - 100), "got -100"),
        (lambda: dl.log_probs_at(LOGITS, IDS[:, 0]), r"ids must have shape \(2,\) and one more dimension"),
        (lambda: dl.log_probs_at(LOGITS, IDS.float()), "ids must be an integer tensor"),
        (lambda: dl.linear_log_probs_at(leaf(LOGITS), torch.eye(5), IDS, schedule="chunk"), "only a sum over tokens"),
        (lambda: dl.divergence(LOGITS, torch.zeros(2, 6)), "6 for the teacher and 5 for the student"),
        (lambda: dl.divergence(LOGITS, torch.zeros(3, 5)), r"the student's tokens, \(2,\) on cpu, got \(3,\)"),
        (lambda: dl.divergence(LOGITS, IDS), "teacher_logits must be an fp16"),
        (lambda: dl.divergence(LOGITS, LOGITS, kind="kl"), "kind must be one of 'forward_kl'"),
        (lambda: dl.divergence(LOGITS, LOGITS, beta=0.1), "kind='forward_kl' has no beta"),
        (lambda: dl.divergence(LOGITS, LOGITS, kind="jsd", beta=1), r"beta must be in \(0, 1\)"),
        (lambda: dl.divergence(LOGITS, LOGITS, temperature=0), "temperature must be positive"),
        (lambda: dl.divergence(LOGITS, LOGITS, reduction="batchmean"), "reduction must be one of"),
        (lambda: dl.divergence(LOGITS, LOGITS, mask=torch.tensor([1, 0.5])), "mask must hold booleans, or 0 and 1"),
        (lambda: dl.divergence(LOGITS, LOGITS, mask=torch.ones(2, 1)), r"mask must have shape \(2,\)"),
        (lambda: dl.linear_divergence(LOGITS, LOGITS, LOGITS, LOGITS.T), r"teacher_weight must have shape \(5, 5\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
