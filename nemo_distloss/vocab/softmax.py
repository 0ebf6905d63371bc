"""The one softmax op: a few differentiable numbers for each row of vocabulary-parallel logits.

Forward, each rank reduces its slice of a row in one pass, and one all-gather finishes every row on
every rank. Backward needs no collective: it recomputes the softmax from the row's maximum and sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_distloss._autograd import first_order
from nemo_distloss._checks import check_positive
from nemo_distloss.distributed.collectives import all_gather, all_reduce
from nemo_distloss.kernels import ops
from nemo_distloss.kernels.interface import MAX, NUM_STATS, SUM_EXP, RowSpec, Summary
from nemo_distloss.vocab.geometry import Shard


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

    def finish(self, stats: Tensor, labels: Tensor, padded_rows: int = 0) -> tuple[Tensor, Summary]:
        """The statistics and the summary of whole rows, from this rank's statistics.

        One all-gather, of at least ``padded_rows`` rows and one more that holds the shard's width.
        """
        shard = self.shard
        parts = stats[None]
        widths = None
        if shard.group is not None:
            rows = len(stats)
            filler = stats.new_full((1 + max(0, padded_rows - rows), NUM_STATS), shard.width)
            gathered = all_gather(torch.cat([stats, filler])[None], shard.group)
            parts = gathered[:, :rows]
            widths = gathered[:, -1, 0]
        if not ops.finish_rows_asserts(labels):
            if widths is not None:
                shard.check_widths(widths)
            shard.check_labels(labels)
        stats, *fields = ops.finish_rows(parts, labels, self.spec.scale, shard.size, widths)
        return stats, Summary(
            fields[0],
            fields[1] if self.log_sum_exp else None,
            fields[2] if self.mean_log_prob else None,
            fields[3] if self.entropy else None,
            fields[4] if self.argmax else None,
        )

    def of_logits(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Summary]:
        return self.finish(ops.row_stats(logits, labels, *self.spec), labels)

    def factors(self, stats: Tensor, labels: Tensor, grads: Sequence[Tensor | None]) -> Tensor:
        """The five numbers a row from which a kernel writes the gradient, given those of the summary's fields."""
        return ops.grad_factors(stats, labels, self.spec.scale, self.shard.size, *grads[:4])


def map_summary(function: Callable[[Tensor], Tensor], summary: Summary) -> Summary:
    """Apply ``function`` to each field that is there."""
    log_prob, *others = summary
    return Summary(function(log_prob), *[None if field is None else function(field) for field in others])


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, softmax: Softmax, overwrite: bool, places: Tensor | None
    ) -> Any:
        spec = softmax.spec
        if places is None:
            places = labels
        else:
            spec = spec._replace(start=0, valid=logits.shape[-1])
        stats, summary = softmax.finish(ops.row_stats(logits, places, *spec), labels)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, places, stats)
        ctx.softmax = softmax
        ctx.spec = spec
        ctx.overwrite = overwrite
        return tuple(summary)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Any) -> Any:
        logits, places, stats = ctx.saved_tensors
        factors = ctx.softmax.factors(stats, places, grads)
        if ctx.overwrite:
            grad = logits.detach()
            ops.row_grad_(grad, places, factors, *ctx.spec)
        else:
            grad = ops.row_grad(logits, places, factors, *ctx.spec)
        return grad, None, None, None, None


def summarize_logits(
    logits: Tensor, labels: Tensor, softmax: Softmax, overwrite: bool = False, places: Tensor | None = None
) -> Summary:
    """The differentiable summary of ``logits``, flat like ``labels``.

    With ``places``, the logits are only some of this rank's columns, and those say which of them is each row's label.
    """
    return Summary(*_FromLogits.apply(logits, labels, softmax, overwrite, places))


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
        stats, _ = Softmax(shard).of_logits(logits, any_label)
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
