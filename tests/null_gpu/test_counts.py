"""What a step asks of a GPU at Llama-3-8B's size. These are counts, and no times."""

from tests.null_gpu.step import HIDDEN, TOKENS, VOCABULARY, apex, count_step, last_rank_of, micro_batch  # isort: skip

import pytest
import torch

import nemo_distloss as dl
from nemo_distloss import rl
from nemo_distloss.cli.plan import costs
from nemo_distloss.cli.plan.job import of_sizes
from nemo_distloss.kernels import gemm
from nemo_distloss.kernels.interface import SUM_EXP
from nemo_distloss.kernels.torch import kernel as torch_kernel
from nemo_distloss.losses import PolicyLoss
from tests.null_gpu.counts import Counts, exposed, total

pytestmark = pytest.mark.gpu
MIB = 2**20
GEMM_FLOPS = 2 * TOKENS * HIDDEN * VOCABULARY


def gemms(events):
    return [event for event in events if event.flops]


def syncs(events):
    return [event.place for event in events if event.syncs]


def test_a_host_sync_a_cpu_tensor_and_a_misaligned_gemm_are_seen():
    odd = torch.ones(9, 9, device="cuda", dtype=torch.bfloat16)
    with Counts() as counts:
        (odd @ odd).sum().item()
    assert (total(counts.events, "syncs"), total(counts.events, "misaligned_gemms")) == (1, 1)
    with pytest.raises(RuntimeError, match="same device"):
        odd + torch.ones(9)


