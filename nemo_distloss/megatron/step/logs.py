"""Gives Megatron-LM and Megatron-Bridge reports that come out right in their logs.

Both loops add up each key's ``[sum, count]`` over a step's micro-batches and ranks. They take the keys from the step's
first micro-batch.
"""

from itertools import count
from statistics import fmean
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nemo_distloss.megatron.stacks.console import Combine, Console
from nemo_distloss.megatron.step.context import StepContext
from nemo_distloss.megatron.step.objective import Objective
from nemo_distloss.megatron.step.scaling import Report


def _key(term: str) -> str:
    return term.replace("_loss", " loss", 1)


class TrainingLog:
    """Takes the reports of counted steps, one micro-batch after another."""

    def __init__(self) -> None:
        self._console = Console()
        self._absent: set[str] = set()  # the terms that are only reported, and of which this step has nothing
        self._extremes: list[Report] = []  # of this step's micro-batches so far

    def add(self, objective: Objective, context: StepContext, index: int, report: Report, log_interval: int) -> Report:
        step = context.counts
        assert step is not None
        combine: dict[str, Combine] = dict.fromkeys(context.loss.maxima, max) | dict.fromkeys(context.loss.minima, min)
        extremes = {term: report[term] for term in combine if term in report}
        terms = sorted(report, key=lambda term: not context.weight(term))
        if index == 0:
            counts = zip(step.totals, torch.stack(list(step.totals.values())).tolist(), strict=True)  # a host sync
            self._absent = {term for term, count in counts if not count and not context.weight(term)}
            self._extremes = []
            self._console.needs_correcting |= bool(self._absent or (extremes and log_interval > 1))
            self._console.correct({_key(term): combine.get(term, fmean) for term in terms})
        self._extremes.append(extremes)
        # Every rank's last micro-batch reports the extremes of the whole step, and the others report nothing.
        if extremes and index == step.micro_batches - 1:
            report = report | objective.reduce(self._extremes)
        else:
            report = report | {term: torch.zeros_like(total) for term, total in extremes.items()}
        return {_key(term): report[term] for term in terms if term not in self._absent}


class _ValidationReport(dict[str, Tensor]):
    """Lists only some of its keys, and still gives the values of the others."""

    unlisted: Report

    def __missing__(self, key: str) -> Tensor:
        return self.unlisted[key]


class ValidationLog:
    """Validation prints a perplexity for every key, so it gets only losses, and only those that have any token."""

    def __init__(self) -> None:
        self._returned: WeakValueDictionary[int, _ValidationReport] = WeakValueDictionary()  # that the loop still has
        self._numbers = count()

    def add(self, objective: Objective, context: StepContext, report: Report) -> Report:
        extremes = (*context.loss.maxima, *context.loss.minima)
        trained = [term for term in report if context.weight(term)]
        others = {term: report[term] for term in report if "loss" in term and term not in (*trained, *extremes)}
        result = self._returned[next(self._numbers)] = _ValidationReport({_key(term): report[term] for term in trained})
        result.unlisted = {_key(term): total for term, total in others.items()}
        present = [_key(term) for term, total in (objective.reduce([others]) if others else {}).items() if total[1]]
        for earlier in self._returned.values():  # among them is the step's first
            earlier.update({key: earlier.unlisted[key] for key in present if key in earlier.unlisted})
        return result
