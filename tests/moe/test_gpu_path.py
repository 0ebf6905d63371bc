"""The experts as a GPU runs them. Without one, that is Triton's interpreter and torch's reference products."""

import math
from unittest import mock

import pytest
import torch

from nemo_distloss.moe import ExpertBias, Experts, ModuleExperts, MoeLayer, TopKRouter
from nemo_distloss.moe.dispatch import Work
from nemo_distloss.moe.grouped import GroupedGemms, SeparateGemms, grouped
from nemo_distloss.moe.permutation import sort_by_expert
from tests import dense_models
from tests.costs import Costs
from tests.dense import assert_near, leaf

needs_grouped_mm = pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs torch 2.10")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class LeavesNans(GroupedGemms):
    """In what a GPU may leave unwritten."""

    def multiply(self, rows, stacked):
        result = super().multiply(rows, stacked)
        result[self.permutation.ends[-1] :] = math.nan
        return result


@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize(
    ("products", "dtype", "tolerance"),
    [
        (SeparateGemms, torch.float64, 1e-12),
        pytest.param(lambda permutation: LeavesNans(permutation, True), torch.bfloat16, 0.02, marks=needs_grouped_mm),
    ],
    ids=["separate", "grouped"],
)
def test_against_a_loop_over_tokens(monkeypatch, halves, products, dtype, tolerance):
    """Expert 1 is idle, and 3 stands for none."""
    pytest.importorskip("triton")
    monkeypatch.setenv("DISTLOSS_BACKEND", "triton")
    with torch.device(DEVICE):
        experts = torch.tensor([[0, 2], [2, 3], [3, 3], [2, 0], [3, 0], [0, 2], [2, 2]])
        shapes = (7, 16), (7, 2), (3, 8 * halves, 16), (3, 16, 8)
        inputs, upstream = [leaf(torch.randn(shape), dtype) for shape in shapes], torch.randn(7, 16).to(dtype)
    tokens, weights, fc1, fc2 = whole = [leaf(each, torch.float64) for each in inputs]
    rows = [
        sum((w * dense_models.mlp(x, fc1[e], fc2[e]) for e, w in zip(chosen, ws, strict=True) if e < 3), 0 * x)
        for x, chosen, ws in zip(tokens, experts.tolist(), weights, strict=True)
    ]
    permutation = sort_by_expert(experts, 3)
    output = grouped(Work(*inputs[:2], permutation), *inputs[2:], products(permutation))
    assert_near(output, torch.stack(rows), tolerance)
    expected = torch.autograd.grad(torch.stack(rows), whole, upstream.double())
    for actual, wanted in zip(torch.autograd.grad(output, inputs, upstream), expected, strict=True):
        assert_near(actual, wanted, tolerance)


@needs_grouped_mm
@pytest.mark.parametrize("everything", [False, True], ids=["plain", "with every option"])
def test_a_real_layer_never_waits_and_moves_little(everything):
    """On meta tensors, a wait raises."""
    options = {"score_function": "sigmoid", "num_groups": 8, "group_topk": 4, "capacity_factor_train": 1.25}
    with torch.device("meta"):
        router = TopKRouter(8, normalize=True, **options) if everything else TopKRouter(8)
        layer = MoeLayer(2048, 128, router, Experts(128, 2048, 8), expert_bias=ExpertBias(128) if everything else None)
        layer.experts.fc1 = torch.nn.Parameter(torch.empty(128, 2 * 768, 2048))
        layer.experts.fc2 = torch.nn.Parameter(torch.empty(128, 2048, 768))
        hidden, upstream = leaf(torch.empty(8192, 2048), torch.bfloat16), torch.empty(8192, 2048).bfloat16()
        padding = torch.empty(8192, dtype=torch.bool) if everything else None
    layer.bfloat16()
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)), Costs() as costs:
        result = layer(hidden, padding)
        torch.autograd.backward([result.output, result.aux_loss + result.z_loss], [upstream, None])
    assert costs.moved <= 4000
    assert costs.multiplications == 3 * 8192 * 2048 * (8 * 3 * 768 + 128)
    assert not {"index_add", "index_add_", "index_put", "index_put_"} & set(costs.operators)


@pytest.mark.gpu
def test_the_layer_does_not_wait_on_a_gpu():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("this GPU has no grouped products")
    layer = MoeLayer(64, 8, TopKRouter(2), Experts(8, 64, 32)).cuda().bfloat16()
    hidden = leaf(torch.randn(50, 64, device="cuda"), torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(hidden).output.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = dense_models.moe(*(x.double().cpu() for x in (hidden, *layer.parameters())), k=2, normalize=False)[0]
    assert_near(layer(hidden).output.cpu(), expected, 0.03)


def test_experts_of_your_own_have_second_derivatives():
    layer = MoeLayer(3, 4, TopKRouter(2), ModuleExperts(4, lambda: torch.nn.Linear(3, 3))).double()
    assert torch.autograd.gradgradcheck(lambda x: layer(x).output, leaf(torch.randn(5, 3).double()))
