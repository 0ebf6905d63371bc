"""Guards a step whose micro-batches were not counted beforehand."""

import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from nemo_distloss._checks import check_values


class EqualCounts:
    """Without a count of the step, each micro-batch is divided by its own. That is exact only if they are all equal."""

    def __init__(self) -> None:
        self._first: Tensor | None = None
        self._is_hooked = False

    def check(self, counts: Tensor) -> None:
        first = counts if self._first is None else self._first
        if not self._is_hooked:
            self._is_hooked = True
            ours = weakref.proxy(self)
            weakref.finalize(self, register_optimizer_step_post_hook(lambda *_: ours.end_step()).remove)
        rule = (
            "this step was not counted. Add trainer.callbacks+=distloss or DistLoss(). Without NeMo, call "
            "Objective.count, or give ForwardStep a model in train() mode. A mean of means needs micro-batches that "
            "have equal counts"
        )
        self._first = None  # for a program that catches the error
        check_values(torch.isclose(counts, first), rule, lambda: f"{first.tolist()} and {counts.tolist()}")
        self._first = first

    def end_step(self) -> None:
        self._first = None
