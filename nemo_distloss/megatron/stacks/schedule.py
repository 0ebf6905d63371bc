"""Notices if Megatron's pipeline schedule runs another number of micro-batches than a step was counted for.

The schedule does not tell a forward step where a step begins or ends. It only tells the model.
"""

from contextlib import ExitStack

from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor, nn
from torch.autograd import Variable

from nemo_distloss.megatron.stacks.instances import overridden


def micro_batch_number(core: LanguageModule) -> int | None:
    """The number, from 0, that the schedule last gave this stage's layers. The attribute's prefix varies by release."""
    layer = next(iter(getattr(getattr(core, "decoder", None), "layers", ())), None)
    attributes = {} if layer is None else vars(layer)
    return next((value for name, value in attributes.items() if name.endswith("current_microbatch")), None)


class ScheduleWatch:
    """Is open from a step's first micro-batch until its last one starts, or until the schedule starts another step.

    The second happens after an exception, which is no error, and if the schedule has too few micro-batches.
    """

    def __init__(self, model: nn.Module, expected: int) -> None:
        self._expected = expected
        self._started = 0
        self._finished = 0
        self._model: nn.Module | None = model
        if isinstance(earlier := getattr(vars(model).get("set_is_first_microbatch"), "__self__", None), ScheduleWatch):
            earlier.close()
        self._megatrons_method = getattr(model, "set_is_first_microbatch", lambda: None)
        self._override = ExitStack()
        self._override.enter_context(overridden(model, set_is_first_microbatch=self._another_step_starts))

    def is_open_on(self, model: nn.Module) -> bool:
        return self._model is model

    def close(self) -> None:
        self._model = None
        self._override.close()

    def start_micro_batch(self) -> None:
        self._started += 1
        if self._started == self._expected:
            self.close()

    def finish_after_backward(self, loss: Tensor) -> None:
        def finish() -> None:
            self._finished += 1

        if loss.requires_grad:
            loss.register_hook(lambda _: Variable._execution_engine.queue_callback(finish))
        else:
            finish()

    def _another_step_starts(self) -> None:
        self.close()
        if 0 < self._started == self._finished:
            problem = f"the schedule ran {self._started} micro-batches, and num_microbatches was {self._expected}"
            raise RuntimeError(f"the last step's gradient was wrong: {problem}")
        self._megatrons_method()
