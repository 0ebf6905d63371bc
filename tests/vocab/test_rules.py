"""The rules that every function keeps, in one process."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nemo_distloss as dl
from tests import dense
from tests.dense import assert_near, leaf


@pytest.fixture
def head():
    return leaf(torch.randn(10, 8)), leaf(torch.randn(33, 8)), torch.randint(33, (10,))


def plain_grads(hidden, weight, labels):
    whole = leaf(hidden, torch.float64), leaf(weight, torch.float64)
    return torch.autograd.grad(dense.cross_entropy(whole[0] @ whole[1].T, labels), whole)


def test_nothing_of_the_logits_size_is_saved_but_the_logits():
    logits, saved = leaf(torch.randn(4, 5, 300)).transpose(0, 1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        dl.cross_entropy(logits, torch.zeros(5, 4, dtype=torch.int64), label_smoothing=0.1)
        dl.vocab_parallel_log_softmax(logits)
    assert {x.data_ptr() for x in saved if x.numel() > 200} == {logits.data_ptr()}


@pytest.mark.parametrize(
    ("reduction", "ignored", "frozen", "products"),
    [("mean", 0, False, 3), ("none", 0, False, 4), ("mean", 5, False, 1.5), ("mean", 0, True, 2)],
)
def test_the_head_multiplies_no_more_than_it_must(head, reduction, ignored, frozen, products):
    hidden, weight, labels = head
    labels[:ignored] = -100
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        dl.linear_cross_entropy(hidden, weight.requires_grad_(not frozen), labels, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == products * 2 * 10 * 8 * 33


def test_a_head_wider_than_one_block_of_columns():
    inputs, labels = [leaf(torch.randn(shape)) for shape in ((9, 8), (2600, 8), (2600,))], torch.randint(2501, (9,))
    ours = dl.linear_cross_entropy(*inputs[:2], labels, bias=inputs[2], vocab=dl.Vocab(2501), chunk_size=4)
    plain = dense.cross_entropy(torch.nn.functional.linear(*(x.double() for x in inputs))[:, :2501], labels)
    assert_near(ours, plain)
    for grads in zip(torch.autograd.grad(ours, inputs), torch.autograd.grad(plain, inputs), strict=True):
        assert_near(*grads)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(head, reentrant):
    checkpoint(dl.linear_cross_entropy, *head, use_reentrant=reentrant).backward()
    for tensor, grad in zip(head, plain_grads(*head), strict=False):
        assert_near(tensor.grad, grad)


def test_autocast_multiplies_in_its_dtype_and_sums_in_fp32(head):
    with torch.autocast("cpu", torch.bfloat16):
        loss = dl.linear_cross_entropy(*head, chunk_size=3)
        assert_near(loss, dl.cross_entropy(head[0] @ head[1].T, head[2]))
    loss.backward()
    assert loss.dtype == torch.float32
    assert not torch.equal(head[1].grad, head[1].grad.bfloat16().float())
    assert_near(head[1].grad, plain_grads(*head)[1], 3e-2)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp16_waits_for_the_loss_scale(head, autocast):
    hidden, weight, labels = leaf(head[0], torch.float16), leaf(head[1], torch.float16), head[2]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = dl.linear_cross_entropy(hidden, weight, labels, reduction="sum", token_weights=torch.full((10,), 1e-8))
    (loss * 1e7).backward()
    for tensor, grad in zip((hidden, weight), plain_grads(hidden, weight, labels), strict=True):
        assert_near(tensor.grad, grad, 3e-2 if autocast else 1e-2)


def test_token_weights_get_a_gradient(head):
    hidden, weight, labels = head
    ours, plain = leaf(torch.arange(1.0, 11)), leaf(torch.arange(1.0, 11))
    dl.linear_cross_entropy(*head, token_weights=ours).backward()
    dense.cross_entropy(hidden @ weight.T, labels, token_weights=plain).backward()
    assert_near(ours.grad, plain.grad)


def test_nan_in_padding_rows_and_at_weight_zero_reaches_nothing(head):
    hidden, weight, labels = (x.detach() for x in head)
    expected = plain_grads(hidden[1:], weight, labels[1:])
    hidden[0], labels[0] = math.nan, 10**6
    hidden, weight = leaf(hidden), leaf(torch.cat([weight, torch.full((3, 8), math.nan)]))
    dl.linear_cross_entropy(hidden, weight, labels, vocab=dl.Vocab(33), token_weights=torch.arange(10) > 0).backward()
    assert_near(hidden.grad, torch.cat([torch.zeros(1, 8), expected[0]]))
    assert_near(weight.grad, torch.cat([expected[1], torch.zeros(3, 8)]))


def test_no_grad_and_inference_mode(head):
    expected = dense.cross_entropy(head[0] @ head[1].T, head[2])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_near(dl.linear_cross_entropy(*head), expected)


def test_results_may_be_changed_in_place(head):
    loss = dl.linear_cross_entropy(*head)
    loss /= 4  # as Megatron's schedule does
    loss.backward()
    assert_near(head[1].grad * 4, plain_grads(*head)[1])


def test_the_path_from_logits_never_reads_a_value_on_the_host():
    """A meta tensor has no values, so anything that would make the host wait for a GPU raises here."""
    logits, labels = torch.empty(1, 8, 9, device="meta", requires_grad=True), torch.empty(1, 8, device="meta").long()
    boundaries, weight = torch.empty(3, device="meta").int(), torch.empty(5, 9, device="meta", requires_grad=True)
    losses = [
        dl.cross_entropy(logits, labels, token_weights=labels.float(), label_smoothing=0.1, overwrite_logits=True),
        dl.token_log_probs(logits * 1, labels, entropy=True).entropy.sum(),
        dl.dist_cross_entropy(logits * 1, labels, cu_seqlens=boundaries),
        dl.linear_cross_entropy(logits * 1, weight, labels, skip_ignored=False),
    ]
    sum(losses).backward()
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.tensor([0, 5])}, ValueError, r"labels must be in \[0, 5\).* got 5"),
        ({"labels": torch.tensor([0, -1])}, ValueError, "got -1"),
        ({"labels": torch.tensor([0, 4]), "vocab": dl.Vocab(4)}, ValueError, r"\[0, 4\)"),
        ({"labels": torch.zeros(2)}, TypeError, "labels must be an integer tensor"),
        ({"labels": torch.tensor([0])}, ValueError, r"labels must have shape \(2,\), got \(1,\)"),
        ({"logits": torch.zeros(2, 5).long()}, TypeError, "logits must be"),
        ({"logits": torch.zeros(5).expand(2, 5), "overwrite_logits": True}, ValueError, "overlap"),
        ({"vocab": dl.Vocab(6)}, ValueError, "vocabulary of 6 .* got 5"),
        ({"vocab": 5}, TypeError, "vocab must be a Vocab"),
        ({"vocab": dl.Vocab(group="tp")}, TypeError, "group must be"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing"),
        ({"z_loss": -1}, ValueError, "z_loss"),
        ({"softcap": 0}, ValueError, "softcap"),
        ({"token_weights": torch.ones(3)}, ValueError, "token_weights"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        dl.cross_entropy(**{"logits": torch.zeros(2, 5), "labels": torch.tensor([0, 1]), **change})


@pytest.mark.parametrize("boundaries", [[0, 3], [1, 4], [0, 3, 2, 4]])
def test_bad_boundaries_are_named(boundaries):
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0"):
        dl.compute_log_probs(torch.zeros(1, 4, 2), torch.zeros(1, 4).long(), cu_seqlens=torch.tensor(boundaries))


def test_overwriting_is_refused_where_a_later_use_would_go_unnoticed(head):
    def loss(hidden):
        return dl.cross_entropy(hidden @ head[1].T, head[2], overwrite_logits=True)

    with pytest.raises(RuntimeError, match="saved-tensor hooks"):
        checkpoint(loss, head[0], use_reentrant=False)


def test_overwriting_is_refused_under_the_compiler(head):
    def loss(hidden):
        return dl.cross_entropy(hidden @ head[1].T, head[2], overwrite_logits=True)

    with pytest.raises(Exception, match=r"not safe under torch\.compile|raised exception.*ValueError"):  # as 2.7 has it
        torch.compile(loss, fullgraph=True, backend="aot_eager")(head[0])


@pytest.mark.parametrize("fused", [False, True])
def test_second_derivatives_are_refused(head, fused):
    loss = dl.linear_cross_entropy(*head) if fused else dl.cross_entropy(head[0] @ head[1].T, head[2])
    with pytest.raises(RuntimeError, match="create_graph=True is not supported"):
        torch.autograd.grad(loss, head[0], create_graph=True)


def test_a_tensor_is_no_temperature(head):
    with pytest.raises(TypeError, match="temperature must be a number, got a tensor"):
        dl.linear_token_log_probs(*head, temperature=leaf(torch.tensor(0.7)))


def test_an_empty_packed_row():
    logits, labels = leaf(torch.zeros(1, 0, 5)), torch.zeros(1, 0).long()
    assert dl.dist_cross_entropy(logits, labels, cu_seqlens=torch.tensor([0, 0])) == 0
