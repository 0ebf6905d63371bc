"""Times contenders in turn within one process, and measures their memory in a round that is not timed."""

import ctypes
import gc
import re
import statistics
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MIB = 2**20
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_MAX = -4
Contender = Callable[[], Sequence[Tensor]]  # runs forward and backward, and returns the result and the gradients


@dataclass
class Case:
    title: str
    contenders: dict[str, Contender]  # the first is ours, with which the others must agree
    floors: dict[str, Callable[[], object]] = field(default_factory=dict)
    gradients: Sequence[Tensor] = ()  # the inputs whose gradients any contender must hold
    tolerance: float = 1e-3
    prepare: Callable[[], object] = lambda: None  # before each run, for contenders that overwrite their input
    timed: bool = True

    @property
    def runs(self) -> dict[str, Callable[[], object]]:
        return {**self.contenders, **self.floors}


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> Contender:
    def run() -> Sequence[Tensor]:
        loss = function(*inputs)
        return loss.detach(), *torch.autograd.grad(loss, inputs)

    return run


def _resident(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@contextmanager
def peak_memory(device: torch.device) -> Iterator[list[float]]:
    """Afterwards, the list holds the block's peak above what was in use before it, in MiB."""
    result: list[float] = []
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield result
        result.append((torch.cuda.max_memory_allocated() - before) / MIB)
    else:
        ctypes.CDLL(None).malloc_trim(0)  # otherwise heap that is merely reused would hide the peak
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS")
        yield result
        result.append((_resident("VmHWM") - before) / MIB)


def reuse_freed_memory() -> None:
    """From now on malloc keeps what is freed, as a GPU's allocator does. Otherwise page faults would be timed.

    Measure memory first: a heap that is never given back fragments, and so overstates the peak.
    """
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)  # never


def _milliseconds(run: Callable[[], object], device: torch.device) -> float:
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()
    if device.type == "cuda":
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        run()
        end.record()
        end.synchronize()
        return begin.elapsed_time(end)
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e3


def _results(case: Case, name: str) -> list[Tensor]:
    case.prepare()
    return [result.detach().float().clone() for result in case.contenders[name]()]


def _drop_failing_contenders(case: Case) -> list[str]:
    """Leave out each that raises or disagrees with the first, and say why. This also warms them all up."""
    first, *others = case.contenders
    expected = _results(case, first)
    problems = {}
    for name in others:
        try:
            pairs = zip(_results(case, name), expected, strict=False)
            errors = [(actual.view_as(wanted) - wanted).norm() / wanted.norm() for actual, wanted in pairs]
        except Exception as error:  # a peer's release may not fit this torch or this GPU
            problems[name] = f"{name} raised {textwrap.shorten(repr(error), 200)}"
            continue
        if not (worst := torch.stack(errors).max().item()) <= case.tolerance:
            problems[name] = f"{name} disagrees with {first}, by a relative {worst:.1e}"
    if dist.is_initialized() and dist.get_world_size() > 1 and problems:  # the other ranks would still run it
        raise ValueError(f"{case.title}: {'; '.join(problems.values())}")
    case.contenders = {name: run for name, run in case.contenders.items() if name not in problems}
    return list(problems.values())


def _median_times(case: Case, rounds: int, device: torch.device) -> dict[str, float]:
    reuse_freed_memory()
    times: dict[str, list[float]] = {name: [] for name in case.runs}
    for _ in range(1 + rounds):
        for name, run in case.runs.items():
            case.prepare()
            times[name].append(_milliseconds(run, device))
    return {name: statistics.median(values[1:]) for name, values in times.items()}  # the first round grows the heap


def measure(case: Case, rounds: int, device: torch.device) -> dict[str, Any]:
    problems = _drop_failing_contenders(case) if case.timed else []
    times = {}
    peaks = {}
    for name, run in case.runs.items():
        case.prepare()
        with peak_memory(device) as peak:
            times[name] = _milliseconds(run, device)
        peaks[name] = peak[0]
    if case.timed:
        times = _median_times(case, rounds, device)
    rows = [{"name": name, "ms": times[name], "mib": peaks[name], "floor": name in case.floors} for name in case.runs]
    gradients = sum(x.nbytes for x in case.gradients) / MIB
    return {"title": case.title, "rows": rows, "gradients": gradients, "problems": problems}
