"""How common a score is, from a histogram stored as JSON."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

_NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
_BIN = re.compile(f"{_NUMBER}-{_NUMBER}")
_SLACK = 1e-9  # of a bin's width: 0.30000000000000004 is the edge 0.3


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"the histogram's {name!r} must be a number that is not negative, got {value!r}")
    return value


def _without_repeats(entries: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """By keys in lower case. ``json`` and ``dict`` would keep the last of two."""
    found: dict[str, Any] = {}
    for spelling, value in entries:
        key = spelling.strip().lower()
        if key in found and (_BIN.fullmatch(key) or found[key] != value):
            raise ValueError(f"the histogram has {key!r} twice")
        found[key] = value
    return found


class ScoreHistogram:
    """The share of samples in a score's bin, and 0 outside every bin.

    Args:
        histogram: ``bin_width``, ``total_num``, and counts under keys such as ``"0.5-1.0"`` or
            ``"-1.0--0.5"``. A bin holds its lower edge and not its upper one. Keys without a digit are ignored.
    """

    def __init__(self, histogram: Mapping[str, Any]) -> None:
        if not isinstance(histogram, Mapping):
            raise TypeError(f"the histogram must be a JSON object, got a {type(histogram).__name__}")
        entries = _without_repeats(histogram.items())
        width, total = (_number(name, entries.get(name)) for name in ("bin_width", "total_num"))
        if not (width and total):
            raise ValueError(f"bin_width and total_num must be positive, got {width} and {total}")
        bins = []
        for key, count in entries.items():
            if match := _BIN.fullmatch(key):
                low, high = map(float, match.groups())
                if not math.isclose(high - low, width, rel_tol=1e-6):
                    raise ValueError(f"the bin {key!r} is not bin_width = {width} wide")
                bins.append((low, high, _number(key, count) / total))
            elif re.match(r"\W*\d", key):
                raise ValueError(f"the histogram's key {key!r} is not a bin such as '0.5-1.0'")
        bins.sort()
        for (low, high, _), (next_low, next_high, _) in pairwise(bins):
            if next_low < high - _SLACK * width:
                same = ": they are the same interval" * (next_low <= low + _SLACK * width)
                raise ValueError(f"the bins {low}-{high} and {next_low}-{next_high} overlap{same}")
        if sum(share for *_, share in bins) > 1 + 1e-9:
            raise ValueError(f"the histogram's counts add up to more than total_num = {total}")
        self._slack = _SLACK * width
        self._bins = torch.tensor([(-math.inf, -math.inf, 0), *bins], dtype=torch.float64)

    @classmethod
    def from_json(cls, path: str | PathLike[str]) -> "ScoreHistogram":
        try:
            return cls(json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None

    @overload
    def __call__(self, score: Tensor) -> Tensor: ...
    @overload
    def __call__(self, score: float) -> float: ...
    def __call__(self, score: Tensor | float) -> Tensor | float:
        if not isinstance(score, Tensor):
            return self(torch.tensor(score, dtype=torch.float64 if isinstance(score, float) else None)).item()
        score = score if score.is_floating_point() else score.double()
        lows, highs, shares = self._bins.to(score.device).T
        # The edges are rounded as the scores were, so that 0.7 in fp32 is still the edge 0.7.
        lows, highs = (edges.to(score.dtype).double() - self._slack for edges in (lows, highs))
        index = torch.searchsorted(lows.contiguous(), score.double().contiguous(), right=True) - 1
        found = torch.where(score.double() < highs[index], shares[index], 0)
        return found.to(torch.promote_types(score.dtype, torch.float32))
