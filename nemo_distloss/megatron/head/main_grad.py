"""Lets the fused head's GEMMs add straight into the ``main_grad`` of Megatron's DDP."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal, NoReturn

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nemo_distloss._checks import check_values
from nemo_distloss._console import warn
from nemo_distloss.megatron.stacks.instances import overridden


def has_main_grad(weight: Tensor) -> bool:
    """A hook on the weight must see its gradient, which therefore goes through autograd."""
    return hasattr(weight, "main_grad") and hasattr(weight, "grad_added_to_main_grad") and not weight._backward_hooks


class GradScaleCheck:
    """Checks that backward brings the known gradient scale. It does not if a program scales the loss once more.

    The first check is a host sync, and if it fails the head stops relying on the scale. After one check has passed,
    or from the start if ``is_proven``, the check is an assertion on the device.
    """

    def __init__(self, is_proven: bool) -> None:
        self.is_proven = is_proven
        self.has_failed = False

    def __call__(self, known: Tensor, actual: Tensor) -> bool:
        matches = torch.isclose(actual, known, rtol=1e-5, atol=0)
        if self.is_proven or matches.is_meta:
            rule = (
                "the loss was rescaled after the head had added to main_grad. Check num_microbatches and the loss's "
                "head_use, or use schedule='keep' or 'recompute'. The factor must be 1"
            )
            check_values(matches, rule, lambda: (actual / known).item())
            return True
        if matches:
            self.is_proven = not self.has_failed
            return True
        if not self.has_failed:
            warn(
                f"The loss was rescaled by {(actual / known).item():g} after the head had computed it. "
                "So the fused head adds to main_grad only in backward, which takes more memory."
            )
        self.has_failed = True
        return False


def _show_ddp_a_gradient(weight: Tensor) -> None:
    """With overlapped reduction, DDP's hook asserts that it got a gradient, and autograd may have none for it.

    Only then does it get a zero that takes no memory, and the flag that makes it skip the addition. The flag is
    put back at once: left on, it would discard what a tied embedding or a plain layer sends later in the step.
    """
    with torch.enable_grad():
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    changes = ExitStack()

    def before(grads: tuple[Tensor | None, ...]) -> None:
        if grads[0] is None and weight.grad is None:
            weight.grad = weight.new_zeros(()).expand_as(weight)
            changes.callback(setattr, weight, "grad", None)
            changes.enter_context(overridden(weight, grad_added_to_main_grad=True))

    changes.callback(accumulator.register_prehook(before).remove)
    changes.callback(accumulator.register_hook(lambda *_: changes.close()).remove)  # it runs after DDP's


class MainGrad:
    """The ``GradientSink`` for one use of the head."""

    def __init__(self, weight: Tensor, ddp: DistributedDataParallel, check: GradScaleCheck) -> None:
        self.weight = weight
        self.ddp = ddp
        self.trusts_known_scale = not check.has_failed
        self.scale_matches = check

    @property
    def buffer(self) -> Tensor:
        return vars(self.weight)["main_grad"]

    @contextmanager
    def adding_ahead(self) -> Iterator[None]:
        guard = getattr(self.weight, "backward_guard", None) or _BackwardGuard(self.weight, self.ddp)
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
        _show_ddp_a_gradient(self.weight)
        guard = getattr(self.weight, "backward_guard", None)
        if guard is None or self not in guard.waiting:
            return False
        # Zeroed behind the guard's back. Megatron's schedules write nothing in between, so they have no host sync here.
        if self.buffer._version != guard.version and not self.buffer.any():
            guard.hooks.close()
            return False
        guard.waiting.remove(self)
        if not guard.waiting:
            guard.hooks.close()
        return True


def main_grad_of(weight: Tensor) -> MainGrad | None:
    """The sink for a layer that adds to it only in backward. FSDP's parameters have none until then."""
    is_usable = has_main_grad(weight) and not hasattr(weight, "__fsdp_param__")
    return MainGrad(weight, None, GradScaleCheck(is_proven=False)) if is_usable else None


class _BackwardGuard:
    """Exists while ``main_grad`` holds the gradient of a forward pass whose backward has not come.

    The rest of the model lacks that micro-batch, so the gradient may be zeroed, but not reduced or applied.
    """

    def __init__(self, weight: Tensor, ddp: DistributedDataParallel) -> None:
        self.weight = weight
        self.waiting: set[MainGrad] = set()
        self.version = -1  # of the buffer, after forward has last added to it
        self.hooks = ExitStack()
        self.hooks.enter_context(overridden(weight, backward_guard=self))
        if ddp is not None:
            zero = partial(self._zero, ddp.zero_grad_buffer)
            self.hooks.enter_context(overridden(ddp, finish_grad_sync=self._refuse, zero_grad_buffer=zero))
        self.hooks.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def _zero(self, zero_grad_buffer: Callable[..., None], *args: object, **options: object) -> None:
        self.hooks.close()
        zero_grad_buffer(*args, **options)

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
