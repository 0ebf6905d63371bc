"""A forward step for Megatron's schedules that trains exactly on a ``Loss``."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from megatron.core.num_microbatches_calculator import get_num_microbatches
from torch import nn

from nemo_distloss.losses.batch import Batch
from nemo_distloss.losses.loss import Loss, looks_ahead
from nemo_distloss.losses.tokens.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.batch.forward import gpt_forward
from nemo_distloss.megatron.batch.packing import run_as_one_row
from nemo_distloss.megatron.batch.source import BatchSource, IteratorSource, Loader, UserSource
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.head.mtp import mtp_layers_of
from nemo_distloss.megatron.stacks.instances import kept_on
from nemo_distloss.megatron.stacks.loops import Loop, StockLoop, running_loop
from nemo_distloss.megatron.stacks.model import groups_of, language_model
from nemo_distloss.megatron.stacks.pipeline import check_pipeline
from nemo_distloss.megatron.stacks.schedule import ScheduleWatch
from nemo_distloss.megatron.stacks.settings import check_step_settings
from nemo_distloss.megatron.stacks.vocabulary import settle_vocabulary
from nemo_distloss.megatron.step.ahead import run_inside_schedule
from nemo_distloss.megatron.step.context import StepContext, mtp_terms_for
from nemo_distloss.megatron.step.experts import UNREAD, ExpertCounter
from nemo_distloss.megatron.step.logs import TrainingLog, ValidationLog
from nemo_distloss.megatron.step.objective import Objective
from nemo_distloss.megatron.step.prepare import PreparedStep, prepare_step
from nemo_distloss.vocab.head import Head
from nemo_distloss.vocab.head.plan import Schedule

if TYPE_CHECKING:
    from megatron.bridge.training.state import GlobalState


def default_forward(model: nn.Module, batch: Batch) -> Any:
    """For a GPT, or for an encoder whose batch has the ranking losses' keys."""
    if batch.get("tokens") is None and batch.get("input_ids") is not None:
        pooling = {} if batch.get("pooling_mask") is None else {"pooling_mask": batch["pooling_mask"]}
        return model(batch["input_ids"], batch.get("attention_mask"), batch.get("token_type_ids"), **pooling)
    if mtp_layers_of(language_model(model)) and batch.get("loss_mask") is not None:  # Megatron takes their loss itself
        return gpt_forward(model, batch, loss_mask=batch["loss_mask"].float())
    return gpt_forward(model, batch)


def new_context(loss: Loss, head: FusedHead, model: nn.Module, vocab_size: int | None) -> StepContext:
    core = language_model(model)
    check_step_settings(core.config)
    vocab_size = settle_vocabulary(core, vocab_size)
    return StepContext(loss, core.config, groups_of(model), vocab_size, mtp_terms_for(loss, head, model))


def run_model(
    head: FusedHead, forward: Callable[[nn.Module, Batch], Any], context: StepContext, model: nn.Module, batch: Batch
) -> tuple[Any, list[Head]]:
    """This stage's output, and the heads of its MTP layers."""
    with head.installed(model, context.vocab_size, takes_mtp=context.mtp is not None) as mtp_heads:
        return run_as_one_row(language_model(model), batch, partial(forward, model, batch)), mtp_heads


