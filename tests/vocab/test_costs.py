"""Memory, traffic and launches at the sizes that people train: bf16, forward and backward."""

import pytest
import torch

import nemo_distloss as dl
from tests.costs import Costs

LLAMA_3, QWEN_3 = (4096, 131072), (2048, 151936)
needs_out_dtype = pytest.mark.skipif(
    "dtype" not in torch.ops.aten.addmm.overloads(), reason="this torch cannot add a bf16 product to an fp32 sum"
)


def costs(loss, *shapes):
    inputs = [torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    labels = torch.empty(shapes[0][0], device="meta", dtype=torch.int64)
    with Costs() as found:
        torch.autograd.grad(loss(*inputs, labels), inputs)
    return found


def head_costs(loss, tokens, width, size):
    """The costs, and how many whole matrix products they come to."""
    found = costs(loss, (tokens, width), (size, width))
    return found, round(found.multiplications / (tokens * width * size), 6)


@pytest.mark.parametrize(
    ("shape", "peak", "moved"),
    [
        ((2048, *LLAMA_3), 1650, 1800),
        ((8192, *LLAMA_3), 3300, 7000),
        pytest.param((32768, *QWEN_3), 2078, 33810, marks=needs_out_dtype),
    ],
)
def test_linear_cross_entropy(shape, peak, moved):
    found, products = head_costs(lambda *inputs: dl.linear_cross_entropy(*inputs, skip_ignored=False), *shape)
    assert products == 3
    assert found.peak <= peak
    assert found.moved <= moved


def test_recompute_holds_512_mib_beyond_the_gradients():
    def loss(*inputs):
        return dl.linear_token_log_probs(*inputs, schedule="recompute", skip_ignored=False).log_probs.sum()

    found, products = head_costs(loss, 8192, *LLAMA_3)
    assert products == 4
    assert found.peak <= 1600


@pytest.mark.parametrize(("shape", "products"), [((8192, *LLAMA_3), 3), ((32768, *QWEN_3), 4)])
def test_auto_keeps_the_logits_of_per_token_results_only_while_they_are_small(shape, products):
    def loss(*inputs):
        return dl.linear_token_log_probs(*inputs, skip_ignored=False).log_probs.sum()

    assert head_costs(loss, *shape)[1] == products


@needs_out_dtype
def test_any_sum_over_tokens_costs_what_cross_entropy_does():
    def loss(hidden, weight, labels):
        head = dl.Head.from_hidden(hidden, weight, skip_ignored=False)
        return head.sum_over_tokens(lambda tokens: tokens.log_probs.exp() - tokens.entropy, labels, entropy=True).loss

    found, products = head_costs(loss, 32768, *QWEN_3)
    assert products == 3
    assert found.peak <= 2078


@pytest.mark.parametrize("schedule", ["auto", "keep", "chunk", "recompute"])
def test_nothing_is_kept_under_no_grad(schedule):
    hidden, weight = (torch.empty(rows, 4096, device="meta").bfloat16().requires_grad_() for rows in (8192, 131072))
    labels = torch.empty(8192, device="meta", dtype=torch.int64)
    with torch.no_grad(), Costs() as found:
        dl.linear_cross_entropy(hidden, weight, labels, schedule=schedule, skip_ignored=False)
    assert found.multiplications == 8192 * 4096 * 131072
    assert found.peak <= 330


def test_cross_entropy_from_logits():
    found = costs(dl.cross_entropy, (8192, 131072))
    assert len(found.operators) <= 20, found.operators
    assert found.moved <= 3 * 2048 + 8
