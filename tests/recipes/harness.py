"""Runs whole recipes on the ranks that are kept alive between tests."""

import contextlib
import io
import json
import re
from pathlib import Path
from unittest import mock

import pytest

from nemo_distloss import _console, stored
from nemo_distloss.cli.eval import eval_rank
from nemo_distloss.cli.train import train_rank
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import load
from nemo_distloss.runs.config.evaluation import evaluated
from nemo_distloss.runs.config.layout import world_size
from tests.nemo.harness import hand_world_to_lightning

SMALL = "model.num_layers=2 model.hidden_size=32 model.ffn_hidden_size=32"
QUICK = (
    "data.seq_length=32 data.micro_batch_size=2 data.global_batch_size=8 data.max_validation_samples=11 "
    "trainer.max_steps=3 trainer.warmup_steps=0"
)


def _on_rank(command, arguments, refused):
    """Its result, or else what it said to the person."""
    hand_world_to_lightning()
    result = None
    expectation = contextlib.nullcontext() if refused is None else pytest.raises(ValueError, match=refused)
    with expectation, mock.patch.object(_console, "terminal", return_value=io.StringIO()) as terminal:
        try:
            result = command(*arguments)
        finally:
            _console.restore()
    return result or terminal().getvalue()


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def train(ranks, out_dir, overrides="", refused=None, says=False, quick=QUICK):
    """The run's metrics, or with `says` what it printed."""
    sizes = "" if "model.source" in overrides else SMALL
    overrides = [*f"{sizes} {quick} {overrides}".split(), f"out_dir={out_dir}"]
    printed = ranks(world_size(load(recipes(), overrides)), _on_rank, train_rank, (overrides, None), refused)[0]
    return printed if refused or says else lines(f"{out_dir}/metrics.jsonl")


def evaluate(ranks, run, overrides="", which=None, refused=None):
    subject = evaluated(recipes(), str(run), which, overrides.split())
    arguments = str(subject.checkpoint), overrides.split()
    return ranks(world_size(subject.config), _on_rank, eval_rank, arguments, refused)[0]


def assert_same_run(actual, expected, tolerance=1e-4):
    for key in ("step", "loss", "grad_norm"):
        assert [row[key] for row in actual] == pytest.approx([row[key] for row in expected], tolerance)


def assert_names_only_what_is_stored(checkpoint):
    context = Path(checkpoint) / "context"
    references = re.findall(r'"module": "(nemo_distloss[^"]*)",\s*"name": "([^"]*)"', (context / "io.json").read_text())
    named = {".".join(reference) for reference in references}
    named |= set(re.findall(r"nemo_distloss[.\w]*", (context / "model.yaml").read_text()))
    assert "nemo_distloss.stored.DistLoss" in named
    assert named <= {f"nemo_distloss.stored.{name}" for name in stored.HOMES}
    assert not any(b"nemo_distloss" in path.read_bytes() for path in Path(checkpoint).glob("weights/*"))