class ForwardStep:
    """Give an instance to Megatron's schedule, or to Megatron-LM's or Megatron-Bridge's loops, as the forward step.

    On a step's first micro-batch, the last pipeline stage draws all of them, holds them on the host, and counts. The
    schedule returns one report for each, which ``objective.reduce`` and ``objective.metrics`` turn into numbers.

    Args:
        loss: ``None`` means ``MaskedTokenLoss()``.
        vocab_size: The real vocabulary. ``None`` takes it from Megatron-LM's tokenizer or from Bridge's config.
        fused_head: As ``FusedHead`` takes it. So are ``schedule``, ``chunk_size`` and ``skip_ignored``.
        num_microbatches: In each step. ``None`` asks Megatron's micro-batch calculator. If the schedule
            runs another number, the step raises before DDP finishes its gradients.
        get_batch: Takes the data iterator, and returns the next micro-batch as a dict, on the device and
            sliced for CP. ``None`` does that for an iterator of whole dicts. Where only the first rank
            of a TP group has an iterator, it sends them to the others.
        forward: Takes the model and a batch, and calls the one on the other. ``None`` suits ``GPTModel``, and
            an encoder whose batch has ``input_ids``.
    """

    def __init__(
        self,
        loss: Loss | None = None,
        *,
        vocab_size: int | None = None,
        fused_head: bool | Literal["auto"] = "auto",
        schedule: Schedule = "auto",
        chunk_size: int | None = None,
        skip_ignored: bool = True,
        num_microbatches: int | None = None,
        get_batch: Callable[[Any], Batch] | None = None,
        forward: Callable[[nn.Module, Batch], Any] | None = None,
    ) -> None:
        loss = MaskedTokenLoss() if loss is None else loss
        self.objective = Objective(loss)
        self._head = FusedHead(
            vocab_size, fused_head, schedule=schedule, chunk_size=chunk_size, skip_ignored=skip_ignored
        )
        self._num_microbatches = num_microbatches
        self._source: BatchSource = (
            IteratorSource(loss.batch_keys, loss.batch_fields, is_for_gpt=forward is None)
            if get_batch is None
            else UserSource(get_batch, loss.batch_fields)
        )
        self._forward = forward or default_forward
        # For each virtual stage that holds its micro-batches, the step that is running:
        self._steps: dict[int | None, PreparedStep] = {}
        self._watches: dict[int | None, ScheduleWatch] = {}

    @staticmethod
    def reads_batch_on_skip(*_: object) -> bool:
        """Bridge asks this, to keep every stage's data in step when it skips an iteration."""
        return True

    def __call__(
        self,
        data_iterator: "Iterator[Any] | GlobalState | None",
        model: Any,
        *more: Any,
        return_schedule_plan: bool = False,
    ) -> tuple[Any, Callable[[Any], Any]]:
        """Run one micro-batch through this stage, and return its output and the loss function for that.

        Megatron-Bridge finds ``GlobalState`` in this signature, and so calls ``(state, data_iterator, model)``.
        The schedules pass anything further only under settings that the step refuses by name.
        """
        state = None
        if more and isinstance(more[0], nn.Module):
            state, data_iterator, model, *_ = data_iterator, model, *more
        _check_call(data_iterator, model, return_schedule_plan)
        loop = running_loop(state)
        core = language_model(model)
        if core.training:
            check_pipeline(core.config)
        batch: Batch
        counter = ExpertCounter([model], inside_schedule=True) if core.training else None
        counts_tokens = core.post_process and (core.training or looks_ahead(self.objective.loss))
        if counts_tokens or (counter and counter.is_needed):
            step = self._running_step(data_iterator, model, loop, counter)
            context = step.context
            index, batch = step.next_batch()
        else:
            context = self._new_context(model, loop)
            index, batch = 0, self._source.load(data_iterator, core, context.groups, loop)
        if core.training and not _virtual_stage(core):
            self._source.count_work(batch, loop)
        output, mtp_heads = run_model(self._head, self._forward, context, model, batch)
        return output, partial(self._loss_func, context, index, batch, mtp_heads, core, loop)

    def _new_context(self, model: nn.Module, loop: Loop) -> StepContext:
        loss = self.objective.loss
        context = new_context(loss, self._head, model, self._head.vocab_size or loop.vocab_size)
        if looks_ahead(loss) and context.groups.pp is not None:  # the later stages are waiting inside the schedule
            raise ValueError(
                f"{type(loss).__name__} runs each step twice, which ForwardStep cannot do under pipeline parallelism. "
                "Use forward_backward."
            )
        return context

    def _running_step(
        self, data_iterator: Any, model: nn.Module, loop: Loop, counter: ExpertCounter | None
    ) -> PreparedStep:
        """The step that this micro-batch belongs to. The first one prepares it."""
        count = self._num_microbatches or get_num_microbatches()
        stage = _virtual_stage(language_model(model))
        if stage not in self._watches or not self._watches[stage].is_open_on(model):
            self._steps.pop(stage, None)  # the last step has ended, or was cut short
            self._watches[stage] = ScheduleWatch(model, count)
        self._watches[stage].start_micro_batch()
        if stage not in self._steps or not self._steps[stage].loaders:
            self._steps[stage] = self._prepare(data_iterator, model, loop, count, counter)
        return self._steps[stage]

    def _run_for_experts(self, context: StepContext, model: nn.Module, loaders: Sequence[Loader]) -> None:
        core = language_model(model)
        if (core.config.virtual_pipeline_model_parallel_size or 1) > 1:
            raise ValueError(
                "exact_balance runs each step twice, which ForwardStep cannot do with virtual pipeline stages. "
                "Use forward_backward, or give the batches routed_experts."
            )

        def forward(load: Loader) -> Any:
            return run_model(self._head, self._forward, context, model, load())[0]

        run_inside_schedule(core, context.groups.pp, [partial(forward, load) for load in loaders])

    def _prepare(
        self, data_iterator: Any, model: nn.Module, loop: Loop, count: int, counter: ExpertCounter | None
    ) -> PreparedStep:
        core = language_model(model)
        context = self._new_context(model, loop)
        loaders = [self._source.hold(data_iterator, core, context.groups, loop) for _ in range(count)]
        if counter is not None:
            counter.count((load(UNREAD) for load in loaders), partial(self._run_for_experts, context, model, loaders))
        if not core.post_process:
            return PreparedStep(context, deque(loaders), deque())

        def run_ahead(look: Callable[[Batch, Any], None]) -> None:
            for batch in (load() for load in loaders):
                look(batch, run_model(self._head, self._forward, context, model, batch)[0])

        options: dict[str, Any] = {"counts_rows": self._head.skips_rows, "are_final": self._forward is default_forward}
        return prepare_step(context, loaders, run_ahead, trains=core.training, **options)

    def _loss_func(
        self,
        context: StepContext,
        index: int,
        batch: Batch,
        mtp_heads: Sequence[Head],
        core: nn.Module,
        loop: Loop,
        output: Any,
    ) -> tuple[Any, ...]:
        *scaled, report = self.objective.micro_batch_loss(context, index, batch, output, mtp_heads)
        if (watch := self._watches.get(_virtual_stage(core))) is not None:
            watch.finish_after_backward(scaled[0])
        if not isinstance(loop, StockLoop):
            return *scaled, report
        loop.check_loss(torch.stack([context.weight(t) * report[t][0] for t in report if context.weight(t)]).sum())
        if context.counts is None:
            return *scaled, kept_on(core, "validation_log", ValidationLog).add(self.objective, context, report)
        log = kept_on(core, "training_log", TrainingLog)
        return *scaled, log.add(self.objective, context, index, report, loop.log_interval)


def _virtual_stage(core: nn.Module) -> int | None:
    return getattr(core, "vp_stage", None)


def _check_call(data_iterator: Any, model: nn.Module, return_schedule_plan: bool) -> None:
    if (core := language_model(model)) is None:
        raise TypeError(f"the model must be, or wrap, a Megatron language model, got {type(model).__name__}")
    if return_schedule_plan:
        check_step_settings(core.config)
        raise ValueError("return_schedule_plan is not implemented")
    if hasattr(data_iterator, "make_proxy"):
        raise ValueError(
            "virtual_pipeline_model_parallel_size needs a Megatron-Bridge newer than 0.4.2. In this one the last "
            "virtual stage cannot read ahead of the first, so it cannot count the step."
        )
