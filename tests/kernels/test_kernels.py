"""The same tests on every backend. Without a GPU, Triton runs through its interpreter."""

import importlib.util
import math

import pytest
import torch

import nemo_distloss as dl
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.backends import select
from nemo_distloss.kernels.interface import ARGMAX, RowSpec
from tests import dense
from tests.dense import assert_near, leaf

TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=["cpu", "torch", "triton"], autouse=True)
def backend(request, monkeypatch):
    if request.param == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    monkeypatch.setenv("DISTLOSS_BACKEND", request.param)
    with torch.device("cuda" if request.param != "cpu" and torch.cuda.is_available() else "cpu"):
        yield request.param


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("width", "size"), [(1, 1), (37, 37), (256, 250), (9001, 8999)])
@pytest.mark.parametrize("softcap", [None, 7.0])
def test_every_option_matches_the_formula(dtype, width, size, softcap):
    logits, labels = leaf(torch.randn(4, width) * 4, dtype), torch.tensor([0, size - 1, -100, size // 2])
    upstream, weights = torch.randn(3, 4), torch.rand(4)
    loss = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": softcap, "token_weights": weights, "reduction": "none"}
    transform, vocab, whole = {"temperature": 0.7, "softcap": softcap}, dl.Vocab(size), leaf(logits, torch.float64)
    tokens = dl.token_log_probs(logits, labels, vocab=vocab, entropy=True, **transform)
    ours = dl.cross_entropy(logits, labels, vocab=vocab, **loss), tokens.log_probs, tokens.entropy
    real = whole[:, :size]
    plain = dense.cross_entropy(real, labels, **loss), *dense.log_probs_and_entropy(real, labels, **transform)
    for actual, expected, grad in zip(ours, plain, upstream, strict=True):
        assert actual.dtype == torch.promote_types(dtype, torch.float32)
        assert_near(actual + 1, expected + 1, TOLERANCE[actual.dtype])
        (ours_grad,) = torch.autograd.grad((actual * grad).sum(), logits, retain_graph=True)
        (plain_grad,) = torch.autograd.grad((expected * grad).sum(), whole, retain_graph=True)
        assert ours_grad.dtype == dtype
        assert not ours_grad[:, size:].any()
        if size > 1:
            assert_near(ours_grad, plain_grad, TOLERANCE[dtype])


VIEWS = {
    "transposed": lambda x: x[0].transpose(0, 1),
    "sliced": lambda x: x[0, :, :-1],
    "odd row stride": lambda x: x[0, 0, :, 1:38],
    "strided columns": lambda x: x[0, 0, :, ::2],
    "four dimensions": lambda x: x.permute(2, 0, 1, 3),
    "one row": lambda x: x[0, 0, 0],
}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides(view, overwrite):
    source = leaf(torch.randn(2, 2, 3, 80))
    whole, logits = leaf(source, torch.float64), view(source * 1)
    labels = torch.randint(37, logits.shape[:-1])
    dl.cross_entropy(logits, labels, overwrite_logits=overwrite).backward()
    dense.cross_entropy(view(whole), labels).backward()
    assert_near(source.grad, whole.grad)
    assert torch.equal(logits, view(source)) != overwrite


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_masks_select(dtype, poison):
    logits = torch.randn(3, 100, dtype=dtype)
    logits[:, 90:] = logits[1] = logits[2, 5] = poison
    logits.requires_grad_()
    losses = dl.cross_entropy(logits, torch.tensor([3, -100, 3]), vocab=dl.Vocab(90), reduction="none")
    losses.backward(torch.tensor([1, math.nan, 1], dtype=losses.dtype))
    assert losses[0].isfinite()
    assert logits.grad[0].isfinite().all()
    assert losses[1] == 0
    assert not logits.grad[1].any()
    assert not losses[2].isfinite()
    assert logits.grad[2].isnan().any()


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_minus_infinity_has_probability_zero_unless_it_is_capped(softcap):
    values = torch.randn(2, 9000)
    values[0, :8500] = values[1, 10::3] = -math.inf
    logits, whole, labels = leaf(values), leaf(values, torch.float64), torch.tensor([8600, 2])
    tokens = dl.token_log_probs(logits, labels, entropy=True, softcap=softcap)
    log_probs, entropy = dense.log_probs_and_entropy(whole, labels, softcap=softcap)
    assert_near(tokens.entropy, entropy)
    (tokens.log_probs + tokens.entropy).sum().backward()
    (log_probs + entropy).sum().backward()
    assert_near(logits.grad, whole.grad)
    assert dl.cross_entropy(logits, labels, label_smoothing=0.1, softcap=softcap).isinf() == (softcap is None)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_smoothing_over_logits_at_the_lowest_number_is_finite(dtype):
    values, labels = torch.randn(1, 40, 300, dtype=dtype), torch.randint(100, (1, 40))
    values[..., 100:] = torch.finfo(dtype).min
    logits, whole = leaf(values), leaf(values, torch.float64)
    log_probs = whole[0, :-1].log_softmax(-1)
    losses = -0.9 * log_probs[range(39), labels[0, 1:]] - 0.1 * (log_probs / 300).sum(-1)
    expected = (losses / 39).sum()
    expected.backward()
    for loss in (
        dl.cross_entropy(logits[:, :-1], labels[:, 1:], label_smoothing=0.1),
        dl.dist_cross_entropy(logits, labels, label_smoothing=0.1),
    ):
        assert loss.item() == pytest.approx(expected.item(), 1e-5)
        assert_near(torch.autograd.grad(loss, logits)[0], whole.grad, TOLERANCE[dtype])


def test_large_logits_keep_their_digits():
    logits, labels = leaf(torch.randn(2, 300) + 1e4), torch.tensor([1, 2])
    whole = leaf(logits, torch.float64)
    ours = dl.token_log_probs(logits, labels, temperature=0.3).log_probs
    plain, _ = dense.log_probs_and_entropy(whole, labels, temperature=0.3)
    assert_near(ours, plain, 1e-6)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y, x in ((ours, logits), (plain, whole))), 1e-6)


