"""Notices if Megatron's pipeline schedule runs another number of micro-batches than a step was counted for.

The schedule does not tell a forward step where a step begins or ends. It only tells the model.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from nemo_distloss.megatron.stacks.instances import overridden
from nemo_distloss.megatron.stacks.model import data_parallel_wrapper, language_model


class ScheduleWatch:
    """Is open from a step's first micro-batch until DDP finishes its gradients, or until another step starts.

    A step that has no such gradients closes it with its last micro-batch. One that an exception cut short is no error.
    """

    def __init__(self, model: nn.Module, expected: int) -> None:
        self._expected = expected
        self._started = 0
        self._finished = 0
        self._model: nn.Module | None = model
        if isinstance(earlier := getattr(vars(model).get("set_is_first_microbatch"), "__self__", None), ScheduleWatch):
            earlier.close()
        self._overrides = ExitStack()
        self._megatrons_start = getattr(model, "set_is_first_microbatch", lambda: None)
        self._overrides.enter_context(overridden(model, set_is_first_microbatch=self._another_step_starts))
        ddp = data_parallel_wrapper(model)
        self._ends_in_a_sync = ddp is not None and language_model(model).training and torch.is_grad_enabled()
        if self._ends_in_a_sync:
            syncer = next(iter(getattr(ddp, "bucket_groups", ())), ddp)  # the head's guard may hold DDP's own method
            self._megatrons_sync = syncer.finish_grad_sync
            self._overrides.enter_context(overridden(syncer, finish_grad_sync=self._step_ends))

    def is_open_on(self, model: nn.Module) -> bool:
        return self._model is model

    def close(self) -> None:
        self._model = None
        self._overrides.close()

    def start_micro_batch(self) -> None:
        self._started += 1
        if self._started == self._expected and not self._ends_in_a_sync:
            self.close()

    def finish_after_backward(self, loss: Tensor) -> None:
        def finish() -> None:
            self._finished += 1

        if loss.requires_grad:
            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(finish))
        else:
            finish()

    def _close_and_check(self) -> None:
        self.close()
        if self._started == self._finished != self._expected:
            problem = f"the schedule ran {self._started} micro-batches, and num_microbatches was {self._expected}"
            raise RuntimeError(f"the step's gradient is wrong: {problem}")

    def _another_step_starts(self) -> None:
        self._close_and_check()
        self._megatrons_start()

    def _step_ends(self, *args: Any, **options: Any) -> Any:
        self._close_and_check()
        return self._megatrons_sync(*args, **options)
