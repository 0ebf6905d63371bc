"""One call that runs a training step through Megatron's schedule."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from nemo_distloss.distributed.collectives import from_last_rank
from nemo_distloss.distributed.groups import rank_in, size_of
from nemo_distloss.losses.batch import Batch
from nemo_distloss.losses.loss import Loss, looks_ahead
from nemo_distloss.megatron.batch.packer import Packer
from nemo_distloss.megatron.batch.source import IteratorSource, Loader
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.stacks.instances import kept_on
from nemo_distloss.megatron.stacks.loops import Loop
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.stacks.pipeline import check_pipeline
from nemo_distloss.megatron.step.experts import UNREAD, ExpertCounter
from nemo_distloss.megatron.step.forward_step import default_forward, new_context, run_model
from nemo_distloss.megatron.step.gradients import finishing_gradients
from nemo_distloss.megatron.step.needs import (
    check_counts_are_kept,
    check_examples_are_independent,
    check_megatrons_experts,
    needs_of_training,
)
from nemo_distloss.megatron.step.objective import Objective
from nemo_distloss.megatron.step.prepare import prepare_step
from nemo_distloss.megatron.step.recut import Recut, on_the_host, recut
from nemo_distloss.megatron.step.runner import (
    chunks_of,
    listed,
    run_forward,
    run_schedule,
    sending_shapes_safely,
    shape_for_schedule,
)
from nemo_distloss.vocab.head.plan import Schedule

_NO_BATCHES = "forward_backward needs the step's micro-batches, and got none"


def forward_backward(
    model: nn.Module | Sequence[nn.Module],
    micro_batches: Iterable[Batch],
    loss: Loss,
    *,
    max_tokens: int | None = None,
    vocab_size: int | None = None,
    fused_head: bool | Literal["auto"] = "auto",
    schedule: Schedule = "auto",
    chunk_size: int | None = None,
    skip_ignored: bool = True,
    forward: Callable[[nn.Module, Batch], Any] | None = None,
) -> dict[str, float]:
    """Run one step, add its exact gradient to the model's, and return ``"loss"`` and the other metrics on every rank.

    Every rank calls it. The gradient is finished over all ranks, so the optimizer can step. It is in ``main_grad``
    under Megatron's DDP, and otherwise in ``grad``.

    Args:
        model: What Megatron's schedule takes: this stage, or a list of its virtual stages.
        micro_batches: This DP rank's, whole. Every rank of a replica passes the same.
        max_tokens: Cuts the step anew, into packed rows of at most so many positions, and evenly over DP. Sequences
            that have no gradient do not run, nor does what follows a sequence's last unmasked token. The metrics gain
            the shares ``skipped_tokens`` and ``skipped_sequences``.
        vocab_size: As ``ForwardStep`` takes it. So are all the further arguments.
    """
    objective = Objective(loss)
    chunks = chunks_of(model)
    check_pipeline(language_model(chunks[0]).config)
    batches = listed(micro_batches)
    new_head = FusedHead(vocab_size, fused_head, schedule=schedule, chunk_size=chunk_size, skip_ignored=skip_ignored)
    # The head says each thing once, and checks the known gradient scale with a host sync only once.
    name = f"head {type(loss).__qualname__} {vocab_size} {fused_head} {new_head.options}"
    head = kept_on(language_model(chunks[-1]), name, lambda: new_head)
    if max_tokens is None:
        if not batches:
            raise ValueError(_NO_BATCHES)
        return _Step(chunks, batches, objective, head, forward).run()
    if forward is not None or looks_ahead(loss):
        cause = "a forward of your own" if forward else f"{type(loss).__name__}, which runs each step twice"
        raise ValueError(f"max_tokens packs sequences for a GPT, and does not go with {cause}")
    step = _cut_anew(chunks, batches, loss, max_tokens)
    return _Step(chunks, step.micro_batches, objective, head, None).run(step.left_out) | step.skipped


def _cut_anew(chunks: Sequence[nn.Module], batches: Sequence[Batch], loss: Loss, max_tokens: int) -> Recut:
    packer = Packer(chunks, loss.batch_fields, max_tokens)
    check_megatrons_experts(chunks, packer)
    given = on_the_host(batches, packer)
    if given:
        check_examples_are_independent(loss, given[0], packer)
    step = recut(given, partial(needs_of_training, loss, packer.config), loss.sequences_per_example, packer)
    if step is None:
        raise ValueError(_NO_BATCHES)
    check_counts_are_kept(loss, given, step, packer)
    return step


class _Step:
    """Unlike ``ForwardStep``, it is prepared before the schedule starts, so all stages can look ahead together."""

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        batches: Sequence[Batch],
        objective: Objective,
        head: FusedHead,
        forward: Callable[[nn.Module, Batch], Any] | None,
    ) -> None:
        loss = objective.loss
        self.chunks = chunks
        self.batches = batches
        self.objective = objective
        self.head = head
        self.is_for_gpt = forward is None
        self.run_model = partial(run_model, head, forward or default_forward)
        self.shape = shape_for_schedule(chunks[0], batches)
        self.source = IteratorSource(loss.batch_keys, loss.batch_fields, self.is_for_gpt, all_read=True)
        self.contexts = {chunk: new_context(loss, head, chunk, head.vocab_size) for chunk in chunks}
        self.groups = self.contexts[chunks[-1]].groups
        is_last_stage = rank_in(self.groups.pp) == size_of(self.groups.pp) - 1
        self.last_chunk = chunks[-1] if is_last_stage else None

    def _hold(self, batch: Batch, chunk: nn.Module) -> Loader:
        return self.source.hold(iter([batch]), language_model(chunk), self.groups, Loop(), copy=False)

    def _forward(self, remaining: Iterator[Batch], chunk: nn.Module) -> tuple[Batch, Any]:
        batch = self._hold(next(remaining), chunk)()
        return batch, self.run_model(self.contexts[chunk], chunk, batch)[0]

    def run(self, left_out: Batch | None = None) -> dict[str, float]:
        last = self.last_chunk
        run_ahead = partial(run_forward, self.chunks, self.batches, self.shape, self._forward)
        slices = (self._hold(batch, self.chunks[-1])(UNREAD) for batch in self.batches)
        ExpertCounter(self.chunks).count(slices, partial(run_ahead, lambda *_: None))
        with torch.enable_grad():
            prepared = prepare_step(
                self.contexts[self.chunks[-1]],
                [] if last is None else [self._hold(batch, last) for batch in self.batches],
                run_ahead,
                trains=True,
                counts_rows=self.head.skips_rows,
                are_final=self.is_for_gpt,
                left_out=None if last is None or left_out is None else self._hold(left_out, last),
            )
        context = prepared.context

        def forward_step(remaining: Iterator[Batch], chunk: nn.Module) -> tuple[Any, Any]:
            if chunk is not last:
                return self._forward(remaining, chunk)[1], None
            index, batch = prepared.next_batch()
            output, mtp_heads = self.run_model(context, chunk, batch)
            return output, partial(self.objective.micro_batch_loss, context, index, batch, mtp_heads=mtp_heads)

        safely = sending_shapes_safely(self.chunks, self.batches, self.objective.loss.batch_fields, self.is_for_gpt)
        with torch.enable_grad(), safely, finishing_gradients(self.chunks):
            reports = run_schedule(self.chunks, self.batches, self.shape, forward_step, forward_only=False)
        if context.counts is None:
            return from_last_rank({}, self.groups.pp)
        totals = self.objective.reduce(reports)
        for term in filter(context.weight, totals):  # what was left out adds 0 to such a sum, and still counts
            totals[term][1] = context.counts.totals[term]
        return from_last_rank(self.objective.metrics(totals), self.groups.pp)