def test_argmax_is_the_first_of_the_largest_real_columns():
    logits = torch.zeros(3, 9000)
    logits[0, [4500, 4501, 8800]] = logits[1, 8989] = 1
    logits[:, 8990:] = 2
    stats = ops.row_stats(logits, torch.zeros(3, dtype=torch.int64), *RowSpec(100, 8990, with_argmax=True))
    assert stats[:, ARGMAX].tolist() == [4600, 9089, 100]


def test_many_rows_walk_whole_and_repeat_exactly(monkeypatch, backend):
    if backend == "triton":
        monkeypatch.setattr("nemo_distloss.kernels.triton.common._PROGRAMS", 1)  # so that five rows are many
    logits, labels = leaf(torch.randn(5, 20000) + torch.linspace(0, 9, 20000)), torch.randint(20000, (5,))
    whole, runs = leaf(logits, torch.float64), []
    for _ in range(2):
        tokens = dl.token_log_probs(logits, labels, entropy=True)
        runs.append((tokens.entropy, *torch.autograd.grad((tokens.log_probs + tokens.entropy).sum(), logits)))
    log_probs, entropy = dense.log_probs_and_entropy(whole, labels)
    assert_near(runs[0][0], entropy)
    assert_near(runs[0][1], *torch.autograd.grad((log_probs + entropy).sum(), whole))
    assert all(map(torch.equal, *runs))


def test_offsets_past_two_to_the_31():
    """Only the two rows are ever touched, so on a CPU the 4 GiB between them cost nothing."""
    logits = torch.empty(2**31 + 128, dtype=torch.bfloat16).as_strided((3, 64), (2**30 + 8, 1))
    logits.copy_(torch.randn(3, 64))
    whole, labels = leaf(logits, torch.float64), torch.tensor([1, 2, 3])
    torch.autograd.grad(dl.cross_entropy(logits.requires_grad_(), labels, overwrite_logits=True), logits)
    dense.cross_entropy(whole, labels).backward()
    assert_near(logits, whole.grad, TOLERANCE[torch.bfloat16])


def test_overwritten_logits_cannot_be_used_again():
    logits, labels = leaf(torch.randn(3, 9)) * 1, torch.tensor([1, 2, 3])
    earlier = logits.square().sum()  # saves the logits, and runs after our backward
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (earlier + dl.cross_entropy(logits, labels, overwrite_logits=True)).backward()


