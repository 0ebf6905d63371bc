"""A ``Loss`` as Megatron's loss function, and its reports as metrics."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from nemo_distloss.distributed.collectives import all_gather
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import Loss
from nemo_distloss.megatron.batch.slicing import with_cu_seqlens_argmin
from nemo_distloss.megatron.stacks.model import groups_of
from nemo_distloss.megatron.step.context import StepContext
from nemo_distloss.megatron.step.prepare import count_step
from nemo_distloss.megatron.step.scaling import Report, evaluate_terms, scale_for_schedule, share_of
from nemo_distloss.megatron.step.uncounted import EqualCounts, scale_uncounted
from nemo_distloss.vocab.head import Head


class Objective:
    """A ``Loss`` as Megatron's loss function.

    Call ``count`` with the step's micro-batches on the last pipeline stage, then give the schedule
    ``partial(objective.loss_func, batch, config=config)``. The step's gradient is then exact in both of
    Megatron's scaling modes.

    Args:
        model: Whose process groups to use. Without one they are those of ``parallel_state``.
    """

    model_gets_mask = True

    def __init__(self, loss: Loss, *, model: nn.Module | None = None) -> None:
        if not isinstance(loss, Loss):
            raise TypeError(f"loss must be a nemo_distloss.losses.Loss, got {loss!r}")
        self.loss = loss
        #: The positions of the step that was counted last, over all DP and CP ranks.
        self.tokens = torch.zeros(())
        self.equal_counts = EqualCounts()
        self._model = model
        self._counted: StepContext | None = None  # from ``count``, until its last micro-batch has run
        self._last: StepContext | None = None  # that of the last micro-batch, for ``reduce`` and ``metrics``

    def _groups(self) -> Groups:
        return Groups.find(needed=("cp", "dp", "dp_cp")) if self._model is None else groups_of(self._model)

    def _micro_batch(self, batch: Batch) -> MicroBatch:
        return with_cu_seqlens_argmin(batch if isinstance(batch, MicroBatch) else MicroBatch(batch, self._groups()))

    def _context(self, config: TransformerConfig, groups: Groups) -> StepContext:
        return StepContext(self.loss, config, groups, model_gets_mask=self.model_gets_mask)

    def count(self, batches: Iterable[Batch], config: TransformerConfig) -> None:
        """Count this rank's micro-batches of the coming step. It takes one all-reduce over DP and CP."""
        remaining = map(self._micro_batch, batches)
        if (first := next(remaining, None)) is None:
            raise ValueError("count needs the step's micro-batches, and got none")
        self._counted = count_step(self._context(config, first.groups), chain([first], remaining))
        assert self._counted.counts is not None
        self.tokens = self._counted.counts.tokens

    def loss_func(self, batch: Batch, output: Any, config: TransformerConfig | None = None) -> tuple[Any, ...]:
        """What the schedule needs for one micro-batch, ending in a report of ``{term: [sum, count]}``.

        A step that was not counted needs ``config.calculate_per_token_loss`` and one term, or else micro-batches with
        equal counts. Otherwise its backward pass raises. Such a step ends at ``reduce``, or when an optimizer
        steps.
        """
        batch = self._micro_batch(batch)
        context = self._counted or self._context(config, batch.groups)
        if context.counts is not None and context.counts.micro_batches_to_come == 1:
            self._counted = None
        return self.micro_batch_loss(context, 0, batch, output)

    def micro_batch_loss(
        self, context: StepContext, index: int, batch: Batch, output: Any, mtp_heads: Sequence[Head] = ()
    ) -> tuple[Any, ...]:
        """``loss_func`` for ``ForwardStep`` and ``DistLoss``, which make the step's context themselves."""
        self._last = context
        batch = self._micro_batch(batch)
        terms = evaluate_terms(context, index, batch, output, mtp_heads)
        if context.counts is None:
            return *scale_uncounted(context, batch, terms, self.equal_counts), terms.report
        self.tokens = context.counts.tokens
        return *scale_for_schedule(context, index, batch, terms), terms.report

    def merge(self, reports: Sequence[Report]) -> Report:
        """The report of everything that these cover."""
        return {term: self._merge(term, torch.stack([report[term] for report in reports])) for term in reports[0]}

    def _merge(self, term: str, parts: Tensor) -> Tensor:
        if term not in (*self.loss.maxima, *self.loss.minima):
            return parts.sum(0)
        sums, counts = parts.T
        sign = 1 if term in self.loss.maxima else -1
        extreme = sign * torch.where(counts == 0, -torch.inf, sign * sums / counts).max()
        count = counts.sum()
        return torch.stack([torch.where(count == 0, 0, extreme * count), count])

    def reduce(self, reports: Sequence[Report]) -> Report:
        """Merge the reports of this rank's micro-batches, then of all DP and CP ranks, with one all-gather."""
        self.equal_counts.end_step()
        ours = self.merge(reports)
        groups = self._last.groups if self._last else self._groups()
        everyone = all_gather(torch.stack(list(ours.values()))[None], groups.dp_cp)
        return {term: self._merge(term, parts) for term, parts in zip(ours, everyone.unbind(1), strict=True)}

    def value(self, totals: Report) -> Tensor:
        """The loss that ``totals``, from ``reduce``, stand for."""
        weight_of = self._last.weight if self._last else self.loss.weight
        sums = {term: weight * total[0] for term, total in totals.items() if (weight := weight_of(term))}
        return share_of(sums, {term: total[1] for term, total in totals.items()})

    def metrics(self, totals: Report) -> dict[str, float]:
        """The loss, and everything else that it reports. A term that has no item has no mean, and is left out."""
        loss, *values = torch.stack([self.value(totals), *(total[0] / total[1] for total in totals.values())]).tolist()
        counts = torch.stack([total[1] for total in totals.values()]).tolist()
        present = {term for term, count in zip(totals, counts, strict=True) if count}
        means = {term: value if term in present else math.nan for term, value in zip(totals, values, strict=True)}
        of_mtp = {term: means.pop(term) for term in (self._last.mtp.weights if self._last and self._last.mtp else ())}
        reported = {**self.loss.report(means), **of_mtp}
        if len(present) < len(totals):  # what the report derives from an absent term is NaN too
            reported = {name: value for name, value in reported.items() if name in present or not math.isnan(value)}
        return {**reported, "loss": loss}
