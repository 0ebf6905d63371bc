import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_each_kernel_compiles_once_for_any_number_of_tokens_and_loads_16_bytes():
    pytest.importorskip("triton")
    command, environment = (
        [sys.executable, "-m", "tests.kernels.compile_triton"],
        {**os.environ, "TRITON_INTERPRET": "0"},
    )
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
    each = {"variants": [1] * 14, "wide_loads": [True] * 9, "asserts": True, "tensor_cores": True}
    assert json.loads(output.stdout) == {"sm_80": each, "sm_90": each, "sm_100": each}
