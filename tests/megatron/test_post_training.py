"""``PolicyLoss``, ``DistillationLoss`` and a model's log-probs, through Megatron's schedule."""

import dataclasses
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from nemo_distloss import rl
from nemo_distloss.losses import DistillationLoss, PolicyLoss
from nemo_distloss.megatron import ForwardStep, model_hidden_states, model_log_probs
from tests import dense, dense_models
from tests.dense import assert_near
from tests.megatron.harness import (
    LENGTH,
    VOCABULARY,
    gpt,
    gpt_in_ddp,
    micro_batches,
    run_schedule,
    text,
    trained_on,
)
from tests.parity import assert_exact, copies, layout_id, whole
from tests.schedules import SCHEDULES

UNPADDED = [[0, 3, 16], [0, 16], [0, 7, 8, 16], [0, 5, 9, 14, 16]]  # which CP must pad
TEACHER_WEIGHT = torch.randn(VOCABULARY, 6, generator=torch.Generator().manual_seed(1))
VARIABLE = {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall"}
LAYOUTS = [
    {"dp": 2},
    {"tp": 2, "cp": 2, "packed": True},
    {"tp": 2, "pp": 2, "sequence_parallel": False, "calculate_per_token_loss": True},
    {"pp": 2, "cp": 2, "packed": True, **VARIABLE},
    {"dp": 2, "cp": 2},
]


def split(layout):
    settings = {key: value for key, value in layout.items() if key not in ("dp", "packed")}
    size = layout.get("dp", 1) * layout.get("tp", 1) * layout.get("pp", 1) * layout.get("cp", 1)
    return size, settings, layout.get("packed", False)


def batches_of(rows, packed):
    """The micro-batches, and each sequence by itself. Every sequence has an advantage."""
    draw = torch.Generator().manual_seed(2)
    batches, sequences = micro_batches(rows, 1 if packed else 2), []
    for batch, ends in zip(batches, UNPADDED, strict=False):
        places = [(0, span) for span in pairwise(ends)] if packed else [(row, (0, LENGTH)) for row in range(2)]
        advantages = torch.randn(len(places), generator=draw)
        for (row, (start, end)), advantage in zip(places, advantages, strict=True):
            sequences.append({key: batch[key][row, None, start:end] for key in rows} | {"advantage": advantage})
        batch.update({"advantages": advantages} | ({"cu_seqlens": torch.tensor([ends]).int()} if packed else {}))
    return batches, sequences


def with_fields(packed):
    draw = torch.Generator().manual_seed(3)
    rows = text(4 if packed else 8)
    shape = rows["tokens"].shape
    rows |= {key: torch.randn(shape, generator=draw) * 0.5 - 3.8 for key in PolicyLoss.batch_fields}
    rows["teacher_hidden"] = torch.randn(*shape, 6, generator=draw)
    rows["teacher_logits"] = rows["teacher_hidden"] @ TEACHER_WEIGHT.T
    rows["teacher_log_probs"], rows["teacher_ids"] = rows["teacher_logits"].log_softmax(-1).topk(3)
    return batches_of(rows, packed)


def logits_of(weights, sequence):
    return dense_models.llama(weights, sequence["tokens"])[0][..., :VOCABULARY]


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
@pytest.mark.parametrize(
    ("kind", "average"), [("ppo", ("token",)), ("gspo", ("sequence",)), ("cispo", ("constant", 20))]
)
def test_the_policy_loss_is_exact(megatron_ranks, layout, kind, average):
    size, settings, packed = split(layout)
    batches, sequences = with_fields(packed)
    masks, ratios = [sequence["loss_mask"] for sequence in sequences], []

    def plain(weights):
        losses = []
        for s in sequences:
            log_probs, entropy = dense.log_probs_and_entropy(logits_of(weights, s), s["labels"], temperature=0.8)
            policy = dense.policy_losses(log_probs, s["old_log_probs"], s["advantage"], s["loss_mask"], kind)
            policy = policy * (s["old_log_probs"] - s["rollout_log_probs"]).exp().clamp(max=2)
            losses.append(policy + 0.2 * dense.kl_estimates(log_probs, s["ref_log_probs"]) - 0.05 * entropy)
            ratios.append((log_probs - s["old_log_probs"]).exp()[s["loss_mask"]].detach())
        return dense.average(losses, masks, *average)

    options = {"kl_weight": 0.2, "entropy_weight": 0.05, "temperature": 0.8, "rollout_correction": "truncate"}
    loss = PolicyLoss(kind, **dict(zip(("average", "constant_length"), average, strict=False)), **options)
    step = SCHEDULES["recompute" if kind == "gspo" else "chunk"]
    results = megatron_ranks(size, trained_on, batches, loss, step, **settings)[::-1]
    assert_exact(results, plain)
    if kind != "gspo":
        assert_near(results[0].metrics["ratio"], torch.cat(ratios).mean())
        assert_near(results[0].metrics["max_ratio"], torch.cat(ratios).max())


def _distilled_with_ids_as(dtype, batches):
    is_id = (torch.int32, torch.int64)
    batches = [{key: each.to(dtype) if each.dtype in is_id else each for key, each in b.items()} for b in batches]
    return trained_on(batches, DistillationLoss(), {}, tp=2, cp=2)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32], ids=str)
