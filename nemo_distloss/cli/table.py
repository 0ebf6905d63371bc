"""Plain-text output that ``check`` and ``bench`` share."""

import importlib.metadata
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from nemo_distloss import __version__
from nemo_distloss.kernels.backends import select


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)


def describe(device: torch.device) -> str:
    versions = [f"nemo-distloss {__version__}", f"torch {torch.__version__}"]
    for package in ("triton", "megatron-core", "nemo-toolkit"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
        name = next((line.partition(": ")[2] for line in info if line.startswith("model name")), platform.machine())
        hardware = f"{name}, threads: {torch.get_num_threads()}"
    return f"{', '.join(versions)}\n{hardware}; kernel: {select(device)[0]}"
