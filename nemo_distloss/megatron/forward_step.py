"""A forward step for Megatron's schedules that trains exactly on a ``Loss``."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses.batch import Batch, MicroBatch
from nemo_distloss.losses.loss import LooksAhead, Loss
from nemo_distloss.losses.masked_token import MaskedTokenLoss
from nemo_distloss.megatron.batch import gpt_forward, this_ranks_part, with_boundary_count
from nemo_distloss.megatron.driver import Held, StepDriver
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.instances import call_as_each_step_starts
from nemo_distloss.megatron.objective import Objective
from nemo_distloss.megatron.wrappers import language_model
from nemo_distloss.vocab.plan import Schedule


def _next_batch(data_iterator: Iterator[Batch]) -> Batch:
    return next(data_iterator)


def _gpt_forward(model: nn.Module, batch: Batch) -> Any:
    mask = batch.get("loss_mask") if getattr(language_model(model), "mtp_process", False) else None
    return gpt_forward(model, batch) if mask is None else gpt_forward(model, batch, loss_mask=mask.float())


def _copied(batch: MicroBatch) -> MicroBatch:
    """An iterator may refill its host tensors with the next micro-batch, while this one still waits."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor) and value.is_cpu}
    return batch.updated(
        {key: torch.empty_like(tensor, pin_memory=tensor.is_pinned()).copy_(tensor) for key, tensor in tensors.items()}
    )


def _back_on_the_host(batch: MicroBatch) -> Held:
    """Hold a batch that is on the device already. Its copies queue in the device's stream, so the host never waits."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    devices = {key: tensor.device for key, tensor in tensors.items() if tensor.device.type == "cuda"}
    held = batch.updated({key: batch[key].to("cpu", non_blocking=True) for key in devices})
    return lambda: held.updated({key: held[key].to(device, non_blocking=True) for key, device in devices.items()})


class ForwardStep:
    """Give an instance to Megatron's schedule, or to Megatron-LM's ``pretrain``, as the forward step.

    On a step's first micro-batch, the last pipeline stage draws all of them, holds them on the host, and counts. The
    schedule returns one report for each, which ``objective.reduce`` and ``objective.metrics`` turn into numbers.

    Args:
        loss: ``None`` means ``MaskedTokenLoss()``.
        vocab_size: The real vocabulary, if the model's is padded.
        fused_head: As ``FusedHead`` takes it. So are ``schedule``, ``chunk_size`` and ``skip_ignored``.
        num_microbatches: In each step. ``None`` asks Megatron's micro-batch calculator. If the schedule
            runs another number, its next step raises.
        get_batch: Takes the data iterator, and returns the next micro-batch as a dict, on the device and
            sliced for CP. The default does that for an iterator of whole dicts, which every rank needs.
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
        self._driver: StepDriver | None = None  # of the step that the last stage is in
        self._counted = self._run = 0  # its micro-batches

    def _check_last_step(self) -> None:
        problem = f"the schedule ran {self._run} micro-batches, and num_microbatches was {self._counted}"
        was_right = self._run == self._counted
        self._counted = self._run = 0
        self._driver = None
        if not was_right:
            raise RuntimeError(f"the last step's gradient was wrong: {problem}")

    def _new_driver(self, config: TransformerConfig) -> StepDriver:
        driver = StepDriver(self.objective, self._head, config, Groups.find())
        if driver.looks_ahead and driver.groups.pp is not None:  # the later stages are waiting inside the schedule
            name = type(self.objective.loss).__name__
            raise ValueError(f"{name} runs each step twice, which ForwardStep cannot do under pipeline parallelism")
        return driver

    def _draw(self, driver: StepDriver, data_iterator: Iterator[Any] | None, waits: bool) -> Held:
        """The default ``get_batch`` leaves a micro-batch on the host. A user's own has already moved it."""
        batch = driver.micro_batch(self._get_batch(data_iterator))
        if waits:
            batch = _copied(batch)
        if self._get_batch is _next_batch:
            return lambda: with_boundary_count(this_ranks_part(batch), batch)
        return _back_on_the_host(with_boundary_count(batch)) if waits else lambda: batch

    def _run_model(self, model: nn.Module, batch: Batch) -> Any:
        with self._head.on(model):
            return self._forward(model, batch)

    def _start_step(self, data_iterator: Iterator[Any] | None, model: nn.Module) -> StepDriver:
        core = language_model(model)
        driver = self._new_driver(core.config)

        def run_ahead(look: Callable[[Batch, Any], None]) -> None:
            for batch in (load() for load in driver.held):
                look(batch, self._run_model(model, batch))

        call_as_each_step_starts(model, self._check_last_step)
        self._counted = self._num_microbatches or get_num_microbatches()
        drawn = (self._draw(driver, data_iterator, waits=True) for _ in range(self._counted))
        driver.start(drawn, run_ahead, trains=core.training)
        return driver

    def __call__(self, data_iterator: Iterator[Any] | None, model: nn.Module) -> tuple[Any, Callable[[Any], Any]]:
        core = language_model(model)
        if core is None:
            raise TypeError(f"the model must be, or wrap, a Megatron language model, got {type(model).__name__}")
        batch: Batch
        if core.post_process and (core.training or isinstance(self.objective.loss, LooksAhead)):
            if self._driver is None or not self._driver.held:
                self._driver = self._start_step(data_iterator, model)
            batch = self._driver.next_batch()
            self._run += 1
        else:
            driver = self._new_driver(core.config)
            if core.post_process or self._get_batch is _next_batch:
                batch = self._draw(driver, data_iterator, waits=False)()
            else:  # no loss will read it, so it is whatever the user's two functions agree on
                batch = self._get_batch(data_iterator)
        return self._run_model(model, batch), partial(self.objective.loss_func, batch, config=core.config)
