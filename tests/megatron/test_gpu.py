"""Megatron models on one GPU."""

import pytest

pytest.importorskip("megatron")

from tests.megatron import harness  # isort: skip

from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType

from nemo_distloss.losses import PolicyLoss
from nemo_distloss.losses.batch import MicroBatch
from nemo_distloss.megatron import ForwardStep
from nemo_distloss.megatron.batch.source import _back_on_the_host
from nemo_distloss.models.layers.local import Attention
from tests.megatron.test_forward_backward import dense_policy, rollouts, stepped
from tests.parity import assert_exact

pytestmark = pytest.mark.gpu
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "hidden_size": 32}
LETTERS = " abcdefghijklmnopqrstuvwxyz.,:()-'\"_="


@pytest.fixture(scope="module", autouse=True)
def _world():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def on_cpu(result):
    for field in ("weights", "grads"):
        setattr(result, field, [piece._replace(data=piece.data.cpu()) for piece in getattr(result, field)])
    return [result]


@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
@pytest.mark.parametrize(("settings", "tolerance"), [({}, 1e-4), (BF16, 5e-2)], ids=["fp32", "bf16"])
def test_a_packed_step_has_the_dense_gradient(schedule, settings, tolerance):
    step = {"schedule": schedule, "chunk_size": None if schedule == "keep" else 8}
    result = harness.trained_on(harness.packed_text(), step=step, tied=True, **settings)
    sequences = harness.sequences_of(harness.text(4), harness.BOUNDARIES)
    assert_exact(on_cpu(result), lambda weights: harness.dense_mean(weights, sequences), tolerance)


@pytest.mark.parametrize("has_support", [False, True])
@pytest.mark.parametrize("wrapped", [True, False])
def test_a_step_that_is_cut_anew_has_the_dense_gradient(wrapped, has_support):
    rows = rollouts()
    if has_support:
        rows |= {
            "support_ids": rows["tokens"][..., None] // torch.arange(1, 4),
            "old_log_probs": rows["old_log_probs"] + 2.4,
        }
    options = {"max_tokens": 24, "schedule": "chunk", "chunk_size": 8}
    result = stepped([{key: value.cuda() for key, value in rows.items()}], PolicyLoss(), options, 2, wrapped=wrapped)
    assert_exact(on_cpu(result), dense_policy(rows), 1e-4)


@pytest.mark.parametrize("key", ["old_log_probs", "labels"])
def test_a_batch_may_be_partly_on_the_device(key):
    rows = rollouts()
    result = harness.trained_on([rows | {key: rows[key].cuda()}], PolicyLoss())
    assert_exact(on_cpu(result), dense_policy(rows), 1e-4)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_experts_add_to_main_grad(overlap):
    """In fp32 each expert has GEMMs of its own. DDP's hook must get no gradient that it would have to add."""
    batch, given = harness.text(4), []

    def watched(config, **options):
        core = harness.gpt(config, **options)
        for layer in core.decoder.layers:
            layer.mlp.layer.experts.fc1.register_post_accumulate_grad_hook(lambda weight: given.append(weight.grad))
        return core

    settings = {"num_moe_experts": 4, "moe_router_topk": 2, "ddp": {"overlap_grad_reduce": overlap}}
    result = harness.trained_on(harness.micro_batches(batch), build=watched, **settings)
    assert_exact(on_cpu(result), lambda weights: harness.dense_mean(weights, harness.sequences_of(batch)), 1e-4)
    assert len(given) == 4
    assert all(grad is None or not any(grad.stride()) for grad in given)


@pytest.mark.parametrize("experts", [{}, {"num_moe_experts": 4, "moe_router_topk": 2}], ids=["dense", "experts"])
def test_a_model_learns_real_text_in_bf16(experts):
    """It is Python's language reference, letter by letter."""
    text = torch.tensor([LETTERS.index(letter) for letter in topics["specialnames"].lower() if letter in LETTERS])
    windows = text.unfold(0, harness.LENGTH + 1, harness.LENGTH)
    rows = iter(windows[torch.randperm(len(windows))].split(32))
    batches = (harness.text(32) | {"tokens": row[:, :-1], "labels": row[:, 1:]} for row in rows)
    _, model = harness.gpt_in_ddp(**BF16, **experts)
    step, losses = ForwardStep(vocab_size=harness.VOCABULARY, num_microbatches=2), []
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for _ in range(6):
        reports = harness.run_schedule(step, model, batches, 2, 32)
        losses.append(step.objective.metrics(step.objective.reduce(reports))["loss"])
        for parameter in model.parameters():
            parameter.grad = parameter.main_grad.to(parameter.dtype)
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0], losses


@pytest.mark.parametrize("ends", [None, [0, 8192], [0, 100, 300, 2000, 2500, 2510, 8192]], ids=str)
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 520), (torch.bfloat16, 200)], ids=str)
def test_attention_with_grouped_queries_keeps_no_scores(dtype, most, ends):
    """At Llama-3-8B's size, where the scores would be 8 GiB in fp32."""
    attention = Attention(harness.start(), AttnMaskType.causal)
    batch = () if ends else (1,)
    inputs = [
        torch.empty(8192, *batch, heads, 128, device="cuda", dtype=dtype).requires_grad_() for heads in (32, 8, 8)
    ]
    packed = ends and PackedSeqParams("thd", torch.tensor(ends, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(*inputs, None, packed_seq_params=packed)
    assert torch.cuda.max_memory_allocated() - before <= most * 2**20


def test_a_batch_from_get_batch_goes_back_to_the_host():
    before = torch.cuda.memory_allocated()
    held = _back_on_the_host(MicroBatch({"mask": torch.eye(512, device="cuda"), "count": torch.tensor(3)}))
    assert torch.cuda.memory_allocated() == before
    batch = held()
    assert torch.equal(batch["mask"], torch.eye(512, device="cuda"))
    assert batch["count"].is_cpu
