"""The experts on a GPU: all rows at once, with one kernel between any two GEMMs and a hand-written backward.

Only the result of the first GEMM is saved. Shapes are those of permutation.py.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order, no_autocast
from nemo_distloss.kernels.experts.ops import activate, activate_backward_, gather_sum
from nemo_distloss.kernels.gemm import matmul_into
from nemo_distloss.moe.dispatch import Work
from nemo_distloss.moe.permutation import Permutation
from nemo_distloss.vocab.head.schedules import GradientSink

#: For ``fc1`` and ``fc2``: a trainer's buffer to which the GEMMs may add the gradient.
Sinks = tuple[GradientSink | None, GradientSink | None]


class GroupedGemms:
    """One launch for all experts, which reads the counts on the device. Rows of no choice are left unwritten."""

    def __init__(self, permutation: Permutation, clears_idle: bool = False) -> None:
        self.permutation = permutation
        self.clears_idle = clears_idle

    def multiply(self, rows: Tensor, stacked: Tensor) -> Tensor:
        return torch.nn.functional.grouped_mm(rows, stacked, offs=self.permutation.ends)

    def weight_grads(self, upstream: Tensor, inputs: Tensor) -> Tensor:
        grads = torch.nn.functional.grouped_mm(upstream.T, inputs, offs=self.permutation.ends)
        if self.clears_idle:
            grads.masked_fill_(self.permutation.counts_on_device()[:, None, None] == 0, 0)
        return grads


class SeparateGemms:
    """One launch for each expert, for which the host needs the counts."""

    def __init__(self, permutation: Permutation) -> None:
        self.counts = permutation.counts()
        self.permutation = permutation.trimmed(self.counts)

    def multiply(self, rows: Tensor, stacked: Tensor) -> Tensor:
        out = rows.new_empty(len(rows), stacked.shape[2])
        for part, weight, result in zip(rows.split(self.counts), stacked, out.split(self.counts), strict=True):
            torch.mm(part, weight, out=result)
        return out

    def weight_grads(self, upstream: Tensor, inputs: Tensor) -> Tensor:
        grads = inputs.new_empty(len(self.counts), upstream.shape[1], inputs.shape[1])
        for left, right, grad in zip(upstream.split(self.counts), inputs.split(self.counts), grads, strict=True):
            torch.mm(left.T, right, out=grad)
        return grads

    def add_weight_grads(self, upstream: Tensor, inputs: Tensor, totals: Tensor) -> None:
        for left, right, total in zip(upstream.split(self.counts), inputs.split(self.counts), totals, strict=True):
            if len(left):
                matmul_into(total, left.T, right, add=True)


Gemms = GroupedGemms | SeparateGemms


def gemms_for(permutation: Permutation, fc2: Tensor) -> Gemms:
    is_aligned = fc2.shape[1] % 8 == 0 and fc2.shape[2] % 8 == 0
    fits = fc2.is_cuda and fc2.dtype == torch.bfloat16 and is_aligned and len(permutation.order) and len(fc2) < 1024
    if fits and hasattr(torch.nn.functional, "grouped_mm"):
        major = torch.cuda.get_device_capability(fc2.device)[0]
        if major in (9, 10):  # on 10, some releases of torch leave the weight gradient of an idle expert unwritten
            return GroupedGemms(permutation, clears_idle=major == 10)
    return SeparateGemms(permutation)


def _weight_grads(gemms: Gemms, upstream: Tensor, inputs: Tensor, sink: GradientSink | None) -> Tensor | None:
    """What autograd gets. torch's grouped GEMM can neither add to its result nor make it wider, so it uses no sink."""
    if sink is None or not isinstance(gemms, SeparateGemms) or sink.weight_grad_is() != "accumulated":
        return gemms.weight_grads(upstream, inputs)
    sink.reach_backward()
    gemms.add_weight_grads(upstream, inputs, sink.buffer)
    return None


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, fc1: Tensor, fc2: Tensor, gemms: Gemms, sinks: Sinks
    ) -> Tensor:
        permutation = gemms.permutation
        weights = permutation.sort(weights)
        pre = gemms.multiply(tokens.index_select(0, permutation.tokens), fc1.mT)
        results = gemms.multiply(activate(pre, weights, fc2.shape[2]), fc2.mT)
        ctx.save_for_backward(tokens, weights, fc1, fc2, pre)
        ctx.gemms = gemms
        ctx.sinks = sinks
        return gather_sum(results, permutation.places)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, weights, fc1, fc2, pre = ctx.saved_tensors
        needs_tokens, needs_weights, needs_fc1, needs_fc2, *_ = ctx.needs_input_grad
        gemms = ctx.gemms
        fc1_sink, fc2_sink = ctx.sinks
        permutation = gemms.permutation
        with no_autocast(grad.device):
            upstream = grad.index_select(0, permutation.tokens)
            hidden = gemms.multiply(upstream, fc2)
            pre_grad, sorted_grad = activate_backward_(pre, weights, hidden)
            fc2_grad = _weight_grads(gemms, upstream, hidden, fc2_sink) if needs_fc2 else None
            del upstream, hidden
            tokens_grad = gather_sum(gemms.multiply(pre_grad, fc1), permutation.places) if needs_tokens else None
            fc1_grad = None
            if needs_fc1:
                fc1_grad = _weight_grads(gemms, pre_grad, tokens.index_select(0, permutation.tokens), fc1_sink)
        # The place -1 finds the zero that is appended.
        weights_grad = torch.nn.functional.pad(sorted_grad, (0, 1))[permutation.places] if needs_weights else None
        return tokens_grad, weights_grad, fc1_grad, fc2_grad, None, None


def grouped(work: Work, fc1: Tensor, fc2: Tensor, gemms: Gemms | None = None, sinks: Sinks = (None, None)) -> Tensor:
    with no_autocast(fc1.device):
        return _Grouped.apply(work.tokens, work.weights, fc1, fc2, gemms or gemms_for(work.permutation, fc2), sinks)
