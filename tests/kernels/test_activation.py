import math

import pytest
import torch
from torch.nn.functional import gelu, silu

from nemo_distloss.kernels.activation import activate, activate_backward
from tests.dense import assert_near, leaf

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-6, torch.float64: 1e-13}


@pytest.fixture(params=["cpu", "torch"], autouse=True)
def _backend(request, monkeypatch):
    monkeypatch.setenv("DISTLOSS_BACKEND", request.param)


def both_ways(pre, weights, upstream):
    hidden, again, pre_grad = torch.empty_like(upstream), upstream.clone(), torch.empty_like(pre)
    weights_grad = activate_backward(pre, weights, again, pre_grad)
    return activate(pre, weights, hidden), again, pre_grad, weights_grad


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize(("rows", "width"), [(7, 3), (5, 64), (301, 133)])
def test_against_the_formula(dtype, halves, rows, width):
    pre, upstream = (3 * torch.randn(rows, halves * width)).to(dtype), torch.randn(rows, width).to(dtype)
    pre[0, :2] = torch.tensor([-200, 200])  # where the exponential leaves fp32's range
    weights = torch.rand(rows)
    x, w = leaf(pre.double()), leaf(weights.double())
    hidden = (gelu(x) if halves == 1 else silu(x[:, :width]) * x[:, width:]) * w[:, None]
    expected = hidden, hidden, *torch.autograd.grad(hidden, (x, w), upstream.double())
    for actual, wanted in zip(both_ways(pre, weights, upstream), expected, strict=True):
        assert_near(actual, wanted, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_nan_comes_through_in_its_own_row(dtype):
    pre, weights = torch.randn(4, 2 * 35).to(dtype), torch.rand(4)
    pre[0, 1] = pre[1, -1] = weights[2] = math.nan
    for result in both_ways(pre, weights, torch.ones(4, 35, dtype=dtype))[:3]:
        assert result.isnan().any(1).tolist() == [True, True, True, False]
