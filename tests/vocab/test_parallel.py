"""Values and gradients on real ranks against the dense formula."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import nemo_distloss as dl
from tests import dense
from tests.costs import PRODUCTS
from tests.dense import assert_near, leaf
from tests.ranks import collectives, grid


def random_problem(seed):
    """Draw a vocabulary, its split, a shape and options; check every op on them."""
    draw, rank, ranks = random.Random(seed), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(seed)
    size = draw.choice([2, 5, 37, 131])
    pitch = -(-size // ranks)
    width = draw.choice([None, pitch, pitch + 3, size + 1])  # a short tail; padded; whole shards of padding
    columns = slice(rank * (width or pitch), (rank + 1) * (width or pitch))
    total, vocab = width * ranks if width else size, dl.Vocab(size, dist.group.WORLD)
    shape, ignore_index = (ranks * draw.randint(0, 3), draw.randint(1, 4)), draw.choice([-100, 0, size - 1])
    labels = torch.randint(size, shape).masked_fill(torch.rand(shape) < 0.3, ignore_index)
    whole = [leaf(torch.randn(s, dtype=torch.float64)) for s in ((*shape, 5), (total, 5), (total,))]
    common = {"ignore_index": ignore_index, "softcap": draw.choice([None, 2.0])}
    schedules = ["auto", "keep", "recompute"]
    if draw.random() < 0.6:
        options = common | {"reduction": draw.choice(["none", "sum", "mean"]), "z_loss": draw.choice([0, 0.1])}
        options["label_smoothing"] = draw.choice([0, 0.2])
        options["token_weights"] = draw.choice([None, (torch.rand(shape) - 0.2).relu()])
        plain, unfused, fused = dense.cross_entropy, dl.cross_entropy, dl.linear_cross_entropy
        schedules += [] if options["reduction"] == "none" else ["chunk"]
    else:
        options = common | {"temperature": draw.choice([1.0, 0.6])}

        def stacked(function, **extra):
            return lambda *args, **kwargs: torch.stack(function(*args, **kwargs, **extra)[:2])

        plain = stacked(dense.log_probs_and_entropy)
        unfused, fused = (stacked(f, entropy=True) for f in (dl.token_log_probs, dl.linear_token_log_probs))

    all_logits = torch.nn.functional.linear(*whole)
    expected = plain(all_logits[..., :size], labels, **options)
    upstream = torch.randn_like(expected)
    logits_grad, *grads = torch.autograd.grad(expected, [all_logits, *whole], upstream)

    logits = leaf(all_logits[..., columns])
    actual = unfused(logits, labels, vocab=vocab, **options)
    assert_near(actual, expected, 1e-11)
    assert_near(*torch.autograd.grad(actual, logits, upstream), logits_grad[..., columns], 1e-10)

    split = draw.random() < 0.5
    rows = slice(rank * shape[0] // ranks, (rank + 1) * shape[0] // ranks) if split else slice(None)
    parts = rows, columns, columns
    hidden, weight, bias = inputs = [leaf(x[part]) for x, part in zip(whole, parts, strict=True)]
    for schedule in schedules:
        chunk_size = None if schedule == "keep" else draw.choice([None, 1, 3])
        head = {"schedule": schedule, "chunk_size": chunk_size, "skip_ignored": draw.random() < 0.5}
        actual = fused(hidden, weight, labels, bias=bias, sequence_parallel=split, vocab=vocab, **options, **head)
        assert_near(actual, expected, 1e-11)
        for _ in range(2):  # the second backward recomputes
            ours = torch.autograd.grad(actual, inputs, upstream, retain_graph=True)
            for grad, plain_grad, part in zip(ours, grads, parts, strict=True):
                assert_near(grad, plain_grad[part], 1e-10)

    expected, upstream = all_logits[..., :size].log_softmax(-1), torch.randn_like(all_logits)
    actual, real = dl.vocab_parallel_log_softmax(logits, vocab=vocab), expected[..., columns].shape[-1]
    assert_near(actual[..., :real], expected[..., columns], 1e-11)
    assert (actual[..., real:] == -torch.inf).all()
    (plain_grad,) = torch.autograd.grad(expected, all_logits, upstream[..., :size])
    assert_near(*torch.autograd.grad(actual, logits, upstream[..., columns]), plain_grad[..., columns], 1e-10)


def random_problems():
    for seed in range(60):
        try:
            random_problem(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("size", [1, 2, 3])
def test_random_problems(ranks, size):
    ranks(size, random_problems)


def count_collectives():
    vocab, labels = dl.Vocab(group=dist.group.WORLD), torch.arange(6)
    logits, weight = leaf(torch.randn(6, 4)), leaf(torch.randn(4, 4))
    options = {"vocab": vocab, "label_smoothing": 0.1, "z_loss": 0.1}

    def per_token(**head):
        return dl.linear_token_log_probs(logits, leaf(torch.randn(3000, 4)), labels, vocab=vocab, **head).log_probs

    for function, forward, backward in [
        (lambda: dl.cross_entropy(logits, labels, **options), ["all_gather"], []),
        (lambda: dl.token_log_probs(logits, labels, vocab=vocab, entropy=True).entropy, ["all_gather"], []),
        (lambda: dl.vocab_parallel_log_softmax(logits, vocab=vocab), ["all_gather"], ["all_reduce"]),
        (
            lambda: dl.linear_cross_entropy(logits, weight, labels, chunk_size=3, **options),
            ["all_gather", "all_gather", "all_reduce"],
            [],
        ),
        (lambda: per_token(schedule="keep"), ["all_gather"], ["all_reduce"]),
        (lambda: per_token(schedule="recompute", chunk_size=1), ["all_gather"], ["all_reduce"]),
    ]:
        result, names = collectives(function)
        assert names == forward
        assert collectives(result.sum().backward)[1] == backward


def test_collectives(ranks):
    ranks(2, count_collectives)


class Order(TorchDispatchMode):
    """The GEMMs, and the start of each sum over the ranks and the wait for it, in the order in which they come."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "reduce" in operator.__name__ and operator.namespace == "c10d":
            self.names.append("start")
        elif operator.overloadpacket.__name__ in PRODUCTS:
            self.names.append("GEMM")
        return operator(*args, **(kwargs or {}))