def test_a_batch_may_hold_its_ids_in_any_integer_dtype(megatron_ranks, dtype):
    kept = ("tokens", "labels", "position_ids", "loss_mask", "cu_seqlens", "teacher_ids", "teacher_log_probs")
    wide = [{key: batch[key] for key in kept} for batch in with_fields(packed=True)[0]]
    found, expected = (megatron_ranks(4, _distilled_with_ids_as, each, wide) for each in (dtype, torch.int64))
    assert found[0].metrics == expected[0].metrics


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
@pytest.mark.parametrize(
    ("keys", "step"),
    [
        (["teacher_hidden"], SCHEDULES["chunk"]),
        (["teacher_hidden"], {"fused_head": False}),
        (["teacher_logits"], SCHEDULES["recompute"]),
        (["teacher_ids", "teacher_log_probs"], SCHEDULES["chunk"]),
    ],
    ids=["hidden", "hidden, unfused", "logits", "top-k"],
)
def test_distillation_is_exact(megatron_ranks, layout, keys, step):
    size, settings, packed = split(layout)
    batches, sequences = with_fields(packed)
    batches = [{key: batch[key] for key in batch if key in keys or "teacher" not in key} for batch in batches]
    options = {} if "teacher_ids" in keys else {"kind": "jsd", "beta": 0.3, "temperature": 2.0}

    def token_losses(weights, s):
        logits = logits_of(weights, s)
        nll = dense.cross_entropy(logits, s["labels"], reduction="none")
        if "teacher_ids" in keys:
            return dense.top_k_kl(logits, s["teacher_ids"], s["teacher_log_probs"].double()) + 0.1 * nll
        return dense.divergence(logits, s["teacher_logits"].double(), reduction="none", **options) + 0.1 * nll

    def plain(weights):
        losses = [token_losses(weights, sequence) for sequence in sequences]
        return dense.average(losses, [sequence["loss_mask"] for sequence in sequences], "sequence")

    weight = TEACHER_WEIGHT if "teacher_hidden" in keys else None
    loss = DistillationLoss(**options, cross_entropy_weight=0.1, average="sequence", teacher_weight=weight)
    assert_exact(megatron_ranks(size, trained_on, batches, loss, step, **settings)[::-1], plain)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 1.5), ({"average": "sequence"}, 2), ({"average": "constant", "constant_length": 4}, 0.75)],
)
def test_averaging_over_two_micro_batches_or_two_ranks(megatron_ranks, size, options, expected):
    """On-policy, a token's loss is minus its advantage."""
    rows = text(2) | {"loss_mask": torch.arange(LENGTH) < torch.tensor([[1], [3]]), "advantages": -torch.tensor([3, 1])}
    results = megatron_ranks(size, trained_on, micro_batches(rows, 1), PolicyLoss(**options))
    assert results[0].loss == pytest.approx(expected)


