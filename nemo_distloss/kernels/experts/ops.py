"""The experts' kernels as registered torch operators. activation.py and rows.py define what is computed."""

import torch
from torch import Tensor

from nemo_distloss.kernels.experts import activation, rows
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.kernels.ops import register


def _new_hidden(pre: Tensor, weights: Tensor, width: int) -> Tensor:
    return pre.new_empty(pre.shape[0], width)


def _activate(pre: Tensor, weights: Tensor, width: int) -> Tensor:
    return activation.activate(pre, weights, _new_hidden(pre, weights, width))


def _new_grads(pre: Tensor, weights: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(pre), torch.empty_like(weights, dtype=stat_dtype(pre.dtype))


def _activate_backward_(pre: Tensor, weights: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    pre_grad = torch.empty_like(pre)
    return pre_grad, activation.activate_backward(pre, weights, hidden, pre_grad)


def _new_sums(results: Tensor, places: Tensor) -> Tensor:
    return results.new_empty(places.shape[0], results.shape[1])


def _gather_sum(results: Tensor, places: Tensor) -> Tensor:
    return rows.gather_sum(results.contiguous(), places.contiguous())


activate = register("activate", "(Tensor pre, Tensor weights, SymInt width) -> Tensor", _activate, _new_hidden)
activate_backward_ = register(
    "activate_backward_",
    "(Tensor pre, Tensor weights, Tensor(a!) hidden) -> (Tensor, Tensor)",
    _activate_backward_,
    _new_grads,
)
gather_sum = register("gather_sum", "(Tensor results, Tensor places) -> Tensor", _gather_sum, _new_sums)
