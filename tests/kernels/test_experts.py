import math

import pytest
import torch
from torch.nn.functional import gelu, silu

from nemo_distloss.kernels.experts import small_gemms as small_gemms
from nemo_distloss.kernels.experts.activation import activate, activate_backward
from nemo_distloss.kernels.experts.rows import RowSums, gather_sum, take_rows
from tests.dense import assert_near, leaf

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 2e-6, torch.float64: 1e-13}


@pytest.fixture(params=["cpu", "torch", "triton"], autouse=True)
def _backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("DISTLOSS_BACKEND", request.param)
    with torch.device("cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"):
        yield


def both_ways(pre, weights, upstream):
    hidden, again, pre_grad = torch.empty_like(upstream), upstream.clone(), torch.empty_like(pre)
    weights_grad = activate_backward(pre, weights, again, pre_grad)
    return activate(pre, weights, hidden), again, pre_grad, weights_grad


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize(("rows", "width"), [(7, 3), (5, 64), (31, 1133)])
@pytest.mark.real_kernels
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
@pytest.mark.real_kernels
def test_a_nan_comes_through_in_its_own_row(dtype):
    pre, weights = torch.randn(4, 2 * 35).to(dtype), torch.rand(4)
    pre[0, 1] = pre[1, -1] = weights[2] = math.nan
    for result in both_ways(pre, weights, torch.ones(4, 35, dtype=dtype))[:3]:
        assert result.isnan().any(1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(1, 3), (9, 1133)])
@pytest.mark.real_kernels
def test_gather_sum(dtype, tokens, width):
    rows, places = torch.randn(20, width).to(dtype), torch.randint(-1, 19, (tokens, 3))
    rows[19] = math.nan  # which no place names, and -1 must not
    places[0, 1] = -1
    expected = torch.stack([rows[choices[choices >= 0]].double().sum(0) for choices in places])
    assert_near(gather_sum(rows, places), expected, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("width", [3, 261])
def test_rows_are_taken_and_added_up(dtype, width):
    tokens, index = torch.randn(300, width).to(dtype), torch.randint(290, (700,))
    tile, sums = take_rows(tokens, index, tokens.new_empty(700, width)), RowSums(tokens)
    assert torch.equal(tile, tokens[index])
    sums.add(index[:400], tile[:400])
    sums.add(index[400:], tile[400:])
    assert_near(sums.result(), tokens.double() * index.bincount(minlength=300)[:, None], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("height", "width"), [(1, 1), (5, 3), (33, 70)])
def test_small_products(dtype, height, width):
    experts, sizes = [1, 2, 4], [6, 1, 9]
    stacked, narrow, wide = (torch.randn(shape).to(dtype) for shape in ((5, height, width), (16, height), (16, width)))
    of_row = stacked.double()[torch.tensor(experts).repeat_interleave(torch.tensor(sizes))]
    for rows, like, weights in [(narrow, wide, of_row), (wide, narrow, of_row.mT)]:
        out = torch.full_like(like, math.nan)
        small_gemms.multiply(rows, stacked, experts, sizes, out, transposed=rows is wide)
        assert_near(out, (rows.double()[:, None] @ weights)[:, 0], TOLERANCES[dtype])
    expected = stacked.double().clone()
    stacked[2] = stacked[4] = math.nan
    small_gemms.weight_grads(narrow, wide, experts, sizes, stacked, adds_first=True)
    for expert, left, right in zip(experts, narrow.double().split(sizes), wide.double().split(sizes), strict=True):
        expected[expert] = left.T @ right + expected[expert] * (expert == 1)
    assert_near(stacked, expected, TOLERANCES[dtype])
