"""Divides a loss's sums by their counts, once, and undoes Megatron's own scaling.

With M micro-batches, the schedule and DDP turn what a loss function returns into a gradient like this:

==========================  ===============================  ==================================
the loss function returns   by default                       with ``calculate_per_token_loss``
==========================  ===============================  ==================================
``(value, count, report)``  / count / M / (DP * CP)          / the step's total of the counts
``(value, report)``         / M / DP                         unscaled
==========================  ===============================  ==================================
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nemo_distloss._checks import check_values
from nemo_distloss._numbers import as_divisor
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.kernels.interface import stat_dtype
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron.step.context import StepContext, StepCounts
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.source import HeadHint

#: For each term, [sum, count]. A maximum or minimum stands as if every item had that value.
Report: TypeAlias = dict[str, Tensor]


class Terms(NamedTuple):
    """What a loss makes of one micro-batch."""

    sums: dict[str, Tensor]  # of the terms that are trained on, times their weights
    counts: dict[str, Tensor]
    report: Report
    counts_in_order: Tensor  # the same counts in one tensor


def _with_hint(output: Any, hint: HeadHint) -> Any:
    """BERT's head comes in a dict or a pair."""
    return tree_map_only(Head, lambda head: Head(head.source.with_hint(hint)), output)


def evaluate_terms(context: StepContext, index: int, batch: Batch, output: Any, mtp_heads: Sequence[Head]) -> Terms:
    """Run the loss on the micro-batch of this index. Each head gets its hint first."""
    loss = context.loss
    if context.megatron_takes_mtp_loss and loss.mtp_weight not in (None, context.config.mtp_loss_scaling_factor):
        raise ValueError(
            f"the mtp_weight of {type(loss).__name__} is {loss.mtp_weight}, but here Megatron adds its own multi-token "
            f"loss, with mtp_loss_scaling_factor={context.config.mtp_loss_scaling_factor}. Make the two equal."
        )
    if context.hints and context.hints[index]:
        output, *mtp_heads = map(_with_hint, [output, *mtp_heads], context.hints[index])
    sums = {**loss.terms(batch, output), **(context.mtp.terms(batch, mtp_heads) if context.mtp else {})}
    counts, in_order = _counts_of(context, index, batch, next(iter(sums.values())).device)
    trained = [term for term in counts if context.weight(term)]
    if not trained or not set(trained) <= set(sums) <= set(counts):
        raise ValueError(f"terms gave {sorted(sums)} and counts gave {list(counts)}; they must name the same terms")
    totals = [_reported(context, term, sums.get(term, count), count) for term, count in counts.items()]
    if len({total.dtype for total in totals}) > 1:
        totals = [total.double() for total in totals]
    table = torch.stack([torch.stack(totals).double(), in_order], dim=1)
    report = {term: row for term, row in zip(counts, table, strict=True) if term in sums}
    weighted = {
        term: sums[term] if context.weight(term) == 1 else context.weight(term) * sums[term] for term in trained
    }
    return Terms(weighted, counts, report, in_order)


def _counts_of(
    context: StepContext, index: int, batch: Batch, device: torch.device
) -> tuple[dict[str, Tensor], Tensor]:
    """The micro-batch's counts by their terms, and the same in one tensor."""
    step = context.counts
    if step is not None and step.are_final:
        return dict(zip(step.totals, step.each[index], strict=True)), step.each[index]
    counts = context.counts_of(batch, device)
    return counts, torch.stack(list(counts.values()))


def _reported(context: StepContext, term: str, total: Tensor, count: Tensor) -> Tensor:
    if total.dim():
        raise ValueError(f"the term {term!r} must be a sum, got a tensor of shape {tuple(total.shape)}")
    if term not in (*context.loss.maxima, *context.loss.minima):
        return total.detach()
    if context.weight(term):
        raise ValueError(f"the term {term!r} is a maximum or minimum, so its weight must be 0")
    return torch.where(count == 0, 0, total.detach().double() * count)


def share_of(sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> Tensor:
    """Each sum divided by its term's total count, added up."""
    return torch.stack([value / as_divisor(totals[term]).to(value.dtype) for term, value in sums.items()]).sum()


def schedule_factors(context: StepContext, totals: Tensor, tokens: Tensor, in_each: Tensor) -> tuple[Tensor, Tensor]:
    """All that Megatron will divide by, over each term's total count; and the count to give it for each micro-batch."""
    if context.is_per_token:
        return tokens / as_divisor(totals), in_each.int()
    divided_by = len(in_each) * size_of(context.groups.dp_cp)
    return divided_by / as_divisor(totals), torch.ones_like(in_each, dtype=torch.int32)


def scale_for_schedule(context: StepContext, index: int, batch: Batch, terms: Terms) -> tuple[Tensor, Tensor]:
    """The micro-batch's share of the step's loss, times all that Megatron will divide it by, and the count for it."""
    step = context.counts
    assert step is not None
    step.micro_batches_to_come -= 1
    count = step.tokens_in_each[index]
    if not step.are_final:
        _check_unchanged(step, terms)
        count = context.token_count(batch).int() if context.is_per_token else count
    shares = [total * step.factors[stat_dtype(total.dtype)][term] for term, total in terms.sums.items()]
    return sum(shares[1:], start=shares[0]), count


def _check_unchanged(step: StepCounts, terms: Terms) -> None:
    step.counts_to_come -= terms.counts_in_order
    if not step.micro_batches_to_come:
        rule = "the batches must not change between being counted and reaching the loss: the counts must differ by 0"
        check_values(step.counts_to_come.abs() < 1e-6, rule, step.counts_to_come.tolist)


def grad_scale(context: StepContext, term: str) -> Tensor | None:
    """The gradient that the term's sum will get in backward, if it gets one."""
    step = context.counts
    assert step is not None
    if term not in step.totals:
        raise ValueError(f"head_use names the term {term!r}, and counts gave only {list(step.totals)}")
    if not context.weight(term):
        return None
    scale = context.weight(term) * (step.tokens if context.is_per_token else step.ranks) / as_divisor(step.totals[term])
    scale_loss = getattr(context.config, "grad_scale_func", None)
    return scale if scale_loss is None else scale_loss(scale).reshape(())
