"""The fused head's schedules ``keep`` and ``recompute``, which serve any upstream gradient.

Both write each part of the weight's gradient once, so neither needs an fp32 copy of it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.vocab.head.hidden import HiddenGrad, HiddenLayout
from nemo_distloss.vocab.head.plan import Plan
from nemo_distloss.vocab.head.projection import Gradients, Projection
from nemo_distloss.vocab.head.skipping import check_no_gradient, rows_with_gradient
from nemo_distloss.vocab.ops.row_op import AtLabels, Fields, RowOp, forward_in_chunks
from nemo_distloss.vocab.ops.rows import Places, Rows
from nemo_distloss.vocab.tiles import Linear


class GradientSink(Protocol):
    """A trainer's own buffer for the weight's gradient. The GEMMs add to it, and autograd gets nothing."""

    @property
    def buffer(self) -> Tensor: ...

    @property
    def trusts_known_scale(self) -> bool:
        """Whether forward may add to the buffer, with the gradient scale that the step has computed."""

    def adding_ahead(self) -> AbstractContextManager[None]:
        """In this block forward adds to the buffer, so a backward pass must follow."""

    def weight_grad_is(self) -> Literal["accumulated", "returned", "unused"]:
        """In the backward pass that is running. Under ``autograd.grad`` it is never accumulated."""

    def reach_backward(self) -> bool:
        """Backward has come to the head. Returns whether the buffer still holds what forward added."""

    def scale_matches(self, known_scale: Tensor, actual: Tensor) -> bool:
        """Whether backward brought the known gradient scale. Where that must be so, this asserts it."""


class Inputs(NamedTuple):
    hidden: Tensor  # [N, H], or this rank's part of those rows
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class HeadCall:
    """Everything about one use of the head that is not differentiable."""

    op: RowOp
    rows: Rows
    layout: HiddenLayout
    plan: Plan
    dtype: torch.dtype  # of the GEMMs' factors
    logit_dtype: torch.dtype
    sink: GradientSink | None
    finds_zeros: bool  # backward looks for the rows whose gradient is 0

    def part(self, places: Places) -> "HeadCall":
        return replace(self, op=self.op.part(places), rows=self.rows.part(places))

    @property
    def valid(self) -> int:
        return self.op.softmax.shard.valid

    def read(self, whole: Tensor, span: slice = slice(None)) -> Tensor:
        """A span of the rows to multiply, from ``layout.whole``."""
        return self.rows.read(whole, self.dtype, span, may_write=self.layout.is_split)

    def projection(self, inputs: Inputs) -> Projection:
        return Projection(Linear(inputs.weight, inputs.bias, self.valid, self.dtype, self.logit_dtype), self.plan.tile)

    def grad_writer(self, factors: Tensor, first_row: int = 0) -> Callable[[Tensor, slice, slice], None]:
        """For ``Projection.backward`` on the rows that have these factors."""

        def write_grad(tile: Tensor, block: slice, slab: slice) -> None:
            self.op.write_grad(tile, slice(first_row + block.start, first_row + block.stop), slab, factors[block])

        return write_grad


def needed_past_the_sink(sink: GradientSink | None, needed: tuple[bool, ...]) -> tuple[bool, ...] | None:
    """The needed gradients of a backward pass that must leave the sink as it is, if this is one."""
    if sink is None or (use := sink.weight_grad_is()) == "accumulated":
        return None
    return needed[0], use == "returned", needed[2]


def enter_backward(sink: GradientSink | None, needed: tuple[bool, ...]) -> tuple[GradientSink | None, tuple[bool, ...]]:
    """The sink that the running backward pass adds to, and the gradients that it needs."""
    if past := needed_past_the_sink(sink, needed):
        return None, past
    if sink is not None:
        sink.reach_backward()
    return sink, needed


def new_weight_grad(weight: Tensor, valid: int, dtype: torch.dtype) -> Tensor:
    """The GEMMs fill its first ``valid`` rows."""
    grad = weight.new_empty(weight.shape, dtype=dtype)
    if valid < len(grad):
        grad[valid:] = 0
    return grad


def _trained_part(
    call: HeadCall, hidden: Tensor, factors: Tensor, logits: Tensor | None
) -> tuple[HeadCall, Tensor, Tensor]:
    """The call, the hidden states and the factors of the rows that have a gradient. Their logits come first."""
    trained = call.rows.trained
    check_no_gradient(call.op, factors[trained:])
    places: Places | None = rows_with_gradient(call.op, factors[:trained], logits) if call.finds_zeros else None
    if places is None and call.rows.untrained:
        places = slice(0, trained)
    return (call, hidden, factors) if places is None else (call.part(places), hidden[places], factors[places])


def input_grads(
    call: HeadCall, inputs: Inputs, needed: tuple[bool, ...], factors: Tensor, logits: Tensor | None
) -> tuple[Tensor | None, ...]:
    """What autograd gets, for ``inputs`` whose ``hidden`` is from ``call.read``.

    This overwrites ``logits``, or recomputes them if there are none.
    """
    hidden, weight, _ = inputs
    call, hidden, factors = _trained_part(call, hidden, factors, logits)
    hidden_grad = rows_grad = weight_grad = bias_grad = None
    if needed[0]:
        dtype = torch.promote_types(call.layout.dtype, call.dtype)
        hidden_grad = HiddenGrad(call.layout, call.rows.total, hidden, dtype, has_gaps=call.rows.index is not None)
        rows_grad = hidden_grad.new_part(call.rows.places())
    if needed[1] and call.sink is None:
        weight_grad = new_weight_grad(weight, call.valid, torch.promote_types(weight.dtype, call.dtype))
    if needed[2]:
        bias_grad = weight.new_zeros(len(weight), dtype=stat_dtype(call.dtype))
    target = weight_grad if call.sink is None else call.sink.buffer
    grads = Gradients(rows_grad, target, bias_grad, add_to_weight=call.sink is not None)
    call.projection(inputs).backward(hidden, call.grad_writer(factors), grads, logits)
    call.op.release()
    return None if hidden_grad is None else hidden_grad.summed(), weight_grad, bias_grad


def _forward(call: HeadCall, inputs: Inputs) -> tuple[Tensor, Fields, Tensor | None]:
    """What the op saves, its results, and the logits if they are kept."""
    op = call.op
    projection = call.projection(inputs)
    linear = projection.linear
    hidden = inputs.hidden
    if call.plan.schedule == "keep":
        logits = linear.new_storage(len(hidden))
        return *op.forward(linear.logits(hidden, logits), slice(0, len(hidden))), logits
    if isinstance(op, AtLabels):
        return *op.softmax.finish(projection.stats(hidden, op.stats, op.softmax.spec.scale), op.labels), None
    memory = linear.new_storage(call.plan.chunk_rows)
    return *forward_in_chunks(op, lambda rows: linear.logits(hidden[rows], memory), call.plan.chunk_rows), None


class _OnHidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall) -> Any:
        hidden = call.read(call.layout.whole(hidden))
        saved, fields, logits = _forward(call, Inputs(hidden, weight, bias))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, saved, logits)
        ctx.call = call
        ctx.has_logits = logits is not None
        return tuple(fields)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> Any:
        call = ctx.call
        hidden, weight, bias, saved, logits = ctx.saved_tensors
        # ``data`` hides the overwriting from autograd, so that a second backward can run, and recompute.
        logits = logits.data if ctx.has_logits else None
        ctx.has_logits = False
        sink, needed = enter_backward(call.sink, ctx.needs_input_grad)
        call = replace(call, sink=sink)
        factors = call.op.factors(saved, slice(0, len(saved)), grads)
        return *input_grads(call, Inputs(hidden, weight, bias), needed, factors, logits), None


def run_on_hidden(call: HeadCall, inputs: Inputs) -> Fields:
    """The op's differentiable results for ``call.rows``."""
    return _OnHidden.apply(*inputs, call)
