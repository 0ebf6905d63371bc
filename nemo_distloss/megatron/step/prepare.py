"""What the last pipeline stage does before a step's first micro-batch runs: it counts, and it may look ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nemo_distloss._checks import check_values
from nemo_distloss.distributed.collectives import all_reduce
from nemo_distloss.distributed.groups import size_of
from nemo_distloss.losses.averaging import token_weights
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import HeadUse, LooksAhead, Loss, declared_head_use, looks_ahead
from nemo_distloss.losses.sequences import positions_held
from nemo_distloss.megatron.batch.source import Loader, PartlyLoaded
from nemo_distloss.megatron.step.ahead import running_ahead
from nemo_distloss.megatron.step.context import FOR_THE_MODEL, StepContext, StepCounts
from nemo_distloss.megatron.step.scaling import grad_scale, schedule_factors
from nemo_distloss.vocab.head.source import HeadHint

#: Runs the step without gradients, and on the last stage calls its argument with each micro-batch and its output.
RunAhead: TypeAlias = Callable[[Callable[[Batch, Any], None]], object]


@dataclass
class PreparedStep:
    """A step's context, and its micro-batches that are still to run."""

    context: StepContext
    loaders: deque[Loader]
    additions: deque[Batch]  # the keys that a loss which looks ahead has for each
    started: int = 0

    def next_batch(self, loaded: MicroBatch | None = None) -> tuple[int, MicroBatch]:
        """The next micro-batch's index, and the batch. A stack that has loaded it already passes it in."""
        load = self.loaders.popleft()
        batch = load() if loaded is None else loaded
        self.started += 1
        return self.started - 1, batch.updated(self.additions.popleft() if self.additions else {})


def _check_megatrons_mtp_mean(context: StepContext, tokens: Tensor, total: Tensor) -> None:
    """``tokens`` has this rank's count for each micro-batch."""
    if not context.megatron_takes_mtp_loss or context.is_per_token:
        return
    rule = (
        "here Megatron takes the multi-token loss itself, as a mean of means, so it needs calculate_per_token_loss "
        "or micro-batches with equal numbers of unmasked tokens"
    )
    is_even = tokens * len(tokens) * size_of(context.groups.dp_cp) == total
    check_values(is_even | (not context.config.mtp_loss_scaling_factor), rule, tokens.tolist)


def count_step(
    context: StepContext, batches: Iterable[Batch], are_final: bool = False, left_out: Batch | None = None
) -> StepContext:
    """The context with the counts of these micro-batches. It takes one all-reduce over DP and CP.

    ``left_out`` has sequences that do not run, and that still count in every term.
    """
    rows: list[Tensor] = []
    terms: list[str] = []
    for batch in chain(batches, [] if left_out is None else [left_out]):
        tokens = context.token_count(batch)
        counts = context.counts_of(batch, tokens.device)
        if rows and list(counts) != terms:
            raise ValueError(f"counts must name the same terms for every batch, got {terms} and {list(counts)}")
        terms = list(counts)
        rows.append(torch.stack([*counts.values(), torch.zeros_like(tokens) if batch is left_out else tokens]))
    of_left_out = None if left_out is None else rows.pop()
    table = torch.stack(rows)
    ours = table.sum(0)
    group = context.groups.dp_cp
    everyone = all_reduce(ours if of_left_out is None else ours + of_left_out, group)
    totals = everyone[:-1]
    tokens = everyone[-1]
    _check_megatrons_mtp_mean(context, table[:, -1], tokens)
    factors, tokens_in_each = schedule_factors(context, totals, tokens, table[:, -1])
    step = StepCounts(
        totals=dict(zip(terms, totals, strict=True)),
        tokens=tokens,
        ranks=size_of(group),
        each=table[:, :-1],
        tokens_in_each=tokens_in_each,
        factors={dtype: dict(zip(terms, factors.to(dtype), strict=True)) for dtype in (torch.float32, torch.float64)},
        are_final=are_final,
        counts_to_come=ours[:-1].clone(),
        micro_batches_to_come=len(rows),
    )
    return replace(context, counts=step)


