"""The package as it is installed, and what it does where NeMo is missing or too new."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from nemo_distloss._environment import require_nemo

ROOT = Path(__file__).parents[1]


def left_out(folder, names):
    """Not ``nemo_distloss/runs``, which is source."""
    return (
        shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")(folder, names)
        if Path(folder) == ROOT
        else {"__pycache__"}
    )


@pytest.mark.slow
def test_the_wheel_trains_under_nemo_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=left_out)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"nemo_distloss"}
    (tmp_path / "run.yaml").write_text("data: {seq_length: 32}\nout_dir: run\n")
    factory = 'distloss_gpt(config="run.yaml", overrides="model.num_layers=1 data.validation_fraction=0")'
    command = [
        Path(sys.executable).with_name("nemo"),
        "llm",
        "pretrain",
        "--factory",
        factory,
        "trainer.max_steps=12",
        "--direct",
        "-y",
    ]
    with (site / "nemo_distloss/recipes/factories.py").open("a") as file:  # to tell the wheel's from the checkout's
        file.write("__import__('pathlib').Path('imported').write_text(__file__)\n")
    environment = {**os.environ, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "in 12 steps" in output
    assert "Kernel: C++" in output
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 12
    assert losses[-1] < losses[0] - 0.3
    assert (tmp_path / "imported").read_text() == str(site / "nemo_distloss/recipes/factories.py")


def test_importing_the_core_loads_nothing_else_and_changes_nothing():
    program = """
import sys, torch
before = torch.cuda.current_device
import nemo_distloss, nemo_distloss.cpu, nemo_distloss.losses, nemo_distloss.moe, nemo_distloss.rl
import nemo_distloss.cli.check, nemo_distloss.cli.bench.head
assert not {"megatron", "nemo", "lightning", "transformers", "hydra"} & set(sys.modules)
assert torch.cuda.current_device is before
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_cores_tests_need_torch_alone():
    program = """
import sys, pytest
sys.modules.update(dict.fromkeys(["megatron", "nemo", "lightning", "transformers"]))
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""
    folders = [ROOT / "tests" / name for name in ("kernels", "vocab", "losses", "moe", "rl")]
    assert subprocess.run([sys.executable, "-c", program, *folders]).returncode == 0


@pytest.mark.parametrize(
    ("version", "message"), [(None, r"not installed.*pip install '\.\[nemo\]'"), ("3.0.0", "no llm collection")]
)
def test_a_nemo_name_says_what_is_wrong(monkeypatch, version, message):
    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(importlib.metadata, "version", installed)
    with pytest.raises(ImportError, match=message):
        require_nemo()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--help", "recipe=embedding"),
        ("train --help", "Pretrain a GPT"),
        ("train trainer.learning_rate=1", "the nearest is trainer.lr"),
        ("train recipe=dpo loss.betta=1", "the nearest is loss.beta"),
        ("show parallel.tensor_model_parallel_size=2", "the nearest is parallel.tp"),
    ],
)
def test_help_and_a_mistyped_key_do_not_wait_for_torch(words, said):
    program = "import sys; sys.modules['torch'] = None; from nemo_distloss.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", program, *words.split()], capture_output=True, text=True)
    assert said in result.stdout + result.stderr


def test_a_name_may_first_be_used_inside_torch_compile():
    program = """
import nemo_distloss as dl, torch
loss = torch.compile(lambda x, y: dl.cross_entropy(x, y), backend="aot_eager", fullgraph=True)
assert torch.allclose(loss(torch.zeros(2, 4), torch.zeros(2).long()), torch.tensor(4.0).log())
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
