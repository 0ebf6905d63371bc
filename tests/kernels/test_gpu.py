"""What only a GPU can show. The shared kernel tests move to one by themselves."""

import subprocess
import sys

import pytest
import torch

import nemo_distloss as dl
from nemo_distloss._checks import check_values
from nemo_distloss.kernels import gemm
from nemo_distloss.losses import in_batch_losses
from tests import dense
from tests.dense import assert_near, leaf

pytestmark = pytest.mark.gpu


@pytest.mark.real_kernels
def test_a_cuda_graph_replays_forward_and_backward():
    logits, labels = leaf(torch.randn(64, 9000, device="cuda")), torch.randint(9000, (64,), device="cuda")

    def step():
        loss = dl.cross_entropy(logits, labels, z_loss=0.1)
        return loss, *torch.autograd.grad(loss, logits)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    logits.data.normal_()
    labels[::2] = -100
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("has_out_dtype", [True, False], ids=["this torch", "as before torch 2.10"])
@pytest.mark.parametrize("schedule", ["chunk", "recompute"])
def test_the_head_sums_in_fp32_with_no_host_sync(monkeypatch, schedule, has_out_dtype):
    """The vocabulary is no multiple of 8, and the weight's padding holds NaNs."""
    if not has_out_dtype:
        monkeypatch.setattr(gemm, "_has_out_dtype", lambda _: False)
    hidden, weight = (leaf(torch.randn(rows, 64, device="cuda") / 2, torch.bfloat16) for rows in (1024, 1024))
    weight.data[1003:] = torch.nan
    labels, whole = torch.randint(1003, (1024,), device="cuda"), [leaf(x, torch.float64) for x in (hidden, weight)]
    dense.cross_entropy(whole[0] @ whole[1][:1003].T, labels).backward()
    options = {"vocab": dl.Vocab(1003), "schedule": schedule, "chunk_size": 8, "skip_ignored": False}
    torch.cuda.set_sync_debug_mode("error")
    try:
        dl.linear_cross_entropy(hidden, weight, labels, **options).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(weight.grad, whole[1].grad, 6e-3)  # 128 chunks summed in bf16 would be off by several times this
    assert_near(hidden.grad, whole[0].grad, 1e-2)


@pytest.mark.real_kernels
def test_a_label_past_the_vocabulary_stops_the_device():
    program = (
        "import torch, nemo_distloss as dl; "
        "print(dl.cross_entropy(torch.zeros(1, 8).cuda(), torch.tensor([8]).cuda()).item())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode
    assert "labels must be in" in result.stdout + result.stderr


def test_an_assertion_may_have_a_long_rule():
    check_values(torch.ones(2, device="cuda") > 0, "so many words " * 30, str)
    assert torch.ones((), device="cuda").item() == 1  # so the device has not stopped


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_of_16_bit_embeddings_are_fp32(dtype):
    rows = leaf(torch.nn.functional.normalize(torch.randn(2, 4000, 64, device="cuda"), dim=-1), dtype)
    whole = leaf(rows, torch.float64)
    expected = dense.cross_entropy(20 * whole[0] @ whole[1].T, torch.arange(4000, device="cuda"), reduction="sum")
    loss = in_batch_losses(*rows).sum()
    assert_near(loss, expected)
    assert_near(torch.autograd.grad(loss, rows)[0], torch.autograd.grad(expected, whole)[0], 1e-2)


@pytest.mark.real_kernels
def test_more_than_two_to_the_31_logits_in_no_extra_memory():
    logits = torch.randn(16500, 131072, device="cuda", dtype=torch.bfloat16)
    labels, last = torch.randint(131072, (16500,), device="cuda"), leaf(logits[-4:], torch.float64)
    dense.cross_entropy(last, labels[-4:], reduction="sum").backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = dl.cross_entropy(logits.requires_grad_(), labels, reduction="sum", overwrite_logits=True)
    (grad,) = torch.autograd.grad(loss, logits)
    assert torch.cuda.max_memory_allocated() - before < 2**23
    assert_near(grad[-4:], last.grad, 8e-3)
