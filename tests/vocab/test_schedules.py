"""The fused head keeps the rules under every schedule, in one process."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nemo_distloss as dl
from nemo_distloss.kernels import ops
from nemo_distloss.vocab.head import plan
from tests import dense
from tests.costs import Costs
from tests.dense import assert_near, leaf


@pytest.fixture
def head():
    return leaf(torch.randn(10, 8)), leaf(torch.randn(33, 8)), torch.randint(33, (10,))


@pytest.fixture(params=["keep", "chunk", "recompute"])
def options(request):
    return {"schedule": request.param, "chunk_size": None if request.param == "keep" else 3}


def plain_grads(hidden, weight, labels, **options):
    whole = leaf(hidden, torch.float64), leaf(weight, torch.float64)
    return torch.autograd.grad(dense.cross_entropy(whole[0] @ whole[1].T, labels, **options), whole)


@pytest.mark.parametrize(
    ("options", "ignored", "frozen", "products"),
    [
        ({}, 0, False, 3),
        ({}, 5, False, 1.5),
        ({}, 0, True, 2),
        ({"chunk_size": 4}, 0, False, 3),
        ({"chunk_size": 4}, 0, True, 2),
        ({"chunk_size": 4, "token_weights": leaf(torch.ones(10))}, 0, False, 3),
        ({"skip_ignored": False}, 5, False, 3),
        ({"reduction": "none"}, 0, False, 3),
        ({"reduction": "none", "chunk_size": 4}, 0, False, 4),
        ({"schedule": "recompute"}, 5, False, 2),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_head_multiplies_no_more_than_it_must(head, options, ignored, frozen, products, dtype):
    hidden, weight, labels = leaf(head[0], dtype), leaf(head[1], dtype), head[2]
    labels[:ignored] = -100
    with Costs() as found:
        dl.linear_cross_entropy(hidden, weight.requires_grad_(not frozen), labels, **options).sum().backward()
    assert found.multiplications == products * 10 * 8 * 33


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_many_tiles(monkeypatch, options, dtype, tolerance, skip_ignored):
    monkeypatch.setattr(plan, "_CPU_TILE", plan.Tile(rows=2, columns=64))
    inputs = [leaf(torch.randn(shape) / 2, dtype) for shape in ((19, 8), (340, 8), (340,))]
    labels = torch.randint(301, (19,)).index_fill(0, torch.tensor([0, 7]), -100)
    loss = {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 4.0}
    head = {"bias": inputs[2], "vocab": dl.Vocab(301), "skip_ignored": skip_ignored, **options}
    ours = dl.linear_cross_entropy(*inputs[:2], labels, **loss, **head)
    plain = dense.cross_entropy(torch.nn.functional.linear(*(x.double() for x in inputs))[:, :301], labels, **loss)
    assert_near(ours, plain, tolerance)
    for grads in zip(torch.autograd.grad(ours, inputs), torch.autograd.grad(plain, inputs), strict=True):
        assert_near(*grads, tolerance)


@pytest.mark.parametrize("schedule", ["auto", "chunk", "recompute"])
@pytest.mark.parametrize("chunk_size", [1, 7, 150])
def test_chunk_size_bounds_the_logits(monkeypatch, schedule, chunk_size):
    held, row_stats = [], ops.row_stats
    monkeypatch.setattr(
        ops, "row_stats", lambda x, *args: held.append(x.untyped_storage().nbytes()) or row_stats(x, *args)
    )
    hidden, weight, labels = leaf(torch.randn(200, 4)), leaf(torch.randn(640, 4)), torch.randint(640, (200,))
    dl.linear_cross_entropy(hidden, weight, labels, schedule=schedule, chunk_size=chunk_size).backward()
    assert max(held) <= chunk_size * 640 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(head, options, reentrant):
    calls = []

    def loss(*inputs):
        calls.append(1)
        return dl.linear_cross_entropy(*inputs, z_loss=0.1, **options)

    checkpoint(loss, *head, use_reentrant=reentrant).backward()
    assert len(calls) == 2
    for tensor, grad in zip(head, plain_grads(*head, z_loss=0.1), strict=False):
        assert_near(tensor.grad, grad)


def test_the_compiler_steps_around_the_head(head, options):
    torch.compiler.reset()
    loss = torch.compile(lambda x, *rest: dl.linear_cross_entropy(x * 1, *rest, **options) * 1, backend="aot_eager")
    loss(*head).backward()
    for tensor, grad in zip(head, plain_grads(*head), strict=False):
        assert_near(tensor.grad, grad)


def test_autocast_multiplies_in_its_dtype_and_sums_in_fp32(head, options):
    with torch.autocast("cpu", torch.bfloat16):
        loss = dl.linear_cross_entropy(*head, **options)
        assert_near(loss, dl.cross_entropy(head[0] @ head[1].T, head[2]))
    loss.backward()
    assert loss.dtype == torch.float32
    assert not torch.equal(head[1].grad, head[1].grad.bfloat16().float())
    assert_near(head[1].grad, plain_grads(*head)[1], 3e-2)


def test_bf16_gradients_are_rounded_once(options):
    hidden, weight = (leaf(torch.randn(rows, 16) / 4, torch.bfloat16) for rows in (1500, 20))
    labels = torch.zeros(1500, dtype=torch.int64)
    dl.linear_cross_entropy(hidden, weight, labels, **options).backward()
    assert_near(weight.grad, plain_grads(hidden, weight, labels)[1], 5e-3)  # 500 sums in bf16 would be far off


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("token_weight", "loss_scale"), [(1e-8, 1e7), (1e6, 1e-7)])
def test_fp16_neither_underflows_nor_overflows_before_the_loss_scale(head, options, autocast, token_weight, loss_scale):
    hidden, weight, labels = leaf(head[0], torch.float16), leaf(head[1], torch.float16), head[2]
    weights = torch.logspace(0, 3, 10)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = dl.linear_cross_entropy(
            hidden, weight, labels, reduction="sum", token_weights=weights * token_weight, **options
        )
    (loss * loss_scale).backward()
    expected = plain_grads(hidden, weight, labels, reduction="sum", token_weights=weights / 10)
    for tensor, grad in zip((hidden, weight), expected, strict=True):
        assert_near(tensor.grad, grad, 3e-2 if autocast else 1e-2)


def test_token_weights_get_a_gradient(head, options):
    hidden, weight, labels = head
    ours, plain = leaf(torch.arange(1.0, 11)), leaf(torch.arange(1.0, 11))
    dl.linear_cross_entropy(*head, token_weights=ours, **options).backward()
    dense.cross_entropy(hidden @ weight.T, labels, token_weights=plain).backward()
    assert_near(ours.grad, plain.grad)


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize("padding", [3, 7, 20], ids="{} padding rows".format)  # from 7 on, the GEMMs run on 40 columns
def test_nan_in_padding_rows_and_at_weight_zero_reaches_nothing(head, options, skip_ignored, padding):
    hidden, weight, labels = (x.detach() for x in head)
    expected = plain_grads(hidden[1:], weight, labels[1:])
    hidden[0], labels[0] = math.nan, 10**6
    hidden, weight = leaf(hidden), leaf(torch.cat([weight, torch.full((padding, 8), math.nan)]))
    options |= {"vocab": dl.Vocab(33), "token_weights": torch.arange(10) > 0, "skip_ignored": skip_ignored}
    dl.linear_cross_entropy(hidden, weight, labels, **options).backward()
    assert_near(hidden.grad, torch.cat([torch.zeros(1, 8), expected[0]]))
    assert_near(weight.grad, torch.cat([expected[1], torch.zeros(padding, 8)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_where_nothing_counts_the_gradients_are_zero(head, options, dtype):
    inputs = leaf(head[0], dtype), leaf(head[1], dtype)
    loss = dl.linear_cross_entropy(*inputs, torch.full((10,), -100), **options)
    assert loss == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, inputs))


def test_one_token_without_a_leading_dimension(head, options):
    hidden, weight, labels = leaf(head[0][0]), head[1], head[2][0]
    dl.linear_cross_entropy(hidden, weight, labels, **options).backward()
    assert_near(hidden.grad, plain_grads(hidden, weight, labels)[0])


def test_no_grad_and_inference_mode(head, options):
    expected = dense.cross_entropy(head[0] @ head[1].T, head[2])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near(dl.linear_cross_entropy(*head, **options), expected)


def test_results_may_be_changed_in_place(head, options):
    loss = dl.linear_cross_entropy(*head, **options)
    loss /= 4  # as Megatron's schedule does
    loss.backward()
    assert_near(head[1].grad * 4, plain_grads(*head)[1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"schedule": "fast"}, ValueError, "schedule must be one of 'auto', 'keep', 'chunk', 'recompute', got 'fast'"),
        ({"schedule": "chunk", "reduction": "none"}, ValueError, "serves only a sum over tokens"),
        ({"schedule": "keep", "chunk_size": 9}, ValueError, "all 10 tokens at once, and chunk_size=9"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"chunk_size": 2.5}, TypeError, "chunk_size must be an integer"),
    ],
)
def test_a_schedule_that_cannot_serve_is_refused(head, options, error, message):
    with pytest.raises(error, match=message):
        dl.linear_cross_entropy(*head, **options)


@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
def test_fresh_memory_reaches_no_gradient(schedule):
    """With AMX, a bf16 product reads past the end of a row of odd length."""
    hidden, weight = inputs = [leaf(torch.randn(rows, 33), torch.bfloat16) for rows in (130, 1061)]
    teacher_hidden = torch.randn(130, 33).bfloat16()
    teacher_hidden[20] = torch.nan
    head = {"schedule": schedule, "skip_ignored": False}
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        loss = dl.linear_cross_entropy(hidden, weight, torch.arange(130), **head)
        loss += dl.linear_divergence(hidden, weight, teacher_hidden, weight, mask=torch.arange(130) != 20, **head)
        assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, inputs))
    finally:
        torch.use_deterministic_algorithms(False)
