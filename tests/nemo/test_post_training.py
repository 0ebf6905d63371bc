"""The reductions for RL and distillation, under NeMo's own data step."""

from functools import partial

import pytest
import torch
from nemo.lightning import io
from torch.utils.data import default_collate

from nemo_distloss import DistillationLossReduction, DistLoss, PolicyLossReduction
from nemo_distloss.losses import DistillationLoss
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.nemo.step import data_step
from tests import dense, dense_models
from tests.nemo.harness import LENGTH, VOCABULARY, llama, one_step, run, text_samples
from tests.nemo.test_gpt import GemmaModel
from tests.parity import assert_exact, layout_id, whole
from tests.schedules import SCHEDULES

DRAW = torch.Generator().manual_seed(0)
TEACHER_WEIGHT = torch.randn(VOCABULARY, 6, generator=DRAW)
ROLLOUTS = [
    sample | {"advantages": torch.randn((), generator=DRAW), "old_log_probs": torch.randn(LENGTH, generator=DRAW) - 4}
    for sample in text_samples()
]
TAUGHT = [sample | {"teacher_hidden": torch.randn(LENGTH, 6, generator=DRAW)} for sample in text_samples()]
LAYOUTS = [{"dp": 2, "cp": 2, "mbs": 2}, {"tp": 2, "sp": True, "pp": 2, "vp": 2, "mbs": 2}]


def with_reduction(reduction, head=None, **options):
    return [DistLoss(reduction(val_drop_last=False, **options), **head or {})]


def logits_of(weights, batch):
    return dense_models.llama(weights, batch["tokens"])[0][..., :VOCABULARY]


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_the_policy_reduction(megatron_ranks, layout):
    def plain(weights, samples=ROLLOUTS):
        batch = default_collate(samples)
        log_probs, _ = dense.log_probs_and_entropy(logits_of(weights, batch), batch["labels"])
        fields = batch["old_log_probs"], batch["advantages"][:, None], batch["loss_mask"]
        return dense.average(dense.policy_losses(log_probs, *fields, "gspo"), batch["loss_mask"], "sequence")

    callbacks = partial(with_reduction, PolicyLossReduction, kind="gspo", average="sequence")
    results = run(megatron_ranks, layout, callbacks, samples=ROLLOUTS, held_out=ROLLOUTS[:5])
    assert_exact(results, plain)
    assert results[0].logged["val_loss"] == pytest.approx(plain(whole(results, "weights"), ROLLOUTS[:5]).item(), 1e-5)
    assert {"clipped", "ratio", "max_ratio", "entropy"} <= set(results[0].logged)


def in_one_row(samples, order=1):
    batch = default_collate(samples[::order])
    packed = {key: batch[key].flatten()[None] for key in ("tokens", "labels", "loss_mask", "position_ids")}
    return packed | {
        "advantages": batch["advantages"],
        "cu_seqlens": LENGTH * torch.arange(len(samples) + 1).int()[None],
    }


def validated_on_three_samples(order=1):
    samples = [s | {"advantages": n + 1.0, "loss_mask": torch.ones(LENGTH)} for n, s in enumerate(text_samples())]
    steps = {"collate": partial(in_one_row, order=order), "data_step_fn": data_step, "forward_step_fn": gpt_forward}
    callbacks = partial(with_reduction, PolicyLossReduction)
    return one_step(callbacks, samples=samples, held_out=samples[:3], mbs=2, **steps).logged["val_loss"]


def test_filler_that_shares_a_row_does_not_count(megatron_ranks):
    """On-policy, a token's loss is minus its advantage."""
    assert megatron_ranks(1, validated_on_three_samples)[0] == pytest.approx(-2)


def with_the_samples_reversed():
    with pytest.raises(ValueError, match="does not keep the samples' order"):
        validated_on_three_samples(order=-1)


def test_filler_that_cannot_be_found_raises(megatron_ranks):
    megatron_ranks(1, with_the_samples_reversed)


def distilled(weights, softcap=None, top_k=None):
    batch = default_collate(TAUGHT)
    logits = dense.transformed(logits_of(weights, batch), softcap=softcap)
    teacher = (batch["teacher_hidden"] @ TEACHER_WEIGHT.T).double()
    if top_k:
        losses = dense.top_k_kl(logits, *reversed(teacher.log_softmax(-1).topk(top_k)))
    else:
        losses = dense.divergence(logits, teacher, reduction="none")
    losses = losses + 0.5 * dense.cross_entropy(logits, batch["labels"], reduction="none")
    return dense.average(losses, batch["loss_mask"])


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_the_distillation_reduction(megatron_ranks, layout, tmp_path):
    torch.save(TEACHER_WEIGHT, path := str(tmp_path / "head.pt"))
    callbacks = partial(with_reduction, DistillationLossReduction, teacher_weight=path, cross_entropy_weight=0.5)
    assert_exact(run(megatron_ranks, layout, callbacks, samples=TAUGHT), distilled)


@pytest.mark.parametrize("top_k", [None, 3])
def test_a_student_with_gemma_2s_soft_cap(megatron_ranks, top_k):
    samples = text_samples()
    for sample, taught in zip(samples, TAUGHT, strict=True):
        logits = taught["teacher_hidden"] @ TEACHER_WEIGHT.T
        top = dict(zip(("teacher_log_probs", "teacher_ids"), logits.log_softmax(-1).topk(3), strict=True))
        sample |= top if top_k else {"teacher_logits": logits}
    callbacks = partial(with_reduction, DistillationLossReduction, SCHEDULES["chunk"], cross_entropy_weight=0.5)
    results = run(megatron_ranks, {"tp": 2}, callbacks, partial(llama, GemmaModel), samples)
    assert_exact(results, partial(distilled, softcap=2.0, top_k=top_k))


def test_a_checkpoints_context_holds_the_options(tmp_path):
    DistLoss(PolicyLossReduction(kind="cispo", clip_high=4.0)).io_dump(tmp_path / "a", [])
    assert io.load(tmp_path / "a").loss.objective.loss.clip_high == 4
    torch.save(TEACHER_WEIGHT, "head.pt")
    DistLoss(DistillationLoss("jsd", teacher_weight="head.pt")).io_dump(tmp_path / "b", [])
    assert io.load(tmp_path / "b").loss.teacher_weight == "head.pt"


@pytest.mark.parametrize("make", [DistillationLoss, DistillationLossReduction])
def test_a_tensor_that_the_first_checkpoint_would_fail_on_is_refused_at_once(make):
    with pytest.raises(TypeError, match="teacher_weight must be the path of a file"):
        DistLoss(make(teacher_weight=TEACHER_WEIGHT))
