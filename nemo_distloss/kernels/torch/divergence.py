"""The divergence kernel in plain torch. It walks a few rows at a time to bound its fp32 copies."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss.kernels.interface import PairSpec, block_elements


class _Block(NamedTuple):
    rows: slice
    log_q: Tensor
    log_p: Tensor
    log_m: Tensor
    slope: Tensor | float  # of the student's cap


def _log_probs(logits: Tensor, normalizer: Tensor, scale: float, softcap: float) -> tuple[Tensor, Tensor | float]:
    maximum, log_sum = normalizer.split(1, dim=1)
    u = logits.to(normalizer.dtype)
    slope: Tensor | float = 1.0
    if softcap:
        squashed = (u / softcap).tanh_()
        u = squashed * softcap
        slope = 1 - squashed.square()
    return (u - maximum).mul_(scale).sub_(log_sum), slope


def _blocks(logits: Tensor, teacher: Tensor, normalizers: Tensor, spec: PairSpec) -> Iterator[_Block]:
    step = max(1, block_elements(logits.device) // logits.shape[1])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        log_q, slope = _log_probs(logits[rows], normalizers[rows, :2], spec.scale, spec.softcap)
        log_p, _ = _log_probs(teacher[rows], normalizers[rows, 2:4], spec.scale, spec.teacher_softcap)
        if spec.kind == "jsd":
            mixture = spec.beta * log_p.exp() + (1 - spec.beta) * log_q.exp()
            log_m = mixture.clamp_(min=torch.finfo(mixture.dtype).tiny).log_()
        else:
            log_m = log_q if spec.kind == "forward_kl" else log_p
        yield _Block(rows, log_q, log_p, log_m, slope)


def _weighted(log_probs: Tensor, values: Tensor) -> Tensor:
    probs = log_probs.exp()
    return values.masked_fill_(probs == 0, 0).mul_(probs)


def divergence_sums(logits: Tensor, teacher: Tensor, labels: Tensor, normalizers: Tensor, spec: PairSpec) -> Tensor:
    sums = normalizers.new_zeros(len(logits), 2)
    for block in _blocks(logits, teacher, normalizers, spec):
        if spec.kind != "reverse_kl":
            sums[block.rows, 0] = _weighted(block.log_p, block.log_p - block.log_m).sum(1)
        if spec.kind != "forward_kl":
            sums[block.rows, 1] = _weighted(block.log_q, block.log_q - block.log_m).sum(1)
    return sums.masked_fill_(labels[:, None] < 0, 0)


def divergence_grad(logits: Tensor, teacher: Tensor, labels: Tensor, factors: Tensor, spec: PairSpec) -> None:
    for block in _blocks(logits, teacher, factors, spec):
        mean, weight = factors[block.rows, 4:].split(1, dim=1)
        if spec.kind == "forward_kl":
            grad = block.log_q.exp() - block.log_p.exp()
        else:
            grad = _weighted(block.log_q, block.log_q - block.log_m - mean)
        logits[block.rows] = grad.mul_(weight * block.slope).masked_fill_(labels[block.rows, None] < 0, 0)
