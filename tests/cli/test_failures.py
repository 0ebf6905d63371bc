"""The real command, killed at the worst moments."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from nemo_distloss.cli.main import main
from tests.recipes.harness import QUICK, SMALL, assert_same_run, lines, train
from tests.recipes.test_defaults import write_bin

RUN = "trainer.max_steps=40 trainer.checkpoint_interval=15"


def start(out_dir, layout):
    words = f"{SMALL} {QUICK} {RUN} {layout} trainer.accelerator=cpu out_dir={out_dir}".split()
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "nemo_distloss", "train", *words]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def steps_done(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0


def assert_all_gone(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.slow
def test_a_killed_run_resumes_as_if_nothing_had_happened(megatron_ranks, tmp_path):
    out, metrics = tmp_path / "run", tmp_path / "run/metrics.jsonl"
    launcher = start(out, "parallel.dp=2")
    wait_for(lambda: steps_done(out) > 17, launcher)
    family = launcher.children(recursive=True)
    launcher.children()[1].kill()  # one rank, during a step
    assert launcher.wait(20) == 1
    assert "rank 1 was killed by SIGKILL" in launcher.stderr.read()
    assert_all_gone(family)

    launcher = start(out, "")  # no lock was left behind
    wait_for((out / "checkpoints/step=29-last/weights").exists, launcher)
    family = launcher.children(recursive=True)
    launcher.kill()  # the launcher itself, during a checkpoint
    assert_all_gone(family)
    assert (out / "checkpoints/step=29-last-unfinished").exists()

    with metrics.open("a") as file:
        file.write('{"step": 30, "lo')
    assert_same_run(train(megatron_ranks, out, RUN), train(megatron_ranks, tmp_path / "whole", RUN), 1e-3)


@pytest.mark.slow
def test_an_interrupted_run_saves_its_step_and_says_so_by_its_status(megatron_ranks, tmp_path, capsys):
    out, longer = tmp_path / "run", "trainer.max_steps=45"
    launcher = start(out, f"{longer} parallel.dp=2")
    wait_for(lambda: steps_done(out) > 16, launcher)
    for process in [launcher, *launcher.children(recursive=True)]:  # as Slurm does, the checkpoint's helpers too
        process.terminate()
    assert launcher.wait(60) == 143, launcher.stderr.read()
    done = steps_done(out)
    assert [path.name for path in (out / "checkpoints").iterdir()] == [f"step={done - 1}-last"]

    launcher = start(out, f"{longer} parallel.tp=2")
    wait_for(lambda: steps_done(out) > done, launcher)
    launcher.children()[1].suspend()
    assert main(["train", f"out_dir={out}"]) == 1
    assert "another run is training there" in capsys.readouterr().err
    train(megatron_ranks, out, RUN, refused="another run is training there")
    launcher.children()[1].send_signal(signal.SIGINT)  # one rank, and not the first
    launcher.children()[1].resume()
    assert launcher.wait(60) == 130, launcher.stderr.read()
    assert (out / f"checkpoints/step={steps_done(out) - 1}-last").exists()

    first = lines(out / "metrics.jsonl")
    whole = train(megatron_ranks, tmp_path / "whole", f"{RUN} {longer}")
    rows = train(megatron_ranks, out, f"{RUN} {longer}")
    assert rows[: len(first)] == first
    assert_same_run(rows[:30], whole[:30], 1e-3)
    assert rows[-1]["loss"] == pytest.approx(whole[-1]["loss"], 1e-2)
    assert [row["step"] for row in lines(out / "validation.jsonl")] == list(range(14, 45, 15))

    command = [sys.executable, "-m", "nemo_distloss", "eval", out]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.stderr == ""
    assert json.loads(ended.stdout.splitlines()[-1])["val_loss"] == lines(out / "validation.jsonl")[-1]["val_loss"]


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(tmp_path):
    launcher = start(tmp_path, "trainer.max_steps=9999")
    wait_for(lambda: steps_done(tmp_path), launcher)
    family = launcher.children(recursive=True)
    launcher.children()[0].suspend()  # as if it hung in a collective
    launcher.send_signal(signal.SIGINT)
    with pytest.raises(psutil.TimeoutExpired):
        launcher.wait(1)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(20) == 130
    assert_all_gone(family)


@pytest.mark.slow
def test_a_stopped_evaluation_says_so_by_its_status(megatron_ranks, tmp_path):
    train(megatron_ranks, tmp_path, "recipe=embedding")
    pairs = (json.dumps({"query": f"what is {n}?", "positive": f"it is {n}"}) for n in range(5000))
    (tmp_path / "many.jsonl").write_text("\n".join(pairs))
    command = [sys.executable, "-m", "nemo_distloss", "eval", tmp_path, f"data.path={tmp_path}/many.jsonl"]
    launcher = subprocess.Popen([*command, "data.max_validation_samples=5000"], stdout=subprocess.PIPE, text=True)
    assert any("samples to score" in line for line in launcher.stdout)
    time.sleep(3)  # into the validation, where Lightning would answer with a status of 0
    launcher.terminate()
    assert launcher.wait(20) == 143


def test_help_shows_the_recipes_and_presets_without_a_warning():
    shown = subprocess.run([sys.executable, "-m", "nemo_distloss", "train", "--help"], capture_output=True, text=True)
    assert shown.stderr == ""
    assert all(word in shown.stdout for word in ("recipe=embedding", "moe_dropless", "nemo-distloss train recipe=sft"))


@pytest.mark.slow
def test_export_starts_without_a_warning(megatron_ranks, tmp_path):
    train(megatron_ranks, tmp_path / "run")
    command = [sys.executable, "-m", "nemo_distloss", "export", tmp_path / "run", tmp_path / "out"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.slow
def test_a_rank_of_torchrun_keeps_import_warnings_to_its_log(tmp_path):
    words = f"{SMALL} {QUICK} trainer.max_steps=1 trainer.accelerator=cpu out_dir={tmp_path}".split()
    torchrun = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-m", *torchrun, "-m", "nemo_distloss", "train", *words]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert "[NeMo W" not in ended.stdout + ended.stderr
    assert "[NeMo W" in (tmp_path / "logs/rank-0.log").read_text()


def test_a_bad_config_starts_nothing(tmp_path, capsys):
    assert main(["train", "parallel.tp=3", f"out_dir={tmp_path}/run"]) == 1
    assert "parallel.tp" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


WITH_A_WORKER = """
import sys, fiddle
from nemo_distloss.recipes.factories import distloss_gpt
recipe = distloss_gpt(overrides=sys.argv[1])
recipe.data.num_workers = 1
fiddle.build(recipe)()
"""


@pytest.mark.slow
def test_a_signal_to_the_loaders_workers_too_ends_in_a_checkpoint():
    write_bin("corpus", torch.randint(256, (100, 50)))
    Path("train.py").write_text(f"if __name__ == '__main__':{textwrap.indent(WITH_A_WORKER, '    ')}")
    overrides = f"{SMALL} {QUICK} trainer.max_steps=9999 data.path=corpus.bin data.tokenizer=bytes out_dir=run"
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "train.py", overrides]
    rank = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: steps_done(Path("run")) > 1, rank)
    family = rank.children(recursive=True)
    assert family
    for process in [*family, rank]:
        process.terminate()
    assert rank.wait(90) == 143, rank.stderr.read()
    assert Path(f"run/checkpoints/step={steps_done(Path('run')) - 1}-last").exists()
    assert_all_gone(family)


@contextmanager
def no_room_past(size):
    """A longer file fails as it does on a full disk, if with another number. Python ignores the signal."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
