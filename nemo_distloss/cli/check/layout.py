"""The ranks of a check, and how their errors are measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distloss._checks import check_count


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            check_count(f"--{name}", size)
        if self.dp * self.cp % self.ep:
            raise ValueError(f"--dp times --cp must be a multiple of --ep, got {self}")

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.cp * self.pp

    def __str__(self) -> str:
        return ", ".join(f"{name.upper()} {size}" for name, size in vars(self).items() if size > 1) or "One rank"


class Row(NamedTuple):
    name: str
    value: float
    gradient: float
    limit: float


def error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    ours, plain = (torch.cat([x.detach().double().flatten().cpu() for x in side]) for side in (actual, expected))
    return ((ours - plain).norm() / plain.norm().clamp(min=1e-30)).item()
