"""Gives Megatron-LM and Megatron-Bridge reports that come out right in their logs.

Both loops add up each key's ``[sum, count]`` over a step's micro-batches and ranks, taking the keys from the first
micro-batch. Their consoles then add up the steps, and divide by the number of steps since the last line.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from nemo_distloss.megatron.objective import Objective, Report


def _key(term: str) -> str:
    return term.replace("_loss", " loss", 1)


@dataclass
class _ConsoleTotal:
    """Stands for a key's total in the loop's dict, so that a step without the key does not count as a 0."""

    totals: dict[str, Any] = field(repr=False)
    combine: Callable[[list[float]], float]
    steps: list[Tensor] = field(default_factory=list)

    def __add__(self, value: Tensor) -> "_ConsoleTotal":
        self.steps.append(value)
        return self

    def item(self) -> float:
        if not self.steps:
            return math.nan  # which the loops do not print
        return self.combine(torch.stack(self.steps).tolist()) * max(1, self.totals["advanced iterations"])


class StepLog:
    """The reports of one step. A program's own loop gets them as they are."""

    def add(self, report: Report) -> Report:
        return report


class TrainingLog(StepLog):
    """For a step that has been counted. ``console`` is the dict in which the loop adds up its steps."""

    def __init__(self, objective: Objective, micro_batches: int, console: dict[str, Any]) -> None:
        self._objective = objective
        self._micro_batches = micro_batches
        self._console = console
        self._absent = objective.absent_terms()
        self._extremes = dict.fromkeys(objective.loss.maxima, max) | dict.fromkeys(objective.loss.minima, min)
        self._reports: list[Report] = []

    def add(self, report: Report) -> Report:
        terms = sorted(report, key=lambda term: not self._objective.weight(term))
        for term in terms:
            if not isinstance(self._console.get(_key(term)), _ConsoleTotal):  # the loop puts in a 0 after each line
                self._console[_key(term)] = _ConsoleTotal(self._console, self._extremes.get(term, fmean))
        report = report | self._extremes_so_far(report)
        return {_key(term): report[term] for term in terms if term not in self._absent}

    def _extremes_so_far(self, report: Report) -> Report:
        """Every rank's last micro-batch reports those of the whole step, and the others report nothing."""
        extremes = {term: report[term] for term in self._extremes if term in report}
        self._reports.append(extremes)
        if extremes and len(self._reports) == self._micro_batches:
            return self._objective.reduce(self._reports)
        return {term: torch.zeros_like(total) for term, total in extremes.items()}


class ValidationLog(StepLog):
    """Validation prints a perplexity for every key, so it gets only losses, and only those that have any token."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._reports: list[Report] = []
        self._first: Report = {}

    def add(self, report: Report) -> Report:
        loss = self._objective.loss
        trained = [term for term in report if self._objective.weight(term)]
        others = [term for term in report if "loss" in term and term not in (*trained, *loss.maxima, *loss.minima)]
        self._reports.append({_key(term): report[term] for term in (*trained, *others)})
        totals = self._objective.reduce([{term: report[term] for term in others}]) if others else {}
        for term in (*trained, *(term for term in others if totals[term][1])):
            self._first[_key(term)] = self._reports[0][_key(term)]  # it may have been returned already
        return self._reports[-1] if len(self._reports) > 1 else self._first