def looked_at(batches, **settings):
    """The model's log-probs and hidden states; then a step that takes them as the old policy, and as the teacher."""
    core, model = gpt_in_ddp(**settings)
    core.decoder.eval()
    log_probs = model_log_probs(model, batches, temperature=0.8, vocab_size=VOCABULARY)
    hidden = model_hidden_states(model, iter(batches))
    assert core.training
    assert not core.decoder.training
    weight = core.output_layer.weight if core.post_process else None
    metrics = {}
    for loss, key, values in [
        (PolicyLoss(temperature=0.8), "old_log_probs", log_probs),
        (DistillationLoss(teacher_weight=weight, teacher_is_split=True), "teacher_hidden", hidden),
    ]:
        step = ForwardStep(loss, vocab_size=VOCABULARY, num_microbatches=len(batches))
        given = (batch | {key: value} for batch, value in zip(batches, values, strict=True))
        if reports := run_schedule(step, model, given, len(batches), len(batches[0]["tokens"])):
            metrics |= step.objective.metrics(step.objective.reduce(reports))
    return SimpleNamespace(weights=copies([core]), log_probs=log_probs, metrics=metrics)


@pytest.mark.parametrize("layout", [{"hidden_dropout": 0.5}, *LAYOUTS[1:4], {"cp": 2, "packed": "rows"}], ids=layout_id)
def test_a_models_log_probs_come_in_the_batchs_order_and_give_a_ratio_of_one(megatron_ranks, layout):
    size, settings, packed = split(layout)
    batches, sequences = batches_of(text(4 if packed else 8), packed)
    if packed == "rows":  # as Megatron-LM packs: several rows, whose boundaries are filled up with the last
        ends = torch.tensor([row + [LENGTH] * (LENGTH + 1 - len(row)) for row in UNPADDED]).int()
        batches = micro_batches(text(4) | {"cu_seqlens": ends, "advantages": torch.ones(4)})
    results = megatron_ranks(size, looked_at, batches, **settings)
    weights = whole(results, "weights")
    expected = [
        dense.log_probs_and_entropy(logits_of(weights, s), s["labels"], temperature=0.8)[0] * s["loss_mask"]
        for s in sequences
    ]
    for result in results:
        assert [values.shape for values in result.log_probs] == [batch["labels"].shape for batch in batches]
        assert_near(torch.cat(result.log_probs).flatten(), torch.cat(expected, dim=1)[0])
    if "hidden_dropout" not in layout:
        metrics = results[-1].metrics
        assert [metrics["ratio"], metrics["max_ratio"], metrics["clipped"]] == pytest.approx([1, 1, 0], abs=1e-5)
        assert abs(metrics["divergence"]) < 1e-6


def from_an_iterator_that_refills_its_tensors():
    _, model = gpt_in_ddp()
    batches = micro_batches(text(6))

    def refilled():
        buffers = {key: value.clone() for key, value in batches[0].items()}
        for batch in batches:
            yield {key: buffers[key].copy_(value) for key, value in batch.items()}

    found = model_log_probs(torch.nn.ModuleList([model]), refilled())
    assert torch.equal(torch.cat(found), torch.cat(model_log_probs(model, batches)))


def test_log_probs_from_an_iterator_that_refills_its_tensors(megatron_ranks):
    megatron_ranks(1, from_an_iterator_that_refills_its_tensors)


