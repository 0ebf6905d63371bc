"""What only a GPU can show. The shared kernel tests move to one by themselves."""

import pytest
import torch

import nemo_distloss as dl
from tests import dense
from tests.dense import assert_near, leaf

pytestmark = pytest.mark.gpu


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


def test_the_head_sums_in_fp32_and_need_not_wait():
    hidden, weight = (leaf(torch.randn(rows, 256, device="cuda") / 4, torch.bfloat16) for rows in (4096, 5003))
    labels, whole = torch.randint(5003, (4096,), device="cuda"), [leaf(x, torch.float64) for x in (hidden, weight)]
    dense.cross_entropy(whole[0] @ whole[1].T, labels).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        dl.linear_cross_entropy(hidden, weight, labels, chunk_size=16, skip_ignored=False).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(weight.grad, whole[1].grad, 6e-3)  # 256 chunks summed in bf16 would be off by several times this
    assert_near(hidden.grad, whole[0].grad, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_of_16_bit_embeddings_are_fp32(dtype):
    rows = leaf(torch.nn.functional.normalize(torch.randn(2, 4000, 64, device="cuda"), dim=-1), dtype)
    whole = leaf(rows, torch.float64)
    expected = dense.cross_entropy(20 * whole[0] @ whole[1].T, torch.arange(4000, device="cuda"), reduction="sum")
    loss = dl.losses.in_batch_losses(*rows).sum()
    assert_near(loss, expected)
    assert_near(torch.autograd.grad(loss, rows)[0], torch.autograd.grad(expected, whole)[0], 1e-2)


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
