"""Compiles the CPU kernels on first use, once for each processor and compiler."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from nemo_distloss._environment import cache_folder

_NAMES = ("softmax.cpp", "divergence.cpp", "gathered.cpp", "swiglu.cpp", "rows.cpp", "simd.h")
_SOURCES = [Path(__file__).with_name(name) for name in _NAMES]
_FLAGS = ["-O3", "-std=c++17", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC"]


class BuildError(RuntimeError):
    """The C++ kernel could not be compiled or loaded."""


def _compile(*arguments: str) -> bytes:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *arguments]
    try:
        return subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL).stdout
    except FileNotFoundError:
        raise BuildError(f"there is no C++ compiler named {command[0]!r} (install g++, or set CXX)") from None
    except subprocess.CalledProcessError as error:
        raise BuildError(f"{command[0]} failed: {error.stderr.decode(errors='replace')[-500:]}") from None


def _macros() -> list[bytes]:
    return sorted(_compile("-dM", "-E", "-x", "c++", "-").splitlines())


def _tuning() -> list[str]:
    """GCC interleaves independent vector chains only on request, and that takes a quarter off the time."""
    return [] if b"#define __clang__ 1" in _macros() else ["-fschedule-insns", "-fsched-pressure"]


def library_path() -> Path:
    """Where this machine's build belongs.

    The compiler's predefined macros name its version and every instruction set that ``-march=native``
    turns on, so nodes that share a home directory never load each other's code.
    """
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    digest.update(b"".join(_macros()))
    for source in _SOURCES:
        digest.update(source.read_bytes())
    return cache_folder() / f"kernels-{digest.hexdigest()[:20]}.so"


@cache
def load_library() -> ctypes.CDLL:
    try:
        path = library_path()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # Ranks may all build at once: each renames a whole file into place, so no lock can go stale.
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                built = Path(folder) / path.name
                units = [str(source) for source in _SOURCES if source.suffix == ".cpp"]
                _compile(*_tuning(), "-shared", *units, "-o", str(built))
                if not path.exists():
                    built.replace(path)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"{error} (XDG_CACHE_HOME sets where the build is kept)") from None
