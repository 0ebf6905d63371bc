"""The rules that every function keeps, in one process."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nemo_distloss as dl
from nemo_distloss.losses import sequence_sums
from tests.dense import leaf


@pytest.fixture
def head():
    return leaf(torch.randn(10, 8)), leaf(torch.randn(33, 8)), torch.randint(33, (10,))


def test_nothing_of_the_logits_size_is_saved_but_the_logits():
    logits, saved = leaf(torch.randn(4, 5, 300)).transpose(0, 1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        dl.cross_entropy(logits, torch.zeros(5, 4, dtype=torch.int64), label_smoothing=0.1)
        dl.vocab_parallel_log_softmax(logits)
    assert {x.data_ptr() for x in saved if x.numel() > 200} == {logits.data_ptr()}


def test_the_path_from_logits_never_reads_a_value_on_the_host():
    """A meta tensor has no values, so anything that would make the host wait for a GPU raises here."""
    logits, labels = torch.empty(1, 8, 9, device="meta", requires_grad=True), torch.empty(1, 8, device="meta").long()
    boundaries, weight = torch.empty(3, device="meta").int(), torch.empty(5, 9, device="meta", requires_grad=True)
    losses = [
        dl.cross_entropy(logits, labels, token_weights=labels.float(), label_smoothing=0.1, overwrite_logits=True),
        dl.token_log_probs(logits * 1, labels, entropy=True).entropy.sum(),
        dl.dist_cross_entropy(logits * 1, labels, cu_seqlens=boundaries),
        dl.linear_cross_entropy(logits * 1, weight, labels, skip_ignored=False),
        dl.Head.from_logits(logits * 1).sum_over_tokens(lambda tokens: tokens.log_probs.exp(), labels).loss,
        sequence_sums(logits.sum(-1), {"cu_seqlens": boundaries[None]}).sum(),
    ]
    sum(losses).backward()
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.tensor([0, 5])}, ValueError, r"labels must be in \[0, 5\).* got 5"),
        ({"labels": torch.tensor([0, -1])}, ValueError, "got -1"),
        ({"labels": torch.tensor([0, -7])}, ValueError, "got -7"),
        ({"labels": torch.tensor([0, -(2**62)])}, ValueError, "labels must be in"),
        ({"labels": torch.tensor([0, 2**63 - 1])}, ValueError, "labels must be in"),
        ({"labels": torch.tensor([0, -(2**63)])}, ValueError, "labels must be in"),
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
