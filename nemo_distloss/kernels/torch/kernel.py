"""The kernel in plain torch, for any device. It walks a few rows at a time to bound its fp32 copies."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nemo_distloss.kernels.interface import (
    ARGMAX,
    MAX,
    NUM_STATS,
    SUM,
    SUM_ED,
    SUM_EXP,
    SUM_UNIT,
    TARGET,
    RowSpec,
    block_elements,
    merge_stats,
    stat_dtype,
)
from nemo_distloss.kernels.torch.divergence import divergence_grad, divergence_sums
from nemo_distloss.kernels.torch.gathered import gathered_dots, gathered_sums
from nemo_distloss.kernels.torch.matmul import wide_matmul
from nemo_distloss.kernels.torch.tokens import mask_tokens, unmasked_first

__all__ = [
    "divergence_grad",
    "divergence_sums",
    "finish_rows",
    "gathered_dots",
    "gathered_sums",
    "grad_factors",
    "mask_tokens",
    "row_grad",
    "row_stats",
    "unmasked_first",
    "wide_matmul",
]


def _blocks(logits: Tensor) -> Iterator[tuple[slice, slice]]:
    outer, inner, width = logits.shape
    rows = max(1, block_elements(logits.device) // width)
    step = max(1, rows // inner)
    for a in range(0, outer, step):
        for b in range(0, inner, rows):
            yield slice(a, a + step), slice(b, b + rows)


def _capped(logits: Tensor, spec: RowSpec) -> Tensor:
    x = logits[..., : spec.valid].to(stat_dtype(logits.dtype))
    return (x / spec.softcap).tanh_().mul_(spec.softcap) if spec.softcap else x


def _shifted(u: Tensor, maximum: Tensor, spec: RowSpec) -> Tensor:
    d = u - torch.where(maximum == -torch.inf, 0, maximum)
    return d if spec.scale == 1 else d.mul_(spec.scale)


def _label_columns(labels: Tensor, spec: RowSpec) -> tuple[Tensor, Tensor]:
    column = labels[..., None] - spec.start
    return column.clamp(0, spec.valid - 1), (column >= 0) & (column < spec.valid)


def row_stats(logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor:
    labels = labels.view(logits.shape[:2])
    stats = logits.new_zeros(*labels.shape, NUM_STATS, dtype=stat_dtype(logits.dtype))
    column, here = _label_columns(labels, spec)
    for block in _blocks(logits):
        u, out = _capped(logits[block], spec), stats[block]
        out[..., MAX] = u.amax(-1)
        d = _shifted(u, out[..., MAX, None], spec)
        e = d.exp()
        out[..., SUM_EXP] = e.sum(-1)
        out[..., TARGET] = torch.where(here[block], u.gather(-1, column[block]), 0)[..., 0]
        if spec.with_sum:
            out[..., SUM] = (u * SUM_UNIT).sum(-1)
        if spec.with_entropy:
            out[..., SUM_ED] = d.masked_fill_(e == 0, 0).mul_(e).sum(-1)
        if spec.with_argmax:
            out[..., ARGMAX] = logits[block][..., : spec.valid].argmax(-1) + spec.start
    return stats.masked_fill_(labels[..., None] < 0, 0).view(-1, NUM_STATS)


def row_grad(logits: Tensor, labels: Tensor, factors: Tensor, out: Tensor, spec: RowSpec) -> None:
    labels, factors = labels.view(logits.shape[:2]), factors.view(*logits.shape[:2], -1)
    column, here = _label_columns(labels, spec)
    for block in _blocks(logits):
        maximum, a, b, c, t = factors[block].split(1, dim=-1)
        u = _capped(logits[block], spec)
        d = _shifted(u, maximum, spec)
        grad = d.exp()
        grad.mul_(d.masked_fill_(grad == 0, 0).mul_(b).add_(a) if spec.with_entropy else a).add_(c)
        grad.scatter_add_(-1, column[block], torch.where(here[block], t, 0))
        if spec.softcap:
            grad.mul_(1 - (u / spec.softcap).square_())
        out[block][..., : spec.valid] = grad.masked_fill_(labels[block][..., None] < 0, 0)
    out[..., spec.valid :] = 0


def finish_rows(
    parts: Tensor, labels: Tensor, scale: float, size: int, widths: Tensor | None = None
) -> tuple[Tensor, ...]:
    stats = parts[0].clone() if len(parts) == 1 else merge_stats(parts, scale)
    ignored = labels < 0
    maximum = stats[:, MAX]
    sum_exp = stats[:, SUM_EXP].masked_fill(ignored, 1)
    log_sum = sum_exp.log()
    # Subtracting the maximum first keeps the digits that large logits would otherwise round away.
    log_prob = (stats[:, TARGET] - maximum) * scale - log_sum
    log_sum_exp = maximum * scale + log_sum
    mean_log_prob = (stats[:, SUM] / (size * SUM_UNIT) - maximum) * scale - log_sum
    entropy = log_sum - stats[:, SUM_ED] / sum_exp
    argmax = stats[:, ARGMAX].long().masked_fill_(ignored, -1)
    return stats, log_prob, log_sum_exp, mean_log_prob, entropy, argmax


def grad_factors(stats: Tensor, labels: Tensor, grads: Sequence[Tensor | None], scale: float, size: int) -> Tensor:
    log_prob, log_sum_exp, mean_log_prob, entropy = grads
    sum_exp = stats[:, SUM_EXP]
    a = b = c = t = torch.zeros_like(sum_exp)
    if log_prob is not None:
        a = a - log_prob
        t = log_prob
    if log_sum_exp is not None:
        a = a + log_sum_exp
    if mean_log_prob is not None:
        a = a - mean_log_prob
        c = mean_log_prob / size
    if entropy is not None:  # dH/dz = -p * (log p + H), and log p + H = d - E[d]
        a = a + entropy * stats[:, SUM_ED] / sum_exp
        b = -entropy / sum_exp
    factors = torch.stack([stats[:, MAX], a / sum_exp, b, c, t], dim=1)
    factors[:, 1:] *= scale
    return factors.masked_fill_(labels[:, None] < 0, 0)