def inside_the_data_iterator(problem, is_the_policy=False, changes=None, **settings):
    core, policy = gpt_in_ddp(**settings)
    reference = policy if is_the_policy else gpt(dataclasses.replace(core.config, **changes or {}))
    reference.load_state_dict(policy.state_dict())
    step = ForwardStep(PolicyLoss(kl_weight=1.0), num_microbatches=2)
    batches = micro_batches(text(4) | {"advantages": torch.ones(4)})
    data = (batch | {"ref_log_probs": model_log_probs(reference, [batch])[0]} for batch in batches)
    if problem is None:
        return step.objective.metrics(step.objective.reduce(run_schedule(step, policy, data, 2, 2)))["kl"]
    with pytest.raises(ValueError, match=f"cannot run inside a step's data iterator: {problem}"):
        step(data, policy)
    return None


OWN_CONFIG = {"changes": {"no_sync_func": None}}


def test_a_reference_may_run_inside_the_data_iterator(megatron_ranks):
    assert megatron_ranks(2, inside_the_data_iterator, None, tp=2, **OWN_CONFIG) == pytest.approx([0, 0], abs=1e-8)


def test_the_policy_or_a_pipeline_may_not(megatron_ranks):
    megatron_ranks(1, inside_the_data_iterator, "it is the model in training", is_the_policy=True)
    megatron_ranks(1, inside_the_data_iterator, "its config has the trained model's no_sync_func")
    megatron_ranks(2, inside_the_data_iterator, "it has pipeline stages", pp=2, **OWN_CONFIG)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("advantages", "expected"), [([1, 3], -2), ([[1, 2], [3, 4]], -2.75)])
def test_packed_rows_take_the_same_advantages_at_any_micro_batch_size(megatron_ranks, size, advantages, expected):
    rows = text(2) | {"loss_mask": torch.ones(2, LENGTH), "advantages": torch.tensor(advantages)}
    rows["cu_seqlens"] = torch.tensor([[0, 4, LENGTH]] * 2).int()
    assert megatron_ranks(1, trained_on, micro_batches(rows, size), PolicyLoss())[0].loss == pytest.approx(expected)


def with_bad_input():
    _, model = gpt_in_ddp(cp=2)
    batch = text(2)
    with pytest.raises(TypeError, match=r"pass \[batch\]"):
        model_log_probs(model, batch)
    with pytest.raises(ValueError, match="needs 'labels' in the batch"):
        model_log_probs(model, [batch | {"labels": None}])
    step = ForwardStep(PolicyLoss(), num_microbatches=1)
    with pytest.raises(ValueError, match=r"advantages must have shape \(2,\), for each sequence, or \(2, 16\)"):
        run_schedule(step, model, iter([batch | {"advantages": torch.ones(2, 8)}]), 1, 2)  # as long as a CP slice


def test_bad_input(megatron_ranks):
    megatron_ranks(2, with_bad_input)


def verls_drop_in_on_megatrons_group():
    from megatron.core import parallel_state, tensor_parallel

    gpt_in_ddp(tp=2)  # for its groups
    group = parallel_state.get_tensor_model_parallel_group()
    torch.manual_seed(0)
    whole, weight, labels = torch.randn(6, 5, requires_grad=True), torch.randn(8, 5), torch.randint(8, (3,))
    (expected,) = torch.autograd.grad((2 * whole[[0, 2, 5]] @ weight.T).log_softmax(1)[range(3), labels].sum(), whole)
    part = slice(3 * group.rank(), 3 * group.rank() + 3)
    for rows, hidden in [
        (slice(None), whole),
        (part, tensor_parallel.gather_from_sequence_parallel_region(whole[part])),
    ]:
        log_probs, _ = rl.linear_cross_entropy(
            2 * hidden[[0, 2, 5]], weight.chunk(2)[group.rank()], labels, 1, "sum", group
        )
        torch.testing.assert_close(torch.autograd.grad(log_probs, whole)[0][rows], expected[rows])


def test_the_gradient_of_verls_drop_in_is_added_up_once(megatron_ranks):
    megatron_ranks(2, verls_drop_in_on_megatrons_group)
