"""``DistillationLoss`` on a head. The layouts other than TP are tested through Megatron."""

import math

import pytest
import torch
import torch.distributed as dist

import nemo_distloss as dl
from nemo_distloss.losses import DistillationLoss
from tests import dense
from tests.dense import assert_near, leaf
from tests.schedules import SCHEDULES

SIZE, PADDED = 37, 48


def mean_of(loss, batch, head, term="distillation_loss"):
    return loss.terms(batch, head)[term] / loss.counts(batch)[term]


def each_teacher_and_head(folder):
    torch.manual_seed(0)
    rank, width = dist.get_rank(), PADDED // dist.get_world_size()
    columns, vocab = slice(rank * width, (rank + 1) * width), dl.Vocab(SIZE, dist.group.WORLD)
    whole = leaf(torch.randn(9, 17, 5, dtype=torch.float64)), leaf(torch.randn(PADDED, 5, dtype=torch.float64))
    teacher_hidden, teacher_weight = torch.randn(9, 17, 6).double(), torch.randn(PADDED, 6).double()
    labels, mask = torch.randint(SIZE, (9, 17)), (torch.rand(9, 17) - torch.linspace(0, 1, 9)[:, None]).relu()
    torch.save(teacher_weight, path := f"{folder}/{rank}.pt")
    wider = torch.cat([teacher_weight[:SIZE], torch.full((126 - SIZE, 6), math.nan)])  # its last rank has only padding
    logits = teacher_hidden @ teacher_weight.T
    log_probs, ids = (logits[..., :SIZE] / 2).log_softmax(-1).topk(4)
    ids[::2, :, -1] = -1
    hidden = {"teacher_hidden": teacher_hidden.masked_fill(mask[..., None] == 0, math.nan)}
    teachers = [
        (hidden, {"kind": "jsd", "beta": 0.3, "teacher_weight": teacher_weight[columns], "teacher_is_split": True}),
        (hidden, {"kind": "reverse_kl", "teacher_weight": teacher_weight[:SIZE], "teacher_softcap": 3.0}),
        (hidden, {"teacher_weight": path}),
        (hidden, {"teacher_weight": wider}),
        (hidden, {"teacher_weight": wider.chunk(dist.get_world_size())[rank], "teacher_is_split": True}),
        ({"teacher_logits": logits}, {"kind": "reverse_kl"}),
        ({"teacher_logits": logits[..., columns]}, {"teacher_is_split": True}),
        ({"teacher_ids": ids.masked_fill(mask[..., None] == 0, 999), "teacher_log_probs": log_probs}, {}),
    ]
    for number, (fields, options) in enumerate(teachers * 2):
        mixed, average = 0.4 * (number < len(teachers)), ["token", "sequence"][number % 2]
        student = (whole[0] @ whole[1].T)[..., :SIZE]
        if "teacher_ids" in fields:
            values = dense.top_k_kl(student, ids, log_probs, 2)
        else:
            kind = {key: options[key] for key in ("kind", "beta") if key in options}
            teacher = dense.transformed(logits[..., :SIZE], softcap=options.get("teacher_softcap"))
            values = dense.divergence(student, teacher, temperature=2, reduction="none", **kind)
        nll = dense.cross_entropy(student, labels, reduction="none")
        expected = dense.average(4 * values + mixed * nll, mask.double(), average)
        hidden_grad, weight_grad = torch.autograd.grad(expected, whole)

        weights = {"divergence_weight": 4, "cross_entropy_weight": mixed}
        loss = DistillationLoss(temperature=2, average=average, **weights, **options)
        batch = {"labels": labels, "loss_mask": mask, **fields}
        inputs = leaf(whole[0]), leaf(whole[1][columns])
        heads = [dl.Head.from_hidden(*inputs, vocab=vocab, **each) for each in SCHEDULES.values()]
        heads.append(dl.Head.from_hidden(*inputs, vocab=vocab, schedule="chunk", skip_ignored=False))
        for head in [*heads, dl.Head.from_logits(inputs[0].detach() @ inputs[1].T, vocab=vocab)]:
            actual = mean_of(loss, batch, head)
            assert_near(actual, expected, 1e-10)
            grads = torch.autograd.grad(actual, inputs, allow_unused=True)
            assert_near(grads[1], weight_grad[columns], 1e-9)
            if head in heads:
                assert_near(grads[0], hidden_grad, 1e-9)
        assert_near(mean_of(loss, batch, head, "divergence"), dense.average(values, mask.double()), 1e-10)
        if mixed:
            assert_near(mean_of(loss, batch, head, "nll"), dense.average(nll, mask.double()), 1e-10)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_each_teacher_under_each_schedule(ranks, size, tmp_path):
    ranks(size, each_teacher_and_head, tmp_path)


def other_vocabularies():
    head = dl.Head.from_logits(torch.zeros(1, 2, 24), vocab=dl.Vocab(None, dist.group.WORLD))
    batch = {"labels": torch.zeros(1, 2).long(), "loss_mask": torch.ones(1, 2)}
    for size in (24, 40):  # the first is as large as a rank's part
        message = f"got {size} for the teacher and 48 for the student"
        with pytest.raises(ValueError, match=message):
            DistillationLoss().terms(batch | {"teacher_logits": torch.zeros(1, 2, size)}, head)
        with pytest.raises(ValueError, match=message):
            DistillationLoss(teacher_weight=torch.zeros(size, 3)).terms(
                batch | {"teacher_hidden": torch.zeros(1, 2, 3)}, head
            )


