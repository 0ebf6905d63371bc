"""The softmax op with the output projection fused in. Each chunk costs one all-gather.

Where each row's weight in the loss is known up front, the gradients are made during forward, for three
matrix products in all. Otherwise backward recomputes the logits, for four.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order, no_autocast
from nemo_distloss.vocab.chunks import Gradients, Plan, Walk
from nemo_distloss.vocab.formula import CrossEntropy, Score
from nemo_distloss.vocab.softmax import Summary

# Takes the weight's gradient before it is rounded to the weight's dtype; returns what autograd gets instead.
WeightGradHook: TypeAlias = Callable[[Tensor], Tensor]
Inputs: TypeAlias = tuple[Tensor, Tensor, Tensor | None]  # hidden [N, H], weight, bias


def _recompute(ctx: Any, grads_of: Callable[[Tensor], Summary]) -> Gradients:
    *inputs, stats = ctx.saved_tensors
    walk = Walk(ctx.plan, *inputs)
    factors = ctx.plan.softmax.factors(stats, grads_of(stats))
    grads = walk.new_gradients(*ctx.needs_input_grad[:3])
    with no_autocast(stats.device):
        for chunk in walk.chunks():
            walk.backward(chunk, factors[chunk.span], grads)
    return grads


def _hand_over(grads: Gradients, hook: WeightGradHook | None) -> tuple[Tensor | None, ...]:
    """Autograd itself rounds each gradient to its input's dtype."""
    weight = grads.weight if hook is None or grads.weight is None else hook(grads.weight)
    return grads.hidden, weight, grads.bias, None


class _Summary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, settings: Any) -> Any:
        ctx.plan, ctx.hook = settings
        softmax, walk = ctx.plan.softmax, Walk(ctx.plan, hidden, weight, bias)
        stats = walk.new_stats()
        with no_autocast(hidden.device):
            for chunk in walk.chunks():
                stats[chunk.span] = walk.stats(chunk)
        ctx.save_for_backward(hidden, weight, bias, stats)
        return tuple(softmax.summary(stats, ctx.plan.labels))

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> Any:
        return _hand_over(_recompute(ctx, lambda _: Summary(*grads)), ctx.hook)


class _WeightedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, settings: Any) -> Any:
        ctx.plan, ctx.hook, ctx.formula, ctx.weights = settings
        softmax, walk = ctx.plan.softmax, Walk(ctx.plan, hidden, weight, bias)
        stats, ctx.grads = walk.new_stats(), walk.new_gradients(*ctx.needs_input_grad[:3])
        with no_autocast(hidden.device):
            for chunk in walk.chunks():
                stats[chunk.span] = part = walk.stats(chunk)
                upstream = ctx.formula.gradient(softmax.summary(part, chunk.labels), ctx.weights[chunk.span])
                walk.backward(chunk, softmax.factors(part, upstream), ctx.grads)
        ctx.save_for_backward(hidden, weight, bias, stats)
        rows = softmax.summary(stats, ctx.plan.labels)
        ctx.mark_non_differentiable(rows.log_prob)
        return (ctx.formula.losses(rows) * ctx.weights).sum(), rows.log_prob, rows.argmax

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor, *_: Any) -> Any:
        grads, ctx.grads = ctx.grads, None
        if grads is None:  # a second backward: the first gave the gradients away
            plan, weights = ctx.plan, ctx.weights * scale
            grads = _recompute(ctx, lambda s: ctx.formula.gradient(plan.softmax.summary(s, plan.labels), weights))
        else:
            for grad in (grads.hidden, grads.weight, grads.bias):
                if grad is not None:
                    _scale_(grad, scale)
        return _hand_over(grads, ctx.hook)


def _scale_(grad: Tensor, scale: Tensor) -> None:
    if grad.dtype == scale.dtype:
        grad.mul_(scale)
    else:  # on a GPU, mul_ would round a 0-d scale to bf16 first, and so bias the whole gradient
        torch.mul(grad, scale.view(1), out=grad)


def summarize_hidden(inputs: Inputs, plan: Plan, hook: WeightGradHook | None) -> Summary:
    """The differentiable summary of the rows that ``plan`` names."""
    return Summary(*_Summary.apply(*inputs, (plan, hook)))


def weighted_loss(
    inputs: Inputs, plan: Plan, hook: WeightGradHook | None, formula: CrossEntropy, weights: Tensor
) -> Score:
    """``(weights * losses).sum()`` over the rows that ``plan`` names."""
    return Score(*_WeightedLoss.apply(*inputs, (plan, hook, formula, weights)))
