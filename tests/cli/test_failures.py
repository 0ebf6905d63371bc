"""The real command, killed at the worst moments."""

import subprocess
import sys
import time

import psutil

from nemo_distloss.cli.main import main
from tests.recipes.harness import QUICK, SMALL, assert_same_run, train

RUN = "trainer.max_steps=40 trainer.checkpoint_interval=15"


def start(out_dir, layout):
    words = f"{SMALL} {QUICK} {RUN} {layout} trainer.accelerator=cpu out_dir={out_dir}".split()
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "nemo_distloss", "train", *words]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_killed_run_resumes_as_if_nothing_had_happened(megatron_ranks, tmp_path):
    out, metrics = tmp_path / "run", tmp_path / "run/metrics.jsonl"
    launcher = start(out, "parallel.dp=2")
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 17, launcher)
    family = launcher.children(recursive=True)
    launcher.children()[1].kill()  # one rank, during a step
    assert launcher.wait(20) == 1
    assert "rank 1 was killed by SIGKILL" in launcher.stderr.read()
    assert_all_gone(family)

    launcher = start(out, "")
    wait_for((out / "checkpoints/step=29-last/weights").exists, launcher)
    family = launcher.children(recursive=True)
    launcher.kill()  # the launcher itself, during a checkpoint
    assert_all_gone(family)
    assert (out / "checkpoints/step=29-last-unfinished").exists()

    with metrics.open("a") as file:
        file.write('{"step": 30, "lo')
    assert_same_run(train(megatron_ranks, out, RUN), train(megatron_ranks, tmp_path / "whole", RUN), 1e-3)


def test_a_bad_config_starts_nothing(tmp_path, capsys):
    assert main(["train", "parallel.tp=3", f"out_dir={tmp_path}/run"]) == 1
    assert "parallel.tp" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