def _unmasked_rows(use: HeadUse, batch: MicroBatch) -> Tensor:
    """On the host, if the usual keys decide and are there."""
    on_host = batch.on_host()
    are_there = all(on_host.get(key) is not None and on_host[key].is_cpu for key in ("labels", "loss_mask"))
    return use.weights(on_host if use.weights is token_weights and are_there else batch).count_nonzero()


def _is_on_the_host(batch: Batch) -> bool:
    return all(value.is_cpu for value in batch.values() if isinstance(value, Tensor))


def _trained_rows(use: HeadUse, loss: Loss, batch: MicroBatch, is_final: bool) -> Tensor | None:
    """From the whole batch that this is a slice of, if that is on the host."""
    if use.trained is None:
        return None
    whole = batch.whole
    if not (is_final and isinstance(whole, MicroBatch) and _is_on_the_host(whole)):
        mask = use.trained(loss, batch)
    elif (mask := use.trained(loss, whole.without_cp())) is not None and batch.groups.cp is not None:
        mask = mask[:, positions_held(whole, len(mask), mask.shape[1], mask.device)]
    return None if mask is None else mask.count_nonzero()


def _count_with_hints(
    context: StepContext,
    loaders: Sequence[Loader],
    left_out: Loader | None,
    uses: Sequence[HeadUse | None],
    counts_rows: bool,
    are_final: bool,
) -> StepContext:
    """The heads' rows are counted in the same pass, so the step has at most one host sync for them."""
    found: list[Tensor | None] = []  # for each micro-batch and head, its unmasked rows and its trained rows
    unread = FOR_THE_MODEL - {*context.loss.batch_keys, *context.loss.batch_fields}

    def batches() -> Iterator[MicroBatch]:
        for load in loaders:
            yield (batch := PartlyLoaded(load, unread))
            for use in uses:
                if use and counts_rows:
                    found.extend([_unmasked_rows(use, batch), _trained_rows(use, context.loss, batch, are_final)])
                else:
                    found.extend([None, None])

    context = count_step(context, batches(), are_final, None if left_out is None else PartlyLoaded(left_out, unread))
    on_device = [count for count in found if count is not None and not count.is_cpu]
    read = iter(torch.stack(on_device).tolist() if on_device else ())
    rows = (None if count is None else int(count) if count.is_cpu else next(read) for count in found)
    scales = [grad_scale(context, use.term) if use and use.term else None for use in uses]
    return replace(context, hints=[[HeadHint(next(rows), scale, next(rows)) for scale in scales] for _ in loaders])


def _look_ahead(context: StepContext, run_ahead: RunAhead) -> Sequence[Batch]:
    loss = context.loss
    if not (looks_ahead(loss) and isinstance(loss, LooksAhead)):
        return ()
    seen: list[Any] = []
    with running_ahead():
        run_ahead(lambda batch, output: seen.append(loss.look_ahead(batch, output)))
    return loss.add_to_batches(seen, context.groups) if seen else ()


def prepare_step(
    context: StepContext,
    loaders: Sequence[Loader],
    run_ahead: RunAhead,
    *,
    trains: bool,
    counts_rows: bool,
    gives_hints: bool = True,
    are_final: bool = False,
    left_out: Loader | None = None,
) -> PreparedStep:
    """Count the step and look ahead. Only the last pipeline stage has any ``loaders``.

    Args:
        counts_rows: The fused head skips masked rows, so it needs their number.
        gives_hints: False if code of the user's may change a batch on its way to the loss, or the loss on its way back.
        are_final: Nothing can change a batch between its loader and the loss.
        left_out: Sequences that count, and do not run.
    """
    if trains and loaders:
        uses = [declared_head_use(context.loss), *(context.mtp.head_uses if context.mtp else ())]
        context = _count_with_hints(context, loaders, left_out, uses if gives_hints else (), counts_rows, are_final)
    return PreparedStep(context, deque(loaders), deque(_look_ahead(context, run_ahead)))
