"""The one softmax op: a few differentiable numbers for each row of vocabulary-parallel logits.

Forward, each rank reduces its slice of a row in one pass, and one all-gather finishes every row on
every rank. Backward needs no collective: it recomputes the softmax from the row's maximum and sum.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss._checks import check_positive
from nemo_distloss.distributed.collectives import all_gather, all_reduce
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import (
    ARGMAX,
    MAX,
    NUM_STATS,
    SUM,
    SUM_ED,
    SUM_EXP,
    TARGET,
    RowSpec,
    merge_stats,
)
from nemo_distloss.vocab.geometry import Shard


class Summary(NamedTuple):
    """What losses are formulas of. All are 0 at a row that does not count, and ``None`` unless asked for."""

    log_prob: Tensor  # of the label
    log_sum_exp: Tensor | None = None
    mean_log_prob: Tensor | None = None  # over the real vocabulary
    entropy: Tensor | None = None
    argmax: Tensor | None = None  # -1 at a row that does not count


@dataclass(frozen=True)
class Softmax:
    """A softmax over ``shard``, and which fields of its ``Summary`` are wanted.

    The methods take flat labels as from ``counted_labels``, and do not record anything for autograd.
    """

    shard: Shard
    temperature: float = 1.0
    softcap: float | None = None
    log_sum_exp: bool = False
    mean_log_prob: bool = False
    entropy: bool = False
    argmax: bool = False

    def __post_init__(self) -> None:
        check_positive("temperature", self.temperature)
        if self.softcap is not None:
            check_positive("softcap", self.softcap)

    @property
    def spec(self) -> RowSpec:
        transform = 1 / self.temperature, float(self.softcap or 0)
        wanted = self.mean_log_prob, self.entropy, self.argmax
        return RowSpec(self.shard.start, self.shard.valid, *transform, *wanted)

    def stats(self, logits: Tensor, labels: Tensor, room: int = 0) -> Tensor:
        """The statistics of whole rows. One all-gather of at least ``room`` rows, and one more for the widths."""
        shard = self.shard
        size_is_known = shard.size_given or shard.group is None
        if size_is_known:
            shard.check_labels(labels)
        stats = ops.row_stats(logits, labels, *self.spec)
        if shard.group is None:
            return stats
        message = torch.cat([stats, stats.new_full((1 + max(0, room - len(stats)), NUM_STATS), shard.width)])
        parts = all_gather(message[None], shard.group)
        shard.check_widths(parts[:, -1, 0])
        if not size_is_known:
            shard.check_labels(labels)
        return merge_stats(parts[:, : len(stats)], self.spec.scale)

    def summary(self, stats: Tensor, labels: Tensor) -> Summary:
        counts, scale = labels >= 0, self.spec.scale
        maximum = stats[:, MAX]  # the statistics of a row that does not count are all 0
        sum_exp = torch.where(counts, stats[:, SUM_EXP], 1)
        log_sum = sum_exp.log()
        # Subtracting the maximum first keeps the digits that large logits would otherwise round away.
        return Summary(
            (stats[:, TARGET] - maximum) * scale - log_sum,
            maximum * scale + log_sum if self.log_sum_exp else None,
            (stats[:, SUM] / self.shard.size - maximum) * scale - log_sum if self.mean_log_prob else None,
            log_sum - stats[:, SUM_ED] / sum_exp if self.entropy else None,
            torch.where(counts, stats[:, ARGMAX].long(), -1) if self.argmax else None,
        )

    def factors(self, stats: Tensor, grads: Summary) -> Tensor:
        """The five numbers a row from which a kernel writes the gradient, given those of the summary."""
        sum_exp, scale = stats[:, SUM_EXP], self.spec.scale
        a, b = -grads.log_prob, torch.zeros_like(sum_exp)
        c = b
        if grads.log_sum_exp is not None:
            a = a + grads.log_sum_exp
        if grads.mean_log_prob is not None:
            a, c = a - grads.mean_log_prob, grads.mean_log_prob * (scale / self.shard.size)
        if grads.entropy is not None:  # dH/dz = -p * (log p + H), and log p + H = d - E[d]
            a, b = a + grads.entropy * stats[:, SUM_ED] / sum_exp, grads.entropy * -scale / sum_exp
        return torch.stack([stats[:, MAX], a * scale / sum_exp, b, c, grads.log_prob * scale], dim=1)


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, softmax: Softmax, overwrite: bool) -> Any:
        stats = softmax.stats(logits, labels)
        ctx.save_for_backward(logits, labels, stats)
        ctx.softmax, ctx.overwrite = softmax, overwrite
        return tuple(softmax.summary(stats, labels))

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> Any:
        logits, labels, stats = ctx.saved_tensors
        arguments = labels, ctx.softmax.factors(stats, Summary(*grads)), *ctx.softmax.spec
        if ctx.overwrite:
            grad = logits.detach()
            ops.row_grad_(grad, *arguments)
        else:
            grad = ops.row_grad(logits, *arguments)
        return grad, None, None, None


def summarize_logits(logits: Tensor, labels: Tensor, softmax: Softmax, overwrite: bool = False) -> Summary:
    """The differentiable summary of ``logits``, flat like ``labels``."""
    return Summary(*_FromLogits.apply(logits, labels, softmax, overwrite))


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def _log_probs(logits: Tensor, stats: Tensor, shard: Shard) -> Tensor:
        stats = stats.view(*logits.shape[:-1], NUM_STATS)
        out = logits.to(stats.dtype, copy=True).sub_(stats[..., MAX, None]).sub_(stats[..., SUM_EXP, None].log())
        out[..., shard.valid :] = -torch.inf
        return out

    @staticmethod
    def forward(ctx: Any, logits: Tensor, shard: Shard) -> Tensor:
        any_label = logits.new_zeros(logits.shape[:-1].numel(), dtype=torch.int64)
        stats = Softmax(shard).stats(logits, any_label)
        ctx.save_for_backward(logits, stats)
        ctx.shard = shard
        return _LogSoftmax._log_probs(logits, stats, shard)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, stats = ctx.saved_tensors
        shard = ctx.shard
        total = all_reduce(grad[..., : shard.valid].sum(-1, keepdim=True), shard.group)
        out = _LogSoftmax._log_probs(logits, stats, shard).exp_().mul_(-total).add_(grad)
        out[..., shard.valid :] = 0
        return out.to(logits.dtype), None


def log_softmax(logits: Tensor, shard: Shard) -> Tensor:
    return _LogSoftmax.apply(logits, shard)
