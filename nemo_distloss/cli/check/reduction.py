"""A ``MegatronLossReduction`` or a ``Loss`` under ``check --loss``."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import nemo_distloss.nemo  # noqa: F401  # isort: skip  (first, so that a missing NeMo is explained)

from nemo.lightning.megatron_parallel import MegatronLossReduction
from torch import Tensor, nn

from nemo_distloss.losses import Loss
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron import FusedHead
from nemo_distloss.megatron.batch import gpt_forward
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.step.uncounted import EqualCounts
from nemo_distloss.nemo.reductions import LossReduction, Reduction


class _Unguarded(EqualCounts):
    """Lets a step run that training would refuse, to show how far off it is."""

    def check(self, counts: Tensor) -> None:
        pass


class NemoReduction:
    """``found`` is an instance, or a class or function without arguments. ``callback`` stands for ``DistLoss``."""

    def __init__(self, found: Any, path: str, callback: bool) -> None:
        kinds = MegatronLossReduction, Loss
        loss = found() if callable(found) and not isinstance(found, kinds) else found
        if not isinstance(loss, kinds):
            raise ValueError(f"--loss takes a MegatronLossReduction, a Loss or a loss_func, and {path} is {loss!r}")
        self._reduction: Any = LossReduction(loss) if isinstance(loss, Loss) else loss
        self._is_counted = callback and isinstance(self._reduction, Reduction)
        if isinstance(self._reduction, Reduction):
            self._reduction.objective.equal_counts = _Unguarded()

    def start(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        if self._is_counted and language_model(model).post_process:
            self._reduction.objective.count(batches, model.config)

    def forward(self, model: nn.Module, batch: Batch) -> tuple[Any, Callable[[Any], Any]]:
        with FusedHead().on(model) if self._is_counted else nullcontext():
            output = gpt_forward(model, batch)
        offered = {"batch": batch, "model": model, "forward_module": model, "tensor": output}  # as NeMo does
        setup = self._reduction.setup
        setup(**{name: offered[name] for name in inspect.getfullargspec(setup).args if name in offered})
        return output, self._reduction

    def value(self, reports: Sequence[Any]) -> Tensor:
        return self._reduction.reduce(reports)
