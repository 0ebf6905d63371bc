"""Several experts' GEMMs on a CPU, each on its own run of rows. Every tensor is contiguous.

Threads share one small GEMM badly, so each gets whole ones where MKL is there.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from nemo_distloss.kernels.mkl import Matrices, batched_gemms, has_batched_gemms


def _is_batched(out: Tensor, sizes: Sequence[int]) -> bool:
    return len(sizes) > 1 and has_batched_gemms(out)


def _runs(rows: Tensor, sizes: Sequence[int], is_transposed: bool = False) -> Matrices:
    width = rows.shape[1]
    steps = (size * width * rows.itemsize for size in sizes[:-1])
    return Matrices(list(accumulate(steps, initial=rows.data_ptr())), width, is_transposed)


def _of_experts(stacked: Tensor, experts: Sequence[int], is_transposed: bool = False) -> Matrices:
    _, height, width = stacked.shape
    start = stacked.data_ptr()
    step = height * width * stacked.itemsize
    return Matrices([start + expert * step for expert in experts], width, is_transposed)


def multiply(
    rows: Tensor, stacked: Tensor, experts: Sequence[int], sizes: Sequence[int], out: Tensor, *, transposed: bool
) -> Tensor:
    """Fill ``out`` with each run of ``rows`` times its expert's matrix, or that ``transposed``. Return it."""
    if _is_batched(out, sizes):
        shapes = [(size, out.shape[1], rows.shape[1]) for size in sizes]
        batched_gemms(
            out.dtype, shapes, _runs(rows, sizes), _of_experts(stacked, experts, transposed), _runs(out, sizes)
        )
        return out
    stacked = stacked.mT if transposed else stacked
    for expert, part, result in zip(experts, rows.split(list(sizes)), out.split(list(sizes)), strict=True):
        torch.mm(part, stacked[expert], out=result)
    return out


def weight_grads(
    upstream: Tensor, inputs: Tensor, experts: Sequence[int], sizes: Sequence[int], grads: Tensor, *, adds_first: bool
) -> None:
    """Write each run's ``upstream.T @ inputs`` to its expert's matrix of ``grads``. The first may be added instead."""
    if _is_batched(grads, sizes):
        shapes = [(upstream.shape[1], inputs.shape[1], size) for size in sizes]
        operands = _runs(upstream, sizes, is_transposed=True), _runs(inputs, sizes), _of_experts(grads, experts)
        batched_gemms(grads.dtype, shapes, *operands, adds_first)
        return
    parts = zip(experts, upstream.T.split(list(sizes), 1), inputs.split(list(sizes)), strict=True)
    for index, (expert, left, right) in enumerate(parts):
        grads[expert].addmm_(left, right, beta=int(adds_first and not index))
