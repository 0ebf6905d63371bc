"""A loss over all of a step's embeddings, with one micro-batch's activations at a time.

This is GradCache (Gao et al., 2021). The step first embeds every micro-batch without gradients. The loss and its
gradient are taken on those embeddings, and each micro-batch then runs again and back-propagates its own rows of it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss.kernels.interface import stat_dtype


class Cached(NamedTuple):
    """What the first pass has found for one micro-batch."""

    sums: Mapping[str, Tensor]  # of each term, over its examples
    grad: Tensor | None  # of the whole step's sum, on all ranks, for its rows


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, value: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return value.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream * ctx.saved_tensors[0], None, None


def cache(
    embeddings: Sequence[Tensor], formula: Callable[[Tensor], Mapping[str, Tensor]], trained: str
) -> list[Cached]:
    """``embeddings`` are ``[examples, rows, width]`` for each micro-batch. ``formula`` gives values by example."""
    sizes = [len(part) for part in embeddings]
    whole = torch.cat(list(embeddings))
    whole = whole.to(stat_dtype(whole.dtype)).requires_grad_(torch.is_grad_enabled())
    terms = formula(whole)
    grads: Sequence[Tensor | None] = [None] * len(sizes)
    if whole.requires_grad:
        grads = torch.autograd.grad(terms[trained].sum(), whole)[0].split(sizes)
    parts = {name: values.detach().split(sizes) for name, values in terms.items()}
    return [Cached({name: parts[name][index].sum() for name in parts}, grad) for index, grad in enumerate(grads)]


def sums_with_gradient(cached: Cached, embeddings: Tensor, trained: str) -> dict[str, Tensor]:
    """The micro-batch's terms, of which ``trained`` leads back to the embeddings of its second pass."""
    sums = dict(cached.sums)
    if cached.grad is not None:
        sums[trained] = _WithGradient.apply(embeddings, sums[trained], cached.grad)
    return sums
