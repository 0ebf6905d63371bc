"""Lets the fused head's products add straight into the ``main_grad`` of Megatron's DDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NoReturn

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nemo_distloss._checks import check_values
from nemo_distloss._console import warn
from nemo_distloss.megatron.instances import guard_of, guarding, show_ddp_a_gradient


def has_main_grad(weight: Tensor) -> bool:
    """A hook on the weight must see its gradient, which therefore goes through autograd."""
    return hasattr(weight, "main_grad") and hasattr(weight, "grad_added_to_main_grad") and not weight._backward_hooks


class ForecastRecord:
    """Whether backward brings the weight that was foreseen. It does not if a program scales the loss once more.

    Until it has done so once, the host waits for the answer, and a miss ends the forecasts. From then on, or from
    the start if ``is_proven``, a miss is an error.
    """

    def __init__(self, is_proven: bool) -> None:
        self.is_proven = is_proven
        self.has_missed = False

    def check(self, foreseen: Tensor, actual: Tensor) -> bool:
        matches = torch.isclose(actual, foreseen, rtol=1e-5, atol=0)
        if self.is_proven or matches.is_meta:
            rule = (
                "schedule='chunk' has added to main_grad already, so the loss must be back-propagated with the weight "
                "that Megatron's schedule and grad_scale_func give it. Check num_microbatches, or use 'keep' or "
                "'recompute'. The weight, over the one foreseen, must be 1"
            )
            check_values(matches, rule, lambda: (actual / foreseen).item())
            return True
        if matches:
            self.is_proven = not self.has_missed
            return True
        if not self.has_missed:
            warn(
                f"The loss is back-propagated with {(actual / foreseen).item():g} times the weight that was foreseen. "
                "So the fused head adds to main_grad only in backward, which takes more memory."
            )
        self.has_missed = True
        return False


class MainGrad:
    """The ``GradientSink`` for one use of the head."""

    def __init__(self, weight: Tensor, ddp: DistributedDataParallel, record: ForecastRecord) -> None:
        self.weight = weight
        self.ddp = ddp
        self.trusts_forecasts = not record.has_missed
        self.came_true = record.check

    @property
    def buffer(self) -> Tensor:
        return vars(self.weight)["main_grad"]

    @contextmanager
    def adding_ahead(self) -> Iterator[None]:
        guard = guard_of(self.weight) or _BackwardGuard(self.weight, self.ddp)
        guard.waiting.add(self)
        yield
        guard.version = self.buffer._version

    def weight_grad_is(self) -> Literal["accumulated", "returned", "unused"]:
        with torch.enable_grad():
            accumulator = torch.autograd.graph.get_gradient_edge(self.weight).node
        try:
            return "accumulated" if torch._C._will_engine_execute_node(accumulator) else "unused"
        except RuntimeError:  # which is torch's answer for a leaf that autograd.grad was asked for
            return "returned"

    def reach_backward(self) -> bool:
        show_ddp_a_gradient(self.weight)
        guard = guard_of(self.weight)
        if guard is None or self not in guard.waiting:
            return False
        # Zeroed behind the guard's back. Megatron's schedules write nothing in between, so they do not wait here.
        if self.buffer._version != guard.version and not self.buffer.any():
            guard.hooks.close()
            return False
        guard.waiting.remove(self)
        if not guard.waiting:
            guard.hooks.close()
        return True


class _BackwardGuard:
    """Exists while ``main_grad`` holds the gradient of a forward pass whose backward has not come.

    The rest of the model lacks that micro-batch, so the gradient may be zeroed, but not reduced or applied.
    """

    def __init__(self, weight: Tensor, ddp: DistributedDataParallel) -> None:
        self.weight = weight
        self.waiting: set[MainGrad] = set()
        self.version = -1  # of the buffer, after forward has last added to it
        self.hooks = ExitStack()
        self.hooks.enter_context(guarding(weight, self, ddp, self._refuse, self.hooks.close))
        self.hooks.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Megatron's mixed-precision optimizers train a copy of the weight, its ``main_param``."""
        ours = {id(self.weight), id(getattr(self.weight, "main_param", None))}
        if any(id(parameter) in ours for group in optimizer.param_groups for parameter in group["params"]):
            self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"{len(self.waiting)} micro-batch(es) added the output layer's gradient to main_grad during forward "
            "(schedule='chunk') and were never back-propagated, so the step's gradient is wrong. Run a forward pass "
            "that is not trained on under torch.no_grad() or after model.eval()."
        )