def test_linear_cross_entropy_at_tp_8():
    shapes = (TOKENS // 8, HIDDEN), (VOCABULARY // 8, HIDDEN)
    inputs = [torch.empty(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    labels = torch.randint(VOCABULARY, (TOKENS,), device="cuda")
    with last_rank_of(8) as group, Counts() as counts:
        loss = dl.linear_cross_entropy(*inputs, labels, vocab=dl.Vocab(group=group), sequence_parallel=True)
        torch.autograd.grad(loss, inputs)
    assert total(counts.events, "launches") <= 20
    assert total(counts.events, "syncs") == 1


def test_a_whole_step_at_tp_8():
    step, head = count_step(micro_batch(), tp=8, num_layers=32)
    assert syncs(step) == []
    assert total(step, "misaligned_gemms") == 0
    assert total(head, "launches") <= 35
    assert total(head, "flops") == 3 * GEMM_FLOPS / 8
    assert total(head, "moved") <= 900 * MIB


@pytest.mark.parametrize("sequence_parallel", [True, False])
@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
def test_only_gathers_are_exposed(schedule, sequence_parallel):
    """They are those of the hidden states under SP, and of each row's statistics."""
    _, head = count_step(micro_batch(), tp=8, head={"schedule": schedule}, sequence_parallel=sequence_parallel)
    assert [event.name for event in exposed(head)] == ["_allgather_base_"] * (1 + sequence_parallel)
    assert sum(bool(event.sent) for event in head) == 2 + sequence_parallel


def test_masked_rows_are_skipped_with_no_host_sync():
    step, head = count_step(micro_batch(loss_mask=torch.arange(TOKENS)[None] % 4 == 0), tp=8)
    assert syncs(step) == []
    assert total(head, "flops") == 3 * GEMM_FLOPS / 8 / 4
    assert total(head, "launches") <= 46


@pytest.mark.parametrize("schedule", ["keep", "chunk", "recompute"])
@pytest.mark.parametrize("tp", [1, 8])
def test_gpt_2s_vocabulary_has_aligned_gemms(tp, schedule):
    step, _ = count_step(micro_batch(50257), tp=tp, vocab_size=50257, head={"schedule": schedule})
    assert total(step, "misaligned_gemms") == 0


@pytest.mark.parametrize("has_apex", [True, False])
@pytest.mark.parametrize("vocab_size", [VOCABULARY, 128003])
def test_chunks_before_torch_2_10(monkeypatch, has_apex, vocab_size):
    monkeypatch.setattr(gemm, "_has_out_dtype", lambda _: False)
    monkeypatch.setattr(gemm, "_apex_gemm", lambda: apex().wgrad_gemm_accum_fp32 if has_apex else None)
    _, head = count_step(micro_batch(vocab_size), vocab_size=vocab_size)
    names = [event.name for event in gemms(head)]
    assert names.count("addmm" if has_apex else "wide_matmul_") == 3
    assert len(names) == (12 if vocab_size % 8 else 9)  # the last 8 columns have a GEMM of their own
    assert total(head, "moved") <= 6200 * MIB


@pytest.mark.parametrize("layout", [{"tp": 8}, {"tp": 2, "cp": 2}], ids=str)
def test_a_packed_step_has_no_host_sync(layout):
    cu_seqlens = torch.tensor([[0, 101, 300, 3000, 3333, TOKENS]], dtype=torch.int32)
    step, _ = count_step(micro_batch(cu_seqlens=cu_seqlens), num_layers=2, **layout)
    assert syncs(step) == []


def test_a_causal_mask_never_reaches_the_device():
    mask = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    step, _ = count_step(micro_batch(attention_mask=mask), tp=8)
    assert total([event for event in step if event.place.startswith("nemo_distloss.losses.batch")], "moved") < 2 * MIB


def test_the_experts_have_no_host_sync_with_grouped_mm():
    experts = {"num_moe_experts": 8, "moe_ffn_hidden_size": 128, "moe_router_topk": 2, "moe_aux_loss_coeff": 0.01}
    step, _ = count_step(micro_batch(), **experts)
    assert syncs(step) == []
    assert sum(event.name == "_grouped_mm" for event in step) == 2 * 6


QWEN = 151936
TRAINED = 2867  # 35% of the tokens


@pytest.fixture
def equal_logits(monkeypatch):
    """Logits of this size get no values. So the kernel that finishes the rows is given those of equal logits."""
    finish_rows = torch_kernel.finish_rows

    def finish(parts, *others):
        stats = torch.zeros_like(parts)
        stats[..., SUM_EXP] = 1
        return finish_rows(stats, *others)

    monkeypatch.setattr(torch_kernel, "finish_rows", finish)


def advantages():
    return (torch.randperm(TOKENS) < TRAINED).float()


def rows_and_syncs(loss):
    """How many rows the GEMMs multiply in all, and the host syncs."""
    inputs = [torch.empty(n, HIDDEN, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (TOKENS, QWEN)]
    labels, weights = torch.randint(QWEN, (TOKENS,), device="cuda"), advantages().cuda()
    with Counts() as counts:
        torch.autograd.grad(loss(*inputs, labels, weights), inputs)
    return round(total(counts.events, "flops") / (2 * HIDDEN * QWEN)), total(counts.events, "syncs")


def summed(told=False, **options):
    def loss(hidden, weight, labels, weights):
        head = dl.Head.from_hidden(hidden, weight, **options)
        head = head.trained_at(weights != 0, everywhere=True) if told else head
        return head.sum_over_tokens(lambda tokens, weights: tokens.log_probs * weights, labels, weights).loss

    return loss


def by_token(**options):
    return lambda *inputs: dl.linear_token_log_probs(*inputs[:3], **options).log_probs @ inputs[3]


def over_a_support(hidden, weight, labels, weights):
    return by_token(support=labels[:, None] // torch.arange(1, 33, device="cuda"))(hidden, weight, labels, weights)


@pytest.mark.parametrize(
    ("loss", "rows", "host_syncs"),
    [
        (summed(), TOKENS + 2 * TRAINED, 2),
        (summed(told=True, schedule="chunk"), TOKENS + 2 * TRAINED, 1),
        (summed(skip_ignored=False), 3 * TOKENS, 0),
        (by_token(schedule="recompute"), TOKENS + 3 * TRAINED, 2),
        (lambda *inputs: rl.linear_cross_entropy(*inputs[:3])[0] @ inputs[3], TOKENS + 3 * TRAINED, 1),
        (over_a_support, 0, 0),
    ],
    ids=["sum", "told", "no skipping", "recompute", "verl", "support"],
)
def test_only_rows_with_a_gradient_are_multiplied_in_backward(equal_logits, loss, rows, host_syncs):
    assert rows_and_syncs(loss) == (rows, host_syncs)


def test_chunk_looks_for_them_only_in_its_last_chunk(equal_logits):
    rows, host_syncs = rows_and_syncs(summed(schedule="chunk"))
    assert rows == pytest.approx(3 * TOKENS - 2 * 0.65 * TOKENS / 4, rel=0.01)
    assert host_syncs == 2


@pytest.mark.parametrize("layout", [{}, {"tp": 8}, {"tp": 2, "cp": 2}], ids=str)
@pytest.mark.parametrize("may_clip", [False, True])
def test_a_step_knows_its_zero_advantages_beforehand(equal_logits, layout, may_clip):
    old = {"old_log_probs": torch.zeros(1, TOKENS)} if may_clip else {}
    batch = micro_batch(QWEN, advantages=(torch.arange(TOKENS) % 4 == 0)[None].float(), **old)
    step, head = count_step(batch, vocab_size=QWEN, loss=PolicyLoss(), **layout)
    assert len(syncs(step)) == 2 * may_clip  # one for each micro-batch
    assert total(head, "flops") == 2 * HIDDEN * QWEN * TOKENS * 1.5 / layout.get("tp", 1) / layout.get("cp", 1)


@pytest.mark.parametrize(("tp", "schedule"), [(1, "auto"), (8, "auto"), (8, "recompute"), (8, None)])
def test_plan_says_what_is_moved(tp, schedule):
    job = of_sizes(f"tokens={TOKENS} hidden_size={HIDDEN} vocab_size={VOCABULARY} tp={tp} schedule={schedule}".split())
    planned = (costs.fused if schedule else costs.stock)(job, job.sizes)
    _, head = count_step(micro_batch(), tp=tp, stock=not schedule, head={"schedule": schedule or "auto"})
    assert planned.moved == pytest.approx(total(head, "moved"), 0.05)
    assert planned.gemms * GEMM_FLOPS / tp == total(head, "flops")