def test_another_vocabulary_is_refused_under_tp(ranks):
    ranks(2, other_vocabularies)


def top_k(logits, ids, log_probs, softcap=None):
    batch = {"labels": torch.zeros(1, len(logits)).long(), "loss_mask": torch.ones(1, len(logits))}
    head = dl.Head.from_logits(logits[None])
    head.source.softcap = softcap
    return mean_of(DistillationLoss(), batch | {"teacher_ids": ids[None], "teacher_log_probs": log_probs[None]}, head)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_student_that_is_sure_of_the_top_k_is_pulled_back(softcap):
    """In fp32, 1 minus its probability of those ids is 0."""
    logits, ids, log_probs = (
        leaf(torch.tensor([[40.0, 38, 0, 1, -2]])),
        torch.tensor([[0, 1]]),
        torch.tensor([[-1.0, -2]]),
    )
    whole = leaf(logits, torch.float64)
    expected = dense.top_k_kl(dense.transformed(whole, softcap=softcap), ids, log_probs.double())[0]
    actual = top_k(logits, ids, log_probs, softcap)
    (actual + expected).backward()
    assert_near(actual, expected)
    assert_near(logits.grad, whole.grad)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_top_k_of_the_whole_vocabulary_is_the_forward_kl(softcap):
    logits, teacher = leaf(torch.randn(30, 6)), torch.randn(30, 6)
    actual = top_k(logits, *reversed(teacher.log_softmax(-1).topk(6)), softcap)
    expected = dense.divergence(dense.transformed(logits.double(), softcap=softcap), teacher.double())
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(x, logits)[0] for x in (actual, expected)))


def test_a_teacher_that_was_stored_in_bf16_gives_no_negative_loss():
    for logits in 6 * torch.randn(50, 1, 20):
        log_probs, ids = logits.log_softmax(-1).topk(8)
        assert -1e-6 <= top_k(logits, ids, log_probs.bfloat16()) < 0.05


LOGITS, IDS = torch.zeros(1, 2, 5), torch.tensor([[[0, 1], [2, 3]]])
TOP_K = {"teacher_ids": IDS, "teacher_log_probs": torch.full((1, 2, 2), -2.0)}


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({}, {}, "needs exactly one of .'teacher_hidden', 'teacher_logits', 'teacher_ids'"),
        ({}, {"teacher_logits": LOGITS, **TOP_K}, "needs exactly one of"),
        ({}, {"teacher_hidden": LOGITS}, "teacher_weight goes with the batch's teacher_hidden, but it is None"),
        ({"teacher_weight": torch.eye(5)}, TOP_K, "but it is given, and the batch has teacher_ids"),
        (
            {"teacher_weight": torch.ones(7, 5)},
            {"teacher_hidden": LOGITS},
            "7 for the teacher.*give the student vocab_size=5",
        ),
        ({"teacher_weight": "absent.pt"}, None, "teacher_weight names no file: absent.pt"),
        ({"teacher_weight": None, "teacher_is_split": True}, None, "as the output_layer.weight of a tied"),
        ({"teacher_weight": torch.ones(5, 4)}, {"teacher_hidden": LOGITS}, r"teacher_weight must have shape \(5, 5\)"),
        ({}, {"teacher_logits": torch.zeros(1, 2, 4)}, "4 for the teacher and 5 for the student"),
        ({}, {"teacher_logits": LOGITS[:, :1]}, r"teacher_logits must have shape \(1, 2, 5\)"),
        ({}, {"teacher_ids": IDS}, "needs 'teacher_log_probs' in the batch"),
        ({}, TOP_K | {"teacher_ids": IDS + 2}, r"teacher_ids must be in \[0, 5\), or -1 for none, got 5"),
        ({}, TOP_K | {"teacher_ids": IDS * 0}, "teacher_ids must not repeat an id for one token, got 0"),
        ({}, TOP_K | {"teacher_log_probs": IDS.float()}, "teacher_log_probs must be log-probabilities"),
        ({"kind": "jsd"}, TOP_K, "kind='jsd' needs all the teacher's logits"),
        ({"teacher_is_split": True}, TOP_K, "teacher_is_split does not go with teacher_ids"),
        ({"beta": 0.1}, {}, "kind='forward_kl' has no beta"),
        ({"teacher_softcap": 30}, {}, "teacher_softcap has no effect without a teacher_weight"),
        ({"cross_entropy_weight": -1}, {}, "cross_entropy_weight must be finite and at least 0"),
    ],
)
def test_bad_input(options, fields, message):
    batch = {"labels": IDS[..., 0], "loss_mask": torch.ones(1, 2), **(fields or {})}
    with pytest.raises(ValueError, match=message):  # without fields, at construction
        DistillationLoss(**options).terms(None if fields is None else batch, dl.Head.from_logits(LOGITS))