def overlapped(schedule, split, dtype):
    """Each rank has 24 columns, of which the last rank's end in padding, and some rows are masked."""
    torch.manual_seed(0)
    rank, labels = dist.get_rank(), torch.randint(45, (12,)).masked_fill(torch.arange(12) % 5 == 0, -100)
    whole = [leaf(torch.randn(rows, 8).to(dtype), torch.float64) for rows in (12, 48)]
    dense.cross_entropy(whole[0] @ whole[1][:45].T, labels).backward()
    own_rows = slice(6 * rank, 6 * rank + 6) if split else slice(None)
    hidden, weight = leaf(whole[0][own_rows], dtype), leaf(whole[1].chunk(2)[rank], dtype)
    options = {"schedule": schedule, "chunk_size": None if schedule == "keep" else 4, "sequence_parallel": split}
    order, wait = Order(), dist.Work.wait
    with order, mock.patch.object(dist.Work, "wait", lambda work: order.names.append("wait") or wait(work)):
        dl.linear_cross_entropy(hidden, weight, labels, vocab=dl.Vocab(45, dist.group.WORLD), **options).backward()
    assert order.names[order.names.index("start") :] == ["start", "GEMM", "wait"]
    assert_near(hidden.grad, whole[0].grad[own_rows], 1e-12 if dtype == torch.float64 else 5e-3)
    assert_near(weight.grad, whole[1].grad.chunk(2)[rank], 1e-12 if dtype == torch.float64 else 5e-3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("split", [False, True], ids=["all-reduce", "reduce-scatter"])
@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
def test_the_hidden_gradient_is_summed_behind_the_weights_gemm(ranks, schedule, split, dtype):
    ranks(2, overlapped, schedule, split, dtype)


def backward_again(schedule):
    hidden, weight, labels = leaf(torch.randn(3, 8)), leaf(torch.randn(5, 8)), torch.tensor([0, 9, -100, 3, 4, 5])
    options = {"vocab": dl.Vocab(group=dist.group.WORLD), "sequence_parallel": True, "skip_ignored": False}
    loss = dl.linear_cross_entropy(hidden, weight, labels, schedule=schedule, **options)
    first, *later = (torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in range(3))
    torch.testing.assert_close(later, [first, first])


@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
def test_backward_repeats_under_sequence_parallelism(ranks, schedule):
    ranks(2, backward_again, schedule)


def bad_split(size, widths):
    with pytest.raises(ValueError, match=rf"shards .* got \[{widths[0]}, {widths[1]}\]"):
        dl.cross_entropy(
            torch.zeros(1, widths[dist.get_rank()]), torch.tensor([6]), vocab=dl.Vocab(size, dist.group.WORLD)
        )


@pytest.mark.parametrize(("size", "widths"), [(None, (4, 3)), (7, (3, 4)), (9, (4, 4)), (7, (5, 2))])
def test_an_unknown_split_raises_on_every_rank(ranks, size, widths):
    ranks(2, bad_split, size, widths)


def bad_split_with_unequal_plans(widths):
    weight, labels = leaf(torch.zeros(widths[dist.get_rank()], 1)), torch.zeros(1100).long()
    with pytest.raises(ValueError, match=rf"shards .* got \[{widths[0]}, {widths[1]}\]"):
        dl.linear_cross_entropy(torch.zeros(1100, 1), weight, labels, vocab=dl.Vocab(group=dist.group.WORLD))


@pytest.mark.parametrize("widths", [(26000, 20000), (26000, 52000)], ids=["schedules", "chunks"])
def test_the_fused_head_raises_although_the_ranks_plans_differ(ranks, widths):
    ranks(2, bad_split_with_unequal_plans, widths)


def sequence_problem(tp, lengths):
    tp_group, cp_group = grid(tp)
    torch.manual_seed(1)
    shape = (1, sum(lengths)) if lengths else (3, 12)
    labels = torch.randint(11, shape).masked_fill(torch.rand(shape) < 0.3, -100)
    hidden, weight = leaf(torch.randn(*shape, 4).double()), leaf(torch.randn(12, 4).double())
    boundaries = torch.tensor([0, *lengths]).cumsum(0).int() if lengths else None
    columns = slice(tp_group.rank() * 12 // tp, (tp_group.rank() + 1) * 12 // tp)
    options = {"vocab": dl.Vocab(11, tp_group), "cp_group": cp_group, "cu_seqlens": boundaries}
    return hidden, weight, labels, columns, options


def next_token_mean(tp, layout, lengths, cp_grad):
    hidden, weight, labels, columns, options = sequence_problem(tp, lengths)
    whole, weights, cp = leaf(hidden @ weight.T), torch.rand(labels.shape), options["cp_group"]
    pieces = list(zip(*(x.split(lengths or 12, 1) for x in (whole[..., :11], labels, weights)), strict=True))
    logits, targets, kept = (
        torch.cat([piece[i][:, cut] for piece in pieces], 1)
        for i, cut in enumerate([slice(-1), slice(1, None), slice(1, None)])
    )
    expected = dense.cross_entropy(logits, targets, token_weights=kept, label_smoothing=0.1)
    expected.backward()
    positions = dense.zigzag(lengths or [12], cp.rank(), cp.size())
    if layout == "contiguous":
        positions = torch.arange(labels.shape[1]).chunk(cp.size())[cp.rank()]
    local = leaf(whole[:, positions, columns])
    options |= {"layout": layout, "cp_grad": cp_grad, "token_weights": weights, "label_smoothing": 0.1}
    loss = dl.dist_cross_entropy(local, labels, **options)
    loss.backward()
    assert_near(loss, expected, 1e-12)
    assert_near(local.grad, whole.grad[:, positions, columns] * (cp.size() if cp_grad == "mean" else 1), 1e-12)


@pytest.mark.parametrize(("tp", "cp"), [(1, 1), (1, 2), (1, 3), (2, 2)])
@pytest.mark.parametrize("layout", ["zigzag", "contiguous"])
@pytest.mark.parametrize(("lengths", "cp_grad"), [(None, "mean"), ([12, 0, 24, 12], "sum")])
def test_dist_cross_entropy(ranks, tp, cp, layout, lengths, cp_grad):
    ranks(tp * cp, next_token_mean, tp, layout, lengths, cp_grad)


class Policy(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight.detach().clone())

    def forward(self, hidden, labels, fused, **options):
        if fused:
            group = options["vocab"].group
            hidden = hidden.chunk(group.size(), 1)[group.rank()]
            return dl.linear_compute_log_probs(hidden, self.weight, labels, sequence_parallel=True, **options)
        return dl.compute_log_probs(hidden @ self.weight.T, labels, **options)


def sequence_log_probs(tp, lengths, fused, cp_grad):
    hidden, weight, labels, columns, options = sequence_problem(tp, lengths)
    tokens, _ = dense.log_probs_and_entropy(hidden @ weight[:11].T, labels, temperature=0.8)
    sums, counts = (
        torch.stack([part.sum() for part in x[0].split(lengths)]) if lengths else x.sum(1)
        for x in (tokens, labels >= 0)
    )
    (sums.sin().sum() + tokens.square().sum()).backward()

    cp, policy = options["cp_group"], Policy(weight[columns])
    positions = dense.zigzag(lengths or [12], cp.rank(), cp.size())
    # torch's DDP averages gradients; Megatron's, in its per-token mode, adds them.
    model = torch.nn.parallel.DistributedDataParallel(policy, process_group=cp) if cp_grad == "mean" else policy
    options |= {"per_token": True, "temperature": 0.8, "cp_grad": cp_grad}
    result = model(hidden.detach()[:, positions], labels[:, positions], fused, **options)
    (result.sums.sin().sum() + result.per_token.square().sum()).backward()
    if cp_grad == "sum":
        dist.all_reduce(policy.weight.grad, group=cp)
    assert_near(result.sums, sums, 1e-12)
    assert result.lengths.dtype == torch.int64
    assert torch.equal(result.lengths, counts)
    assert_near(result.per_token, tokens[:, positions], 1e-12)
    assert_near(policy.weight.grad, weight.grad[columns], 1e-11)


@pytest.mark.parametrize(("tp", "cp"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("lengths", [None, [4, 0, 12, 8]])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("cp_grad", ["sum", "mean"])
def test_sequence_log_probs(ranks, tp, cp, lengths, fused, cp_grad):
    ranks(tp * cp, sequence_log_probs, tp, lengths, fused, cp_grad)


def compiled():
    vocab = dl.Vocab(20, dist.group.WORLD)

    def function(logits, labels):
        tokens = dl.token_log_probs(logits, labels, vocab=vocab, entropy=True, temperature=0.5)
        return dl.cross_entropy(logits, labels, vocab=vocab, z_loss=0.1) + (tokens.log_probs * tokens.entropy).sum()

    torch.compiler.reset()
    traced = torch.compile(function, fullgraph=True, backend="aot_eager")
    for rows in (3, 5):
        logits, labels = leaf(torch.randn(rows, 22 // dist.get_world_size())), torch.arange(rows) * 4
        actual, expected = traced(logits, labels), function(logits, labels)
        assert_near(actual, expected)
        assert_near(*(torch.autograd.grad(loss, logits)[0] for loss in (actual, expected)))


@pytest.mark.parametrize("size", [1, 2])
def test_torch_compile_traces_one_graph(ranks, size):
    ranks(size, compiled)
