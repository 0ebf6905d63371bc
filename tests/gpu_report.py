"""``make gpu``: all that a machine with a GPU can show, in one Markdown report and within a time limit.

The checks run side by side. The benchmarks then run one at a time, the most important first, while time is left.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from nemo_distloss.cli.table import describe

PYTEST = "-m pytest -q --tb=short -p no:cacheprovider -W ignore"
CHECKS = {
    "The softmax kernels": f"{PYTEST} tests/kernels/test_kernels.py -k triton",
    "The experts' kernels": f"{PYTEST} tests/kernels/test_experts.py tests/moe/test_gpu_path.py -k not(cpu)",
    "What only a GPU shows": f"{PYTEST} tests/kernels/test_gpu.py",
    "Megatron models": f"{PYTEST} tests/megatron/test_gpu.py",
    "check": "-m nemo_distloss check",
    "check, TP 2 on one GPU": "-m nemo_distloss check --tp 2 --gloo",
    "check, CP and EP 2 on one GPU": "-m nemo_distloss check --cp 2 --ep 2 --gloo",
}
BENCHMARKS = (
    "linear_cross_entropy cross_entropy experts linear_cross_entropy_shard moe_128 policy_loss linear_token_log_probs "
    "zero_advantages support grpo_step linear_cross_entropy_32k linear_cross_entropy_2k linear_divergence "
    "sum_over_tokens exact_balance"
)
NEED_MEGATRON = ("Megatron models", "bench moe_128", "bench grpo_step", "bench exact_balance")
PEERS = ("liger-kernel", "cut-cross-entropy", "transformer-engine", "apex")
LONGEST_OUTPUT = 20000  # characters, from its end


class Result(NamedTuple):
    title: str
    verdict: str
    seconds: float = 0
    command: str = ""
    output: str = ""


def run(title, arguments, seconds):
    if title in NEED_MEGATRON and importlib.util.find_spec("megatron") is None:
        return Result(title, "not run: Megatron-Core is not installed")
    if seconds < 10:
        return Result(title, "not run: no time was left")
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([sys.executable, *arguments.split()], stdout=log, stderr=log, start_new_session=True)
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "stopped: no time was left"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        result = Result(title, verdict, time.monotonic() - start, f"python {arguments}", log.read()[-LONGEST_OUTPUT:])
    print(f"{title}: {verdict}", flush=True)
    return result


def versions():
    found = [f"Python {platform.python_version()}", f"CUDA {torch.version.cuda}"]
    for package in PEERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    return [*describe(torch.device("cuda")).splitlines(), ", ".join(found)]


def markdown(results):
    lines = ["# nemo-distloss on a GPU", "", *(f"- {line}" for line in versions()), ""]
    lines += ["| Part | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {result.title} | {result.verdict} | {result.seconds:.0f} |" for result in results]
    for result in results:
        if result.command:
            lines += ["", f"## {result.title}", "", f"`{result.command}`", "", "```text", result.output.strip(), "```"]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=8, help="of which the checks get at most half")
    parser.add_argument("--bench", default="--rounds 20", help="the benchmarks' options")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("make gpu needs a GPU, and torch sees none")
    seconds = 60 * options.minutes - 15  # the rest is for starting, and for the report
    start = time.monotonic()
    options.report.parent.mkdir(parents=True, exist_ok=True)

    def left(share):
        return start + share * seconds - time.monotonic()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda title: run(title, CHECKS[title], left(0.5)), CHECKS))
    for case in BENCHMARKS.split():
        options.report.write_text(markdown(results))
        results.append(run(f"bench {case}", f"-m nemo_distloss bench {options.bench} {case}", left(1)))
    options.report.write_text(markdown(results))
    print(f"The report is in {options.report}.")
    checks_are_whole = not any("no time" in result.verdict for result in results[: len(CHECKS)])
    return int(not checks_are_whole or any(result.verdict == "FAILED" for result in results))


if __name__ == "__main__":
    sys.exit(main())
