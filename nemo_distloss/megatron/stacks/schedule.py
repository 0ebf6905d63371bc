"""Notices where a run of Megatron's pipeline schedule ends, which a forward step is not told."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from megatron.core.transformer import TransformerConfig
from torch import nn

from nemo_distloss.megatron.stacks.instances import overridden


class ScheduleWatch:
    """Is open from a step's first micro-batch until the schedule finalises the gradients.

    If an exception cuts the step short, the watch closes when the schedule starts the next one.

    Args:
        config: The one that the schedule reads, which is that of the first virtual stage.
        expected: The number of micro-batches that the step was counted for, if it was counted.
    """

    def __init__(self, model: nn.Module, config: TransformerConfig, expected: int | None = None) -> None:
        self._expected = expected
        self.micro_batches = 0  # that have started
        self._model: nn.Module | None = model
        self._overrides = ExitStack()
        if isinstance(earlier := getattr(vars(model).get("set_is_first_microbatch"), "__self__", None), ScheduleWatch):
            earlier.close()
        self._megatrons_start = getattr(model, "set_is_first_microbatch", lambda: None)
        self._megatrons_finalize = config.finalize_model_grads_func
        self._overrides.enter_context(overridden(model, set_is_first_microbatch=self._start))
        self._overrides.enter_context(overridden(config, finalize_model_grads_func=self._finalize))

    def is_open_on(self, model: nn.Module) -> bool:
        return self._model is model

    def close(self) -> None:
        self._model = None
        self._overrides.close()

    def _start(self) -> None:
        self.close()
        self._megatrons_start()

    def _finalize(self, chunks: Sequence[nn.Module], *args: Any, **options: Any) -> None:
        if self._model in chunks:  # another model may share the config
            self.close()
            if self._expected not in (None, self.micro_batches):
                raise RuntimeError(
                    f"the step's gradient is wrong: the schedule ran {self.micro_batches} micro-batches, "
                    f"and num_microbatches was {self._expected}"
                )
        if self._megatrons_finalize is not None:
            self._megatrons_finalize(chunks, *args, **options)
