"""The fused head's schedule ``chunk``, for a sum over tokens. Each chunk costs the op's collectives.

A token's loss depends on that token alone, so a chunk's gradients can be made during forward, while its
logits exist. All that they lack is the gradient scale, which is the gradient that the sum gets in backward.
Backward multiplies them by it. If the scale is known beforehand, forward adds to the trainer's buffer directly.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.formula import SumFormula
from nemo_distloss.vocab.head.hidden import HiddenGrad
from nemo_distloss.vocab.head.projection import Gradients
from nemo_distloss.vocab.head.schedules import HeadCall, Inputs, input_grads, new_weight_grad, past_the_sink
from nemo_distloss.vocab.ops.row_op import Fields, join_fields, map_fields
from nemo_distloss.vocab.tiles import spans

_FP16_PEAK = 2.0**14  # for the logits' gradient: a quarter of the largest fp16 number
_ONLY_THE_WEIGHT = (False, True, False)


@dataclass
class _EarlyGradients:
    """The inputs' gradients for a loss of ``known_scale`` times the sum, or of the sum itself."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    known_scale: Tensor | None  # if there is one, ``weight`` is the sink's buffer


def sum_in_chunks(
    call: HeadCall, inputs: Inputs, formula: SumFormula, per_token: Sequence[Tensor], known_scale: Tensor | None
) -> tuple[Tensor, Fields]:
    """The formula's sum over ``call.rows``, and their results. ``known_scale`` needs a sink of at least fp32."""
    chunks = spans(len(call.rows), call.plan.chunk_rows)
    pieces = [values.split([span.stop - span.start for span in chunks]) for values in per_token]
    runner = _ChunkRunner(call, inputs, formula, known_scale)
    with nullcontext() if known_scale is None or call.sink is None else call.sink.adding_ahead():
        results = [runner.run(span, [piece[number] for piece in pieces]) for number, span in enumerate(chunks)]
    call.op.release()
    if runner.hidden_grad is not None:
        runner.early.hidden = runner.hidden_grad.summed()
    sums, factors, fields = zip(*results, strict=True)
    loss = _HandOver.apply(*inputs, torch.stack(sums).sum(), runner.hidden, torch.cat(factors), call, runner.early)
    return loss, join_fields(fields)


class _ChunkRunner:
    """Takes each chunk through forward and backward, in the same memory."""

    @torch.no_grad()
    def __init__(self, call: HeadCall, inputs: Inputs, formula: SumFormula, known_scale: Tensor | None) -> None:
        self.call = call
        self.hidden = call.layout.whole(inputs.hidden)
        self.hidden_grad = _new_hidden_grad(call, self.hidden, known_scale) if inputs.hidden.requires_grad else None
        self.formula = formula
        self.early = _new_gradients(call, inputs, known_scale)
        self.projection = call.projection(inputs)
        self.logits = self.projection.linear.new_storage(call.plan.chunk_rows)

    @torch.no_grad()
    def run(self, span: slice, per_token: Sequence[Tensor]) -> tuple[Tensor, Tensor, Fields]:
        """The chunk's sum, the factors of its gradient, and its results."""
        op = self.call.op
        hidden = self.call.read(self.hidden, span)
        saved, fields = op.forward(self.projection.linear.logits(hidden, self.logits), span)
        total, upstream = _differentiate(self.formula, fields, per_token)
        factors = op.factors(saved, span, upstream)
        if self.early.known_scale is not None:
            self._backward(hidden, span, op.scaled(factors, self.early.known_scale))
        elif self.call.dtype == torch.float16:
            self._backward_without_underflow(hidden, span, factors)
        else:
            self._backward(hidden, span, factors)
        return total, factors, fields

    def _backward(self, hidden: Tensor, span: slice, factors: Tensor, hidden_divisor: Tensor | None = None) -> None:
        early = self.early
        part = None if self.hidden_grad is None else self.hidden_grad.new_part(span, hidden_divisor)
        grads = Gradients(part, early.weight, early.bias, add_to_weight=early.known_scale is not None or span.start > 0)
        self.projection.backward(hidden, self.call.grad_writer(factors, span.start), grads, self.logits)

    def _backward_without_underflow(self, hidden: Tensor, span: slice, factors: Tensor) -> None:
        """The loss scale arrives only in backward. So each chunk gets one of its own, which is undone in fp32."""
        bounds = self.call.op.grad_bounds(factors)
        largest = bounds.max() if len(bounds) else bounds.new_ones(())
        scale = (_FP16_PEAK / largest).log2().floor().clamp(-64, 64).exp2()  # a power of two loses no digit
        for total in (self.early.weight if span.start > 0 else None, self.early.bias):
            if total is not None:
                total.mul_(scale)
        self._backward(hidden, span, self.call.op.scaled(factors, scale), hidden_divisor=scale)
        for total in (self.early.weight, self.early.bias):
            if total is not None:
                total.div_(scale)


