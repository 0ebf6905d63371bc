"""Scales and guards a step whose micro-batches were not counted beforehand."""

import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from nemo_distloss._checks import check_values
from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron.step.context import StepContext
from nemo_distloss.megatron.step.scaling import Terms, share_of


class EqualCounts:
    """Without a count of the step, each micro-batch is divided by its own. That is exact only if they are all equal."""

    def __init__(self) -> None:
        self._first: Tensor | None = None
        self._is_hooked = False

    def check(self, counts: Tensor) -> None:
        first = counts if self._first is None else self._first
        if not self._is_hooked:
            self._is_hooked = True
            ours = weakref.proxy(self)
            weakref.finalize(self, register_optimizer_step_post_hook(lambda *_: ours.end_step()).remove)
        rule = (
            "this step was not counted. Add trainer.callbacks+=distloss or DistLoss(). Without NeMo, call "
            "Objective.count, or give ForwardStep a model in train() mode. A mean of means needs micro-batches that "
            "have equal counts"
        )
        self._first = None  # for a program that catches the error
        check_values(torch.isclose(counts, first), rule, lambda: f"{first.tolist()} and {counts.tolist()}")
        self._first = first

    def end_step(self) -> None:
        self._first = None


def scale_uncounted(context: StepContext, batch: Batch, terms: Terms, guard: EqualCounts) -> tuple[Tensor, ...]:
    """What the schedule gets before the report. Backward raises unless the step's gradient comes out exact."""
    sums = terms.sums
    counts = terms.counts
    groups = context.groups
    term = next(iter(sums))
    single = len(sums) == 1
    of_tokens = term == context.loss.token_term
    dense = getattr(context.config, "num_moe_experts", None) is None  # an MoE layer takes the count to be tokens
    if not any(total.requires_grad for total in sums.values()):  # in validation only the report matters
        return (sums[term],)
    if context.is_per_token and single and (dense or of_tokens):
        count = counts[term]
        rule = "without DistLoss or ForwardStep, a micro-batch's count must be a whole number"
        check_values((count - count.round()).abs() < 1e-6, rule, count.item)
        return sums[term], count.round().int()
    tokens = context.token_count(batch)
    totals = all_reduce(torch.stack([*(counts[term] for term in sums), tokens]), groups.dp_cp)
    share = share_of(sums, dict(zip(sums, totals[:-1], strict=True)))
    share.register_hook(lambda _: guard.check(totals if context.is_per_token else totals[:-1]))
    if context.is_per_token:
        return share * totals[-1].to(share.dtype), tokens.int()
    if single and of_tokens:  # a sum and its count, as NeMo's own reductions return them
        count = counts[term].round().int()
        return share * size_of(groups.dp_cp) * count.clamp(min=1), count
    return (share * size_of(groups.dp),)
