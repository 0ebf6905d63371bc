"""The fused head at a few columns of each row. It takes a dot product for each, and no GEMM.

Shapes: N rows; K columns for each; H hidden size; V rows of the weight on this rank. Beyond the gradients, only
tensors of N x K and N x H are made.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss.kernels import ops
from nemo_distloss.vocab.head.hidden import HiddenGrad, HiddenLayout
from nemo_distloss.vocab.head.schedules import GradientSink, Inputs, enter_backward


def logits_at(inputs: Inputs, columns: Tensor, layout: HiddenLayout, sink: GradientSink | None) -> Tensor:
    """The differentiable ``[N, K]`` logits at this rank's ``columns``, in at least fp32. A column of -1 gives 0."""
    return _AtColumns.apply(*inputs, columns, layout, sink)


def _by_column(columns: Tensor, grad: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The rows and the gradients of the entries that have one, sorted by column, and where each column's begin."""
    keys, order = columns.int().masked_fill_(grad == 0, -1).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(size + 1, dtype=keys.dtype, device=keys.device))
    return order // columns.shape[1], grad.flatten()[order], offsets


class _AtColumns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        columns: Tensor,
        layout: HiddenLayout,
        sink: GradientSink | None,
    ) -> Tensor:
        hidden = layout.whole(hidden).to(weight.dtype)  # under autocast, casting the weight would read all of it
        logits = ops.gathered_dots(hidden, weight, columns)
        if bias is not None and len(bias):
            logits += bias[columns].masked_fill_(columns < 0, 0)
        ctx.save_for_backward(hidden, weight, columns)
        ctx.layout = layout
        ctx.sink = sink
        return logits

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, columns = ctx.saved_tensors
        sink, needed = enter_backward(ctx.sink, ctx.needs_input_grad)
        grad = grad.masked_fill(columns < 0, 0)
        hidden_grad = weight_grad = bias_grad = None
        if needed[0]:  # first, so that its sum over TP runs behind the rest
            hidden_grad = HiddenGrad(ctx.layout, len(hidden), hidden, ctx.layout.dtype, has_gaps=False)
            part = hidden_grad.new_part(slice(None))
            offsets = torch.arange(len(hidden) + 1, device=hidden.device) * columns.shape[1]
            ops.gathered_sums_(part.memory, weight, columns.flatten(), grad.flatten(), offsets, False)
            part.store()
        entries = _by_column(columns, grad, len(weight)) if needed[1] or needed[2] else ()
        if sink is not None:
            ops.gathered_sums_(sink.buffer, hidden, *entries, True)
        elif needed[1]:
            weight_grad = weight.new_empty(weight.shape)
            ops.gathered_sums_(weight_grad, hidden, *entries, False)
        if needed[2]:
            bias_grad = grad.new_empty(len(weight))
            ops.gathered_sums_(bias_grad[:, None], hidden.new_ones(len(hidden), 1), *entries, False)
        return None if hidden_grad is None else hidden_grad.summed(), weight_grad, bias_grad, None, None, None
