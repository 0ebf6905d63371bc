"""Counts what the null driver is asked to do, by operator and by the line that asked."""

import ctypes
import traceback
from contextlib import ExitStack
from itertools import takewhile
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.costs import size_in_memory, tensors_in
from tests.null_gpu.values import Values, name_of

GEMMS = ("mm", "addmm", "addmm_", "wide_matmul_")


class Event(NamedTuple):
    """One operator, or the wait for a collective."""

    name: str
    place: str  # the innermost line of ours or Megatron's
    launches: int = 0  # kernels, copies and collectives
    syncs: int = 0
    misaligned_gemms: int = 0
    flops: int = 0  # of a GEMM
    moved: int = 0  # the bytes that any other operator reads and writes
    sent: int = 0  # the bytes of a collective's larger side


def _counters():
    driver = ctypes.CDLL("libcuda.so.1")
    return [ctypes.c_long.in_dll(driver, f"null_{name}").value for name in ("launches", "syncs", "misaligned_gemms")]


def _place():
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals["__name__"]
        if module.startswith(("nemo_distloss.", "megatron.")):
            return f"{module}:{line}"
    return ""


def _moved(name, inputs, outputs):
    if name.startswith(("new_", "fill_", "zero_", "copy_")):
        inputs, outputs = inputs[1:], outputs or inputs[:1]
    elif name.startswith("index"):  # which touches only the rows that it names
        inputs = outputs = inputs[-1:] if name.endswith("_") else outputs
    return sum(map(size_in_memory, inputs + (outputs or inputs[:1])))


class Counts(TorchDispatchMode):
    """Inside the block, only tensors as small as a batch's get values, so any size runs. It needs the fake group."""

    def __init__(self):
        super().__init__()
        self.events = []
        self._patches = ExitStack()

    def __enter__(self):
        def note_wait(*_):
            self.events.append(Event("wait", _place()))

        self._patches.enter_context(mock.patch.object(torch._C._distributed_c10d.FakeWork, "wait", note_wait))
        self._patches.enter_context(mock.patch.object(Values, "most_elements", 2**20))
        self._seen = _counters()
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def _since_last_event(self):
        before, self._seen = self._seen, _counters()
        return [now - then for now, then in zip(self._seen, before, strict=True)]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(outside := self._since_last_event()):
            self.events.append(Event("outside an operator", _place(), *outside))
        result = operator(*args, **(kwargs or {}))
        name, inputs, outputs = name_of(operator), tensors_in(args), tensors_in(result)
        counted = self._since_last_event()
        if operator.namespace == "c10d":
            self.events.append(Event(name, _place(), 1, sent=max((tensor.nbytes for tensor in inputs), default=0)))
        elif name in GEMMS and any(counted):
            left, right = inputs[-2:]
            self.events.append(Event(name, _place(), *counted, flops=2 * left.numel() * right.shape[1]))
        elif any(counted):
            self.events.append(Event(name, _place(), *counted, moved=_moved(name, inputs, outputs)))
        return result


def total(events, field):
    return sum(getattr(event, field) for event in events)


def exposed(events):
    """The collectives that are waited for before any GEMM has been launched."""

    def runs_behind_a_gemm(place):
        return total(takewhile(lambda event: event.name != "wait", events[place:]), "flops") > 0

    return [event for place, event in enumerate(events) if event.sent and not runs_behind_a_gemm(place)]
