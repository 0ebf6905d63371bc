"""A forward step for Megatron's schedules that trains exactly on a ``Loss``."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from megatron.core.num_microbatches_calculator import get_num_microbatches
from torch import Tensor, nn
from torch.autograd import Variable

from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.losses.batch import Batch, Field, MicroBatch
from nemo_distloss.losses.loss import Loss, looks_ahead
from nemo_distloss.losses.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.batch import gpt_forward, padded_for_cp, this_ranks_part, with_boundary_count
from nemo_distloss.megatron.driver import Held, StepDriver
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.instances import call_as_each_step_starts
from nemo_distloss.megatron.logs import StepLog
from nemo_distloss.megatron.loops import Loop, running_loop
from nemo_distloss.megatron.multi_token import depths_of
from nemo_distloss.megatron.nesting import reading_for
from nemo_distloss.megatron.objective import Objective
from nemo_distloss.megatron.packing import as_one_row, run_as_one_row
from nemo_distloss.megatron.reading import Readers, copied, from_first_rank
from nemo_distloss.megatron.settings import check_step_settings
from nemo_distloss.megatron.wrappers import groups_of, language_model
from nemo_distloss.vocab.plan import Schedule

if TYPE_CHECKING:
    from megatron.bridge.training.state import GlobalState


def _next_batch(data_iterator: Iterator[Batch]) -> Batch:
    return next(data_iterator)


def _gpt_forward(model: nn.Module, batch: Batch, **options: object) -> Any:
    if depths_of(language_model(model)) and batch.get("loss_mask") is not None:  # if Megatron takes their loss itself
        options["loss_mask"] = batch["loss_mask"].float()
    return gpt_forward(model, batch, **options)


def _back_on_the_host(batch: MicroBatch) -> Held:
    """Hold a batch that is on the device already. Its copies queue in the device's stream, so the host never waits."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    devices = {key: tensor.device for key, tensor in tensors.items() if tensor.device.type == "cuda"}
    held = batch.updated({key: batch[key].to("cpu", non_blocking=True) for key in devices})
    return lambda: held.updated({key: held[key].to(device, non_blocking=True) for key, device in devices.items()})


@dataclass
class _Step:
    """The last pipeline stage's progress through a step."""

    core: nn.Module | None = None
    driver: StepDriver | None = None
    log: StepLog | None = None
    # Numbers of micro-batches:
    counted: int = 0
    started: int = 0
    finished: int = 0

    def finish_micro_batch(self) -> None:
        self.finished += 1

    def finish_after_backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(self.finish_micro_batch))
        else:
            self.finish_micro_batch()


