"""The fused head's schedule ``chunk``, for a sum over tokens. Each chunk costs the op's collectives.

A token's loss depends on that token alone, so a chunk's gradients can be made during forward, while its
logits exist. All that they lack is the gradient scale, which is the gradient that the sum gets in backward.
Backward multiplies them by it. If the scale is known beforehand, forward adds to the trainer's buffer directly.

The rows that are known to get no gradient come last, and their chunks take one GEMM. Finding the others that have none
is a host sync. So a CPU looks for them in every chunk, and a GPU only in the last that is trained.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.formula import SumFormula
from nemo_distloss.vocab.head.hidden import HiddenGrad
from nemo_distloss.vocab.head.projection import Gradients
from nemo_distloss.vocab.head.schedules import HeadCall, Inputs, input_grads, needed_past_the_sink, new_weight_grad
from nemo_distloss.vocab.head.skipping import check_no_gradient, rows_with_gradient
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
    trained = call.rows.trained
    chunks = spans(trained, call.plan.chunk_rows)
    if call.rows.untrained:
        chunks += [slice(trained + s.start, trained + s.stop) for s in spans(call.rows.untrained, call.plan.chunk_rows)]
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


class _Chunk(NamedTuple):
    """The rows of one chunk that backward multiplies. They are ``span`` of the rows of ``call``."""

    call: HeadCall
    span: slice
    hidden: Tensor
    factors: Tensor
    is_first: bool
    is_last: bool  # of those that are trained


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
        if span.stop > self.call.rows.trained:
            check_no_gradient(op, factors)
        else:
            self._train(self._with_gradient(span, hidden, factors))
        return total, factors, fields

    def _with_gradient(self, span: slice, hidden: Tensor, factors: Tensor) -> _Chunk:
        call = self.call
        is_last = span.stop == call.rows.trained
        looks = call.finds_zeros and (hidden.is_cpu or is_last)
        places = rows_with_gradient(call.op, factors, self.logits) if looks else None
        if places is None:
            return _Chunk(call, span, hidden, factors, is_first=span.start == 0, is_last=is_last)
        part = call.part(span.start + places)
        return _Chunk(part, slice(0, len(places)), hidden[places], factors[places], span.start == 0, is_last)

    def _train(self, chunk: _Chunk) -> None:
        if self.early.known_scale is not None:
            self._backward(chunk, self.call.op.scaled(chunk.factors, self.early.known_scale))
        elif self.call.dtype == torch.float16:
            self._backward_without_underflow(chunk)
        else:
            self._backward(chunk, chunk.factors)

    def _backward(self, chunk: _Chunk, factors: Tensor, hidden_divisor: Tensor | None = None) -> None:
        early = self.early
        part = None
        if self.hidden_grad is not None:
            part = self.hidden_grad.new_part(chunk.call.rows.places(chunk.span), chunk.is_last, hidden_divisor)
        grads = Gradients(part, early.weight, early.bias, early.known_scale is not None or not chunk.is_first)
        self.projection.backward(chunk.hidden, chunk.call.grad_writer(factors, chunk.span.start), grads, self.logits)

    def _backward_without_underflow(self, chunk: _Chunk) -> None:
        """The loss scale arrives only in backward. So each chunk gets one of its own, which is undone in fp32."""
        bounds = self.call.op.grad_bounds(chunk.factors)
        largest = bounds.max() if len(bounds) else bounds.new_ones(())
        scale = (_FP16_PEAK / largest).log2().floor().clamp(-64, 64).exp2()  # a power of two loses no digit
        for total in (None if chunk.is_first else self.early.weight, self.early.bias):
            if total is not None:
                total.mul_(scale)
        self._backward(chunk, self.call.op.scaled(chunk.factors, scale), hidden_divisor=scale)
        for total in (self.early.weight, self.early.bias):
            if total is not None:
                total.div_(scale)


def _new_hidden_grad(call: HeadCall, hidden: Tensor, known_scale: Tensor | None) -> HiddenGrad:
    # An fp16 gradient would underflow while it lacks the loss scale.
    waits_for_scale = known_scale is None and hidden.dtype == torch.float16
    dtype = stat_dtype(call.dtype) if waits_for_scale or hidden.dtype != call.dtype else call.dtype
    return HiddenGrad(call.layout, len(hidden), hidden, dtype, has_gaps=call.finds_zeros or call.rows.index is not None)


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

        if past := needed_past_the_sink(call.sink, ctx.needs_input_grad):  # the early gradients wait for a later pass
            return *recomputed(replace(call, sink=None), past, scale), scale, None, None, None, None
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