def _new_hidden_grad(call: HeadCall, hidden: Tensor, known_scale: Tensor | None) -> HiddenGrad:
    # An fp16 gradient would underflow while it lacks the loss scale.
    waits_for_scale = known_scale is None and hidden.dtype == torch.float16
    dtype = stat_dtype(call.dtype) if waits_for_scale or hidden.dtype != call.dtype else call.dtype
    return HiddenGrad(call.layout, call.rows, hidden, dtype)


def _new_gradients(call: HeadCall, inputs: Inputs, known_scale: Tensor | None) -> _EarlyGradients:
    _, weight, bias = inputs
    wide = stat_dtype(call.dtype)
    early = _EarlyGradients(None, None, None, known_scale)
    if known_scale is not None and call.sink is not None:
        early.weight = call.sink.buffer
    elif weight.requires_grad:
        early.weight = new_weight_grad(weight, call.valid, wide)
    if bias is not None and bias.requires_grad:
        early.bias = bias.new_zeros(bias.shape, dtype=wide)
    return early


@torch.enable_grad()
def _differentiate(formula: SumFormula, fields: Fields, per_token: Sequence[Tensor]) -> tuple[Tensor, Fields]:
    """The formula's sum, which keeps its graph for whatever else it read, and its gradient in each field."""
    fields = map_fields(lambda field: field.detach().requires_grad_(field.is_floating_point()), fields)
    leaves = {place: field for place, field in enumerate(fields) if field is not None and field.requires_grad}
    # These hooks shadow those of activation checkpointing, which would run the whole function again for this.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        total = formula(fields, *per_token)
    if not total.requires_grad:
        return total, (None,) * len(fields)
    grads = torch.autograd.grad(total, list(leaves.values()), retain_graph=True, allow_unused=True)
    return total, tuple(map(dict(zip(leaves, grads, strict=True)).get, range(len(fields))))


class _HandOver(torch.autograd.Function):
    """Makes the sum depend on the inputs, whose gradients exist already."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        total: Tensor,
        whole_hidden: Tensor,
        factors: Tensor,
        call: HeadCall,
        early: _EarlyGradients,
    ) -> Tensor:
        ctx.save_for_backward(whole_hidden, weight, bias, factors)
        ctx.call = call
        ctx.early = early
        return total.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor) -> Any:
        call = ctx.call
        *saved, factors = ctx.saved_tensors
        inputs = Inputs(*saved)

        def recomputed(call: HeadCall, needed: tuple[bool, ...], scale: Tensor) -> tuple[Tensor | None, ...]:
            rows = inputs._replace(hidden=call.rows.read(inputs.hidden, call.dtype))
            return input_grads(call, rows, needed, call.op.scaled(factors, scale), None)

        if aside := past_the_sink(call, ctx.needs_input_grad):  # the early gradients wait for the pass that trains
            return *recomputed(*aside, scale), scale, None, None, None, None
        early = ctx.early
        ctx.early = None
        was_added = call.sink is not None and call.sink.reach_backward()
        grads: Sequence[Tensor | None]
        if early is None:  # an earlier backward gave the gradients away
            grads = recomputed(call, ctx.needs_input_grad, scale)
        elif early.known_scale is None:
            grads = _apply_scale(call, inputs, early, scale)
        elif call.sink.scale_matches(early.known_scale, scale):
            grads = early.hidden, None, early.bias
            if not was_added:  # the sink has been zeroed, perhaps on this rank alone, so there must be no collective
                recomputed(call, _ONLY_THE_WEIGHT, scale)
        else:
            if was_added:  # a pass of its own rounds as forward did, and so takes back all that forward added
                recomputed(call, _ONLY_THE_WEIGHT, -early.known_scale)
            grads = recomputed(call, ctx.needs_input_grad, scale)
        return *grads, scale, None, None, None, None


def _apply_scale(call: HeadCall, inputs: Inputs, early: _EarlyGradients, scale: Tensor) -> list[Tensor | None]:
    scale = scale.view(1)  # on a GPU, a 0-d scale would be rounded to bf16 first, and so bias the whole gradient
    if call.sink is not None and early.weight is not None:
        call.sink.buffer.addcmul_(early.weight, scale)
        early.weight = None
    grads: list[Tensor | None] = []
    for grad, tensor in zip((early.hidden, early.weight, early.bias), inputs, strict=True):
        if grad is not None and tensor is not None:
            out = grad if grad.dtype == tensor.dtype else torch.empty_like(grad, dtype=tensor.dtype)
            grad = torch.mul(grad, scale, out=out)
        grads.append(grad)
    return grads