@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
def test_the_fused_head_runs_between_products(schedule):
    hidden, weight, labels = leaf(torch.randn(7, 8)), leaf(torch.randn(133, 8)), torch.randint(130, (7,))
    whole = leaf(hidden, torch.float64), leaf(weight, torch.float64)
    head = {"schedule": schedule, "chunk_size": None if schedule == "keep" else 4}
    dl.linear_cross_entropy(hidden, weight, labels, vocab=dl.Vocab(130), z_loss=0.1, **head).backward()
    dense.cross_entropy(whole[0] @ whole[1][:130].T, labels, z_loss=0.1).backward()
    assert_near(hidden.grad, whole[0].grad)
    assert_near(weight.grad, whole[1].grad)


def test_shards_are_finished_into_whole_rows():
    logits, labels = torch.randn(15, 90) * 3, torch.randint(80, (15,))
    logits[0, :30], logits[1, [35, 70]], labels[0], labels[2] = -math.inf, 20, 40, -1
    specs = [
        RowSpec(start, valid, 0.5, 0.0, True, True, True) for start, valid in [(0, 30), (30, 30), (60, 20), (90, 0)]
    ]
    parts = [ops.row_stats(logits[:, spec.start : spec.start + 30], labels, *spec) for spec in specs]
    rows = torch.randperm(150) % 15  # more than one block, for the price of a few rows' statistics
    logits, labels = logits[rows], labels[rows]
    padded = torch.nn.functional.pad(torch.stack(parts)[:, rows], (0, 0, 0, 3))  # as the all-gather leaves them
    _, *fields, argmax = ops.finish_rows(padded[:, :150], labels, 0.5, 80)
    z, counts = logits[:, :80].double() / 2, labels >= 0
    log_prob, entropy = dense.log_probs_and_entropy(z, labels, ignore_index=-1)
    expected = log_prob, z.logsumexp(1) * counts, z.log_softmax(1).mean(1) * counts, entropy
    for actual, wanted in zip(fields, expected, strict=True):
        assert_near(actual.clamp(min=-1e3), wanted.clamp(min=-1e3))
    assert torch.equal(argmax, torch.where(counts, z.argmax(1), -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [3, 37, 4099])
def test_aligned_rows_that_end_inside_a_vector_leave_their_neighbours_alone(dtype, width):
    memory = torch.full((3, 4160), math.nan, dtype=dtype)
    memory[:, :width] = torch.randn(3, width)
    logits, labels = memory[:, :width].requires_grad_(), torch.tensor([width - 1, -100, 0])
    whole = leaf(logits, torch.float64)
    loss, expected = dl.cross_entropy(logits, labels, overwrite_logits=True), dense.cross_entropy(whole, labels)
    assert_near(loss, expected)
    assert_near(torch.autograd.grad(loss, logits)[0], torch.autograd.grad(expected, whole)[0], TOLERANCE[dtype])
    assert memory[:, width:].isnan().all()


@pytest.mark.parametrize("for_mean", [False, True])
@pytest.mark.parametrize("weight_dtype", [None, torch.bool, torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_masking_tokens(weight_dtype, for_mean):
    labels, weights = torch.randint(9, (2, 2500)), torch.randint(3, (2500, 2)).T.to(weight_dtype or torch.float32)
    labels[0, :2], weights[0, :2] = torch.tensor([-5, -(2**63)]), 1
    unmasked = (labels != 7) & (weights != 0) if weight_dtype else labels != 7
    expected = unmasked * weights.double() if weight_dtype else unmasked.double()
    if weights.is_floating_point():
        weights[labels == 7] = math.nan
    found, scaled = ops.mask_tokens(labels, weights if weight_dtype else None, 7, torch.float32, for_mean)
    assert (found[0, :2] > 2**24).all()  # a wrong label stays wrong
    assert torch.equal(found[:, 2:], torch.where(unmasked, labels, -1)[:, 2:])
    assert_near(scaled, expected / expected.sum() if for_mean else expected)
    assert not ops.mask_tokens(labels * 0 + 7, None, 7, torch.float32, for_mean)[1].any()


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_unmasked_rows_come_first_and_keep_their_order(share):
    labels = torch.randint(9, (5000,)).masked_fill(torch.rand(5000) < share, -1)
    order, in_order, count = ops.unmasked_first(labels)
    assert torch.equal(order, torch.cat([(labels >= 0).nonzero(), (labels < 0).nonzero()])[:, 0])
    assert torch.equal(in_order, labels[order])
    assert count == (labels >= 0).sum()


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_gemm_rounds_no_sum(add, transposed):
    """In fp16, since Triton's interpreter cannot multiply bf16."""
    left, right, memory = torch.randn(1160, 70).half(), torch.randn(70, 130).half(), torch.randn(1160, 136)
    left = left.T.contiguous().T if transposed else left
    expected = memory.double()
    expected[:, :130] = add * expected[:, :130] + left.double() @ right.double()
    multiply = ops.wide_matmul_ if memory.is_cuda else select(memory.device)[1].wide_matmul
    multiply(memory[:, :130], left, right, add)
    assert_near(memory, expected, 2e-6)


def test_opcheck():
    logits, labels, spec = torch.randn(2, 3, 11), torch.tensor([0, 5, -1, 9, 2, 2]), RowSpec(0, 10, 0.5, 3.0, True)
    torch.library.opcheck(ops.row_stats, (logits, labels, *spec))
    for op in (ops.row_grad, ops.row_grad_):
        torch.library.opcheck(op, (logits.transpose(0, 1), labels, torch.randn(6, 5), *spec))
    stats = ops.row_stats(logits, labels, *spec)
    torch.library.opcheck(ops.mask_tokens, (labels.view(2, 3).T, torch.rand(3, 2), -1, torch.float32, True))
    torch.library.opcheck(ops.unmasked_first, (labels,))
    torch.library.opcheck(ops.finish_rows, (stats[None], labels, 0.5, 10))
    torch.library.opcheck(ops.grad_factors, (stats, labels, 0.5, 10, torch.ones(()).expand(6), None, None, stats[:, 0]))


KINDS = [{"kind": "forward_kl"}, {"kind": "reverse_kl"}, {"kind": "jsd", "beta": 0.3}]


def assert_divergences_match(logits, teacher, kind, size=None, softcaps=(None, None)):
    mask, upstream, whole = torch.arange(len(logits)) != 1, torch.randn(len(logits)), leaf(logits, torch.float64)
    heads = dl.Head.from_logits(logits, vocab=dl.Vocab(size)), dl.Head.from_logits(teacher)
    heads[0].source.softcap, heads[1].source.softcap = softcaps
    options = {"temperature": 0.7, "mask": mask, "reduction": "none", **kind}
    actual = heads[0].divergence(heads[1], **options)
    real = [dense.transformed(x[:, :size], softcap=cap) for x, cap in zip((whole, teacher.double()), softcaps)]  # noqa: B905
    expected = dense.divergence(*real, **options)
    assert_near(actual + 1, expected + 1, TOLERANCE[actual.dtype])
    (grad,) = torch.autograd.grad(actual, logits, upstream.to(actual.dtype))
    assert_near(grad + 1e-3, torch.autograd.grad(expected, whole, upstream.double())[0] + 1e-3, TOLERANCE[grad.dtype])
    assert not grad[1].any()


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("width", "size", "softcaps"), [(37, 37, (None, None)), (256, 250, (7.0, 3.0)), (9001, 8999, (None, None))]
)
def test_each_divergence_matches_the_formula(kind, dtype, width, size, softcaps):
    logits, teacher = (3 * torch.randn(2, 4, width)).to(dtype)
    assert_divergences_match(leaf(logits), teacher, kind, size, softcaps)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("teacher_dtype", TOLERANCE, ids=str)
def test_the_teacher_may_have_another_dtype(dtype, teacher_dtype):
    logits, teacher = leaf(3 * torch.randn(3, 100), dtype), (3 * torch.randn(3, 200)).to(teacher_dtype)[:, ::2]
    assert_divergences_match(logits, teacher, KINDS[2])


@pytest.mark.parametrize(
    ("kind", "in_student", "in_teacher"),
    [(0, False, True), (1, True, False), (2, True, False), (2, False, True), *((n, True, True) for n in range(3))],
)
def test_a_column_of_probability_zero_adds_nothing(kind, in_student, in_teacher):
    logits, teacher = torch.randn(2, 3, 100)
    logits[:, ::3] -= math.inf if in_student else 0
    teacher[:, ::3] -= math.inf if in_teacher else 0
    assert_divergences_match(leaf(logits), teacher, KINDS[kind])


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model", [0, 1])
def test_a_nan_in_a_divergence_comes_through_where_it_counts(kind, dtype, model):
    both = torch.randn(2, 2, 100, dtype=dtype)
    both[model, :, 5] = math.nan
    logits = leaf(both[0])
    values = dl.divergence(logits, both[1], mask=torch.tensor([True, False]), reduction="none", **kind)
    values.backward(torch.tensor([1, math.nan]))
    assert values[0].isnan()
    assert logits.grad[0].isnan().any()
    assert values[1] == 0
    assert not logits.grad[1].any()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("softcap", [None, 7.0])
@pytest.mark.parametrize("size", [3, 300])
def test_log_probs_at_matches_the_formula(dtype, softcap, size):
    logits, ids = (
        leaf(torch.randn(3, size + 2) * 4, dtype),
        torch.tensor([[0, 2, 1, 2], [-1] * 4, [-1, size - 1, 0, 0]]),
    )
    whole, upstream, transform = (
        leaf(logits, torch.float64),
        torch.randn(3, 4),
        {"temperature": 0.7, "softcap": softcap},
    )
    actual = dl.log_probs_at(logits, ids, vocab=dl.Vocab(size), **transform)
    expected = dense.log_probs_at(whole[:, :size], ids, **transform)
    assert_near(actual, expected, TOLERANCE[actual.dtype])
    for values in (actual, expected):
        (values * upstream).sum().backward()
    assert_near(logits.grad, whole.grad, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("width", "count"), [(1, 1), (37, 3), (600, 11)])
def test_a_support_matches_the_formula_and_repeats_exactly(dtype, width, count):
    inputs = [leaf(torch.randn(shape) / width**0.25, dtype) for shape in ((12, width), (9, width), (9,))]
    labels = torch.randint(8, (12,)).index_fill(0, torch.tensor([3]), -100)
    support, upstream = torch.randint(-1, 8, (12, count)).index_fill(1, torch.tensor([0]), 2), torch.randn(2, 12)
    found = dl.linear_token_log_probs(*inputs[:2], labels, bias=inputs[2], support=support, entropy=True)
    ours, whole = torch.stack(found[:2]), [leaf(each, torch.float64) for each in inputs]
    plain = torch.stack(dense.over_support(torch.nn.functional.linear(*whole), labels, support))
    assert_near(ours, plain, TOLERANCE[ours.dtype])
    first, second = (torch.autograd.grad((ours * upstream).sum(), inputs, retain_graph=True) for _ in range(2))
    for grad, again, expected in zip(first, second, torch.autograd.grad((plain * upstream).sum(), whole), strict=True):
        assert_near(grad, expected, TOLERANCE[dtype])
        assert torch.equal(grad, again)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gathered_sums_add_to_any_dtype_and_skip_what_has_no_scale(dtype):
    source, out = (
        torch.randn(3, 40).bfloat16().index_fill(0, torch.tensor([1]), math.nan),
        torch.ones(3, 40, dtype=dtype),
    )
    index, scales = torch.tensor([1, 0, 1, 2, 2]), torch.tensor([9, 2, 0, -1, 0.5])
    ops.gathered_sums_(out, source, index, scales, torch.tensor([1, 4, 4, 5]), True)
    first, _, last = source.double()
    assert_near(out, 1 + torch.stack([2 * first - last, 0 * first, last / 2]), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("level", [-3e4, -200, 0, 50, 3e4])
def test_logits_of_any_sign_and_size_and_a_certain_label(dtype, level):
    logits = leaf((torch.randn(2, 4096) * 3 + level).index_fill(1, torch.tensor([5]), -math.inf), dtype)
    logits.data[1, 7] += 2000
    labels, whole = torch.tensor([9, 7]), leaf(logits, torch.float64)
    ours, plain = (
        dl.cross_entropy(logits, labels, reduction="none"),
        dense.cross_entropy(whole, labels, reduction="none"),
    )
    assert_near(ours, plain, 3e-6)
    assert ours[1] == 0
    assert_near(
        torch.autograd.grad(ours.sum(), logits)[0], torch.autograd.grad(plain.sum(), whole)[0], TOLERANCE[dtype]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gradient_too_large_for_the_cache_is_the_same(backend, dtype):
    if backend != "cpu":
        pytest.skip("only the C++ kernel writes it in another way")
    row, labels = torch.randn(1, 2**16 + 8).to(dtype), torch.zeros(512, dtype=torch.int64)
    small, large = leaf(row), row.expand(512, -1).requires_grad_()
    dl.cross_entropy(small, labels[:1], reduction="sum").backward()
    (grad,) = torch.autograd.grad(dl.cross_entropy(large, labels, reduction="sum"), large)
    assert (grad == small.grad).all()