class ForwardStep:
    """Give an instance to Megatron's schedule, or to Megatron-LM's or Megatron-Bridge's loops, as the forward step.

    On a step's first micro-batch, the last pipeline stage draws all of them, holds them on the host, and counts. The
    schedule returns one report for each, which ``objective.reduce`` and ``objective.metrics`` turn into numbers.

    Args:
        loss: ``None`` means ``MaskedTokenLoss()``.
        vocab_size: The real vocabulary. ``None`` takes it from Megatron-LM's tokenizer or from Bridge's config.
        fused_head: As ``FusedHead`` takes it. So are ``schedule``, ``chunk_size`` and ``skip_ignored``.
        num_microbatches: In each step. ``None`` asks Megatron's micro-batch calculator. If the schedule
            runs another number, its next step raises.
        get_batch: Takes the data iterator, and returns the next micro-batch as a dict, on the device and
            sliced for CP. The default does that for an iterator of whole dicts. Where only the first rank
            of a TP group has an iterator, it sends them to the others.
        forward: Takes the model and a batch, and calls the one on the other. The default suits ``GPTModel``.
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
        get_batch: Callable[[Any], Batch] = _next_batch,
        forward: Callable[[nn.Module, Batch], Any] = _gpt_forward,
    ) -> None:
        self.objective = Objective(MaskedTokenLoss() if loss is None else loss)
        self._head = FusedHead(
            vocab_size, fused_head, schedule=schedule, chunk_size=chunk_size, skip_ignored=skip_ignored
        )
        self._num_microbatches = num_microbatches
        self._get_batch = get_batch
        self._forward = forward
        self._readers = Readers()
        self._current = _Step()

    def _follow(self, model: nn.Module) -> None:
        """Begin a step on this model, and ask to be told when its schedule starts the next."""
        self.objective.forget_step()
        self._current = _Step(language_model(model))
        call_as_each_step_starts(model, self._end_step)

    def _end_step(self) -> None:
        """The schedule is starting another. The last one may have been cut short by an exception, which is no error."""
        step = self._current
        self._current = _Step()
        if step.counted not in (0, step.started) and step.finished == step.started:
            problem = f"the schedule ran {step.started} micro-batches, and num_microbatches was {step.counted}"
            raise RuntimeError(f"the last step's gradient was wrong: {problem}")

    @staticmethod
    def reads_batch_on_skip(*_: object) -> bool:
        """Bridge asks this, to keep every stage's data in step when it skips an iteration."""
        return True

    def _new_driver(self, model: nn.Module) -> StepDriver:
        driver = StepDriver(self.objective, self._head, model, language_model(model).config, groups_of(model))
        if driver.looks_ahead and driver.groups.pp is not None:  # the later stages are waiting inside the schedule
            name = type(self.objective.loss).__name__
            raise ValueError(f"{name} runs each step twice, which ForwardStep cannot do under pipeline parallelism")
        return driver

    def _draw(self, driver: StepDriver, loop: Loop, data_iterator: Any, waits: bool) -> Held:
        """The default ``get_batch`` leaves a micro-batch on the host. A user's own has already moved it."""
        if self._get_batch is not _next_batch:
            with reading_for(driver.config):
                own = driver.micro_batch(self._get_batch(data_iterator))
            return _back_on_the_host(with_boundary_count(copied(own))) if waits else lambda: own
        group = driver.groups.tp
        readers = self._readers.of(driver.core, data_iterator, driver.groups)
        if readers == "none":
            loop.check_stage_without_data(driver.core)
        reads = readers == "all" or (readers == "first" and not rank_in(group))
        read = loop.read if self._forward is _gpt_forward else next
        with reading_for(driver.config, alone=readers == "first"):
            batch = driver.micro_batch(read(data_iterator) if reads else {})
        batch = padded_for_cp(as_one_row(batch), driver.config)
        if waits:
            batch = copied(batch)
        receive = from_first_rank(batch, group) if readers == "first" else lambda: batch

        def load() -> MicroBatch:
            whole = driver.micro_batch(receive())
            self._readers.check_every_stage_knows(driver.core, whole)
            if getattr(driver.core, "position_embedding_type", None) == "mrope":  # which slices them itself
                whole.fields = {**whole.fields, "position_ids": Field("batch")}
            part = this_ranks_part(whole)
            part.check_declared(self.objective.loss.batch_keys)
            return with_boundary_count(part, whole)

        return load

    def _run_model(self, driver: StepDriver, model: nn.Module, batch: Batch) -> Any:
        is_ours = self._forward is _gpt_forward
        depth_heads = batch.depth_heads if isinstance(batch, MicroBatch) else []
        with driver.head_on(model, depth_heads, hooked=not is_ours) as arguments:
            options = arguments() if is_ours and batch.get("labels") is not None else {}
            return run_as_one_row(driver.core, batch, partial(self._forward, model, batch, **options))

    def _start_step(self, driver: StepDriver, loop: Loop, data_iterator: Any, model: nn.Module) -> None:
        def run_ahead(look: Callable[[Batch, Any], None]) -> None:
            for batch in (load() for load in driver.held):
                look(batch, self._run_model(driver, model, batch))

        step = self._current
        step.counted = self._num_microbatches or get_num_microbatches()
        drawn = (self._draw(driver, loop, data_iterator, waits=True) for _ in range(step.counted))
        driver.start(drawn, run_ahead, trains=driver.core.training)
        step.driver = driver

    def _loss_func(self, loop: Loop, core: nn.Module, batch: Batch, output: Any) -> tuple[Any, ...]:
        step = self._current
        step.log = step.log or loop.new_log(self.objective, core.training, step.counted)
        *scaled, report = self.objective.loss_func(batch, output, core.config)
        loop.check_loss(report, self.objective)
        report = step.log.add(report)
        step.finish_after_backward(scaled[0])
        return *scaled, report

    def _step(self, loop: Loop, data_iterator: Any, model: nn.Module) -> tuple[Any, Callable[[Any], Any]]:
        core = language_model(model)
        if core is None:
            raise TypeError(f"the model must be, or wrap, a Megatron language model, got {type(model).__name__}")
        if hasattr(data_iterator, "make_proxy"):
            raise ValueError(
                "virtual_pipeline_model_parallel_size needs a Megatron-Bridge newer than 0.4.2. In this one the last "
                "virtual stage cannot read ahead of the first, so it cannot count the step."
            )
        self._head.vocab_size = self._head.vocab_size or loop.vocab_size
        if core.post_process and self._current.core is not core:
            self._follow(model)
        step = self._current
        is_counted = core.post_process and (core.training or looks_ahead(self.objective.loss))
        driver = step.driver if is_counted and step.driver and step.driver.held else self._new_driver(model)
        step.started += core.post_process
        batch: Batch
        if is_counted:
            if not driver.held:
                self._start_step(driver, loop, data_iterator, model)
            batch = driver.next_batch()
        elif core.post_process or self._get_batch is _next_batch:
            batch = self._draw(driver, loop, data_iterator, waits=False)()
        else:  # no loss will read it, so it is whatever the user's two functions agree on
            with reading_for(driver.config):
                batch = self._get_batch(data_iterator)
        if core.training and not getattr(core, "vp_stage", None) and self._get_batch is _next_batch:
            loop.count_work(MicroBatch.of(batch))
        return self._run_model(driver, model, batch), partial(self._loss_func, loop, core, batch)

    def __call__(
        self,
        data_iterator: "Iterator[Any] | GlobalState | None",
        model: Any,
        *more: Any,
        return_schedule_plan: bool = False,
    ) -> tuple[Any, Callable[[Any], Any]]:
        """Megatron-Bridge finds ``GlobalState`` in this signature, and so calls ``(state, data_iterator, model)``.

        The schedules pass anything further only under settings that the step refuses by name.
        """
        state = None
        if more and isinstance(more[0], nn.Module):
            state, data_iterator, model, *_ = data_iterator, model, *more
        if return_schedule_plan:
            check_step_settings(language_model(model).config)
            raise ValueError("return_schedule_plan is not implemented")
        return self._step(running_loop(state), data_iterator, model)
