"""Each recipe trains, saves and resumes on NeMo's GPU branch. A start takes half a minute, so CI has none."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("nemo")

SMALL = (
    "model.num_layers=2 model.hidden_size=32 model.ffn_hidden_size=32 data.seq_length=96 data.micro_batch_size=2 "
    "data.global_batch_size=4 data.max_validation_samples=4 trainer.warmup_steps=0 trainer.min_lr=null trainer.lr=0.01"
)


def train(keys, folder, steps):
    command = [sys.executable, "-m", "nemo_distloss", "train", *f"{keys} {SMALL}".split()]
    subprocess.run([*command, f"out_dir={folder}", f"trainer.max_steps={steps}"], check=True)
    return [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "keys",
    [
        *(f"recipe={name}" for name in ("gpt", "moe", "bert", "embedding", "sft", "dpo")),
        "recipe=sft data.packed=true parallel.cp=2",
        "recipe=gpt trainer=large",
        "recipe=moe trainer=large parallel.dp=2 parallel.ep=2",
    ],
)
def test_resuming_in_bf16_gives_the_uninterrupted_run(keys):
    expected = train(keys, "whole", 5)
    train(keys, "parts", 2)
    assert train(keys, "parts", 5) == pytest.approx(expected, 1e-5)
    assert json.loads(Path("parts/run.json").read_text())["trainer"]["bf16"]
