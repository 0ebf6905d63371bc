import os
import subprocess
import sys

import pytest
import torch

import nemo_distloss as dl
from nemo_distloss.kernels.cpu.build import library_path

PROGRAM = """
import torch, nemo_distloss as dl
from nemo_distloss.kernels.backends import select
for _ in range(2):
    loss = dl.cross_entropy(torch.zeros(1, 5), torch.tensor([0]))
print(select(loss.device)[0], round(loss.item(), 5))
"""


def start(**environment):
    environment = {**os.environ, "DISTLOSS_BACKEND": "", **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-W", "always", "-c", PROGRAM], env=environment, text=True, **pipes)


def test_without_a_compiler_one_warning_says_why():
    automatic, forced = start(CXX="no-such-compiler"), start(CXX="no-such-compiler", DISTLOSS_BACKEND="cpu")
    out, errors = automatic.communicate()
    assert out == "torch 1.60944\n"
    assert errors.count("no C++ compiler named 'no-such-compiler'") == 1
    assert "DISTLOSS_BACKEND=cpu is not available" in forced.communicate()[1]


@pytest.mark.slow
def test_ranks_that_start_together_all_get_the_build(tmp_path):
    processes = [start(XDG_CACHE_HOME=str(tmp_path)) for _ in range(2)]
    assert [process.communicate()[0] for process in processes] == ["cpu 1.60944\n"] * 2
    assert len(list((tmp_path / "nemo_distloss").iterdir())) == 1


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the flag is x86's")
def test_another_instruction_set_gets_another_build(monkeypatch):
    ours = library_path()
    monkeypatch.setenv("CXX", "c++ -mno-sse4.2")
    assert library_path() != ours


def test_an_unknown_backend_is_refused(monkeypatch):
    monkeypatch.setenv("DISTLOSS_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"DISTLOSS_BACKEND must be one of .* got 'cuda'"):
        dl.cross_entropy(torch.zeros(1, 5), torch.tensor([0]))
