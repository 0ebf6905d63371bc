"""``python -m tests.null_gpu ARGUMENTS`` runs ``python ARGUMENTS``, and every process it starts, on the null driver."""

import os
import sys
from pathlib import Path

from tests.null_gpu.build import build

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

folder = build(ROOT / "build/null-gpu")
paths = [HERE / "startup", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
variables = {
    "LD_PRELOAD": folder / "libcuda.so.1",
    "PYTHONPATH": os.pathsep.join(map(str, paths)),
    "TRITON_LIBCUDA_PATH": folder,
    "NULL_DRIVER": folder,
    "OMP_NUM_THREADS": 1,
}
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
os.environ.update({name: str(value) for name, value in variables.items()})
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
