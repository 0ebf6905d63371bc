"""Starts the ranks of a command on this machine, passes a signal on to them, and ends them all if one fails."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nemo_distloss import _console
from nemo_distloss._errors import one_line
from nemo_distloss.distributed.loopback import loopback_interface, reserved_port

if TYPE_CHECKING:
    from nemo_distloss.runs.config.schema import Config

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SAVED_AND_STOPPED = [128 + number for number in _SIGNALS]


def is_a_rank() -> bool:
    """Whether torchrun or Slurm has already started one process for each rank."""
    return "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def own_rank() -> int:
    """Of a process that ``is_a_rank``."""
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")))


def import_nemo(log: Path) -> None:
    with _console.diverted(log):
        importlib.import_module("nemo_distloss.recipes.factories")


def check_this_machine(config: "Config") -> None:
    """That it can hold all ranks of a run."""
    from nemo_distloss.runs.config.layout import world_size

    ranks = world_size(config)
    gpus = torch.cuda.device_count()
    accelerator = config.trainer.accelerator
    if config.trainer.nodes > 1:
        raise ValueError("with trainer.nodes above 1, start this command on every node through torchrun or Slurm")
    if (accelerator == "gpu" or (accelerator == "auto" and gpus)) and gpus < ranks:
        raise ValueError(
            f"the layout needs {ranks} GPUs, and there are {gpus}. To try it on the CPU, set trainer.accelerator=cpu "
            "and CUDA_VISIBLE_DEVICES to nothing."
        )


def _start(rank: int, ranks: int, port: int, job: Path, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // ranks)), "GLOO_SOCKET_IFNAME": loopback_interface()}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment = defaults | dict(os.environ) | dict(variables) | {name: str(value) for name, value in place.items()}
    for name in ("SLURM_NTASKS", "SLURM_PROCID"):  # inside an allocation, these would hide the ranks from Lightning
        environment.pop(name, None)
    command = [sys.executable, "-m", "nemo_distloss.cli.launch", str(job)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


@contextlib.contextmanager
def _passing_signals_on(processes: list[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    """The ranks get SIGTERM, at which a run stops at a checkpoint. Ctrl-C after that raises."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        for process in processes:
            process.terminate()

    before = [signal.signal(number, pass_on) for number in _SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)


def _wait(processes: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Until all have ended, or one has failed."""
    while True:
        codes = [process.poll() for process in processes]
        if None not in codes or any(code and code not in _SAVED_AND_STOPPED for code in codes):
            return codes
        time.sleep(0.05)


def launch(
    function: Any,
    arguments: dict[str, Any],
    ranks: int,
    logs: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> Any:
    """Call ``function(**arguments)`` on each rank, and return what the first one returned.

    The ranks' own output goes to ``logs``; without that folder, its end is shown only if they fail.
    If they are interrupted, this exits with 128 plus the signal's number.
    """
    with tempfile.TemporaryDirectory() as scratch, reserved_port() as holder:
        job = Path(scratch) / "job.json"
        port = holder.getsockname()[1]
        description = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
        job.write_text(json.dumps(description | {"logs": str(logs or scratch)}))
        processes = [_start(rank, ranks, port, job, variables or {}) for rank in range(ranks)]
        try:
            with _passing_signals_on(processes) as received:
                codes = _wait(processes)
        finally:
            for process in processes:  # each leads a process group, which also holds its helpers
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if not any(codes):
            return json.loads(job.with_name("result.json").read_text())
        rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
        error = job.with_name("error")
        if (received and -signal.SIGTERM in codes) or all(code in _SAVED_AND_STOPPED for code in codes):
            raise SystemExit(128 + received[0] if received else code)
        if code < 0 or not error.exists():
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            raise ChildProcessError(f"rank {rank} {how}" + (f"; see {logs}/rank-{rank}.log" if logs else ""))
        raise ChildProcessError(error.read_text())


def _follow_parent() -> None:
    """The pipe closes however the launcher ends, SIGKILL included."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _run_rank(job_file: Path) -> int:
    job, rank = json.loads(job_file.read_text()), int(os.environ["RANK"])
    log = Path(job["logs"]) / f"rank-{rank}.log"
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        _console.divert(log)
        result = getattr(importlib.import_module(job["module"]), job["function"])(**job["arguments"])
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except BaseException as error:  # torch's CheckpointException is no Exception
        with contextlib.suppress(OSError), log.open("a") as file:  # the disk may be full
            traceback.print_exc(file=file)
        message = one_line(error) or f"rank {rank} failed\n{traceback.format_exc()}"
        with contextlib.suppress(FileExistsError), job_file.with_name("error").open("x") as file:
            file.write(message)  # the first to fail is the cause, and the others' errors follow from it
        return 1
    if rank == 0:
        job_file.with_name("result.json").write_text(json.dumps(result))
    return 0


if __name__ == "__main__":
    status = _run_rank(Path(sys.argv[1]))
    _console.restore()
    os._exit(status)  # a failed rank could wait for its peers on the way out