def test_a_full_disk_is_named_and_damages_nothing(megatron_ranks, capsys):
    train(megatron_ranks, "run")
    tokenizer = {path: path.read_bytes() for path in Path("run/tokenizer").iterdir()}
    resume = f"train {SMALL} {QUICK} trainer.max_steps=4 out_dir=run".split()
    Path("empty").mkdir()
    # The first fails at the tokenizer, and the second at the checkpoint.
    failing = [(resume, 4000), (resume, 100_000), (["export", "run", "out"], 4000), (["export", "run", "empty"], 4000)]
    for command, size in failing:
        with no_room_past(size):
            status = main(command)
        assert status == 1
        assert re.fullmatch(r"error: the disk is full, .*\n", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in Path("run/tokenizer").iterdir()} == tokenizer
    assert sorted(path.name for path in Path().iterdir()) == ["empty", "run"]
    assert main(["export", "run", "out"]) == main(["export", "run", "empty"]) == 0
    assert sorted(os.listdir("out")) == sorted(os.listdir("empty"))


@pytest.mark.parametrize("name", ["_check_trainer", "check_fused"])
def test_a_bug_keeps_its_traceback_though_it_is_a_value_error(monkeypatch, name):
    monkeypatch.setattr(f"nemo_distloss.runs.config.validate.{name}", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match=r"^invalid literal"):
        main(["train", "--print-config"])
