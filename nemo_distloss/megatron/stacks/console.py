"""Corrects the console line of Megatron-LM and Megatron-Bridge, where a mean over all steps would be wrong.

Both loops add up each key over a ``log_interval`` in a dict, and print each total divided by the number of steps.
That is wrong for a maximum, a minimum, and a term that some steps lack. Neither loop shows that dict to a callback or
to the forward step. So a run that has such a term asks the garbage collector for it.
"""

import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nemo_distloss._console import warn

_STEPS = "advanced iterations"
_MOST_SEARCHES = 50  # the dict is found only after a step that was not skipped

Combine: TypeAlias = Callable[[list[float]], float]


@dataclass
class _Total:
    """Stands in the loop's dict for one key's total."""

    totals: dict[str, Any] = field(repr=False)
    combine: Combine
    steps: list[Tensor]

    def __add__(self, value: Tensor) -> "_Total":
        self.steps.append(value.reshape(()))
        return self

    def item(self) -> float:
        if not self.steps:
            return math.nan  # which the loops do not print
        return self.combine(torch.stack(self.steps).tolist()) * max(1, self.totals[_STEPS])


class Console:
    """The console of one training run."""

    def __init__(self) -> None:
        self.needs_correcting = False
        self._found: list[dict[str, Any]] = []  # an earlier run of this process may have left one too
        self._searches = 0
        self._is_first_step = True  # in which the dict is still empty

    def correct(self, combine: Mapping[str, Combine]) -> None:
        """Call it once in each step, with the way in which each key's values are combined over steps."""
        may_search = not self._is_first_step and self._searches < _MOST_SEARCHES
        self._is_first_step = False
        if self.needs_correcting and not self._found and may_search:
            self._searches += 1
            self._found = [each for each in gc.get_objects() if type(each) is dict and _STEPS in each]
            if not self._found and self._searches == _MOST_SEARCHES:
                warn("This loop's console averages maxima and absent terms over its steps. Its dashboards are right.")
        for totals in self._found:
            for key in combine:
                if not isinstance(total := totals.get(key), _Total):  # the loop puts in a 0 after each line
                    so_far = [] if total is None else [total.sum() / totals[_STEPS] for _ in range(totals[_STEPS])]
                    totals[key] = _Total(totals, combine[key], so_far)
