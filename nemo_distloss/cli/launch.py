"""Starts the ranks of a command on this machine, and ends them all as soon as one fails."""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from nemo_distloss import _console
from nemo_distloss.cli.main import USER_ERRORS
from nemo_distloss.distributed.loopback import loopback_interface


def is_a_rank() -> bool:
    """Whether torchrun or Slurm has already started one process for each rank."""
    return "LOCAL_RANK" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start(rank: int, ranks: int, port: int, job: Path) -> subprocess.Popen[bytes]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // ranks)), "GLOO_SOCKET_IFNAME": loopback_interface()}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment = defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}
    for name in ("SLURM_NTASKS", "SLURM_PROCID"):  # inside an allocation, these would hide the ranks from Lightning
        environment.pop(name, None)
    command = [sys.executable, "-W", "ignore::FutureWarning:torch.cuda", "-m", "nemo_distloss.cli.launch", str(job)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, start_new_session=True)


def launch(function: Any, arguments: dict[str, Any], ranks: int, logs: Path | None = None) -> Any:
    """Call ``function(**arguments)`` on each rank, and return what the first one returned.

    The ranks' own output goes to ``logs``; without that folder, its end is shown only if they fail.
    """
    with tempfile.TemporaryDirectory() as scratch:
        job, port = Path(scratch) / "job.json", _free_port()
        description = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
        job.write_text(json.dumps(description | {"logs": str(logs or scratch)}))
        processes = [_start(rank, ranks, port, job) for rank in range(ranks)]
        try:
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.05)
        finally:
            for process in processes:  # each leads a process group, which also holds its helpers
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if not any(codes):
            return json.loads(job.with_name("result.json").read_text())
        rank, code = next((rank, code) for rank, code in enumerate(codes) if code)
        error = job.with_name("error")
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
    _console.divert(log)
    try:
        result = getattr(importlib.import_module(job["module"]), job["function"])(**job["arguments"])
    except Exception as error:
        with log.open("a") as file:
            traceback.print_exc(file=file)
        message = str(error) if isinstance(error, USER_ERRORS) else f"rank {rank} failed\n{traceback.format_exc()}"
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
