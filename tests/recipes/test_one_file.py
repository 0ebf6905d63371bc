"""A new recipe, a new family and a new per-token loss each take one file: those in `new`, and the focal loss."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.dense import assert_near
from tests.recipes.harness import QUICK, lines
from tests.recipes.test_hub import tiny

PROGRAM = """
import sys
from nemo_distloss import recipes
from nemo_distloss.models import families
recipes.__path__.append(f"{sys.argv[4]}/recipes")
families.__path__.append(f"{sys.argv[4]}/families")

from nemo_distloss.recipes.factories import distloss_focal
from nemo_distloss.cli.main import main
import fiddle
overrides, run, out = sys.argv[1:4]
fiddle.build(distloss_focal(overrides=overrides))()
sys.exit(main(["export", run, out]))
"""


@pytest.mark.slow
def test_a_new_recipe_trains_a_new_family_on_a_new_loss(tmp_path):
    source, text = tiny(tmp_path / "source", "granite"), "thirty-two bytes of plain text.\n"
    (tmp_path / "text.txt").write_text(text * 8 + text[0])
    overrides = (
        f"{QUICK} model.source={tmp_path}/source data.path={tmp_path}/text.txt data.validation_fraction=0 "
        f"trainer.lr=1e-30 trainer.max_steps=1 loss.schedule=chunk out_dir={tmp_path}/run"
    )
    command = [
        sys.executable,
        "-c",
        PROGRAM,
        overrides,
        tmp_path / "run",
        tmp_path / "out",
        Path(__file__).with_name("new"),
    ]
    subprocess.run(command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, check=True)

    ids = torch.tensor([list((text + text[0]).encode())])
    log_probs = source(ids).logits[0, :-1].log_softmax(-1)[range(32), ids[0, 1:]]
    focal = -((1 - log_probs.exp()) ** 2 * log_probs).mean().item()
    assert lines(tmp_path / "run/metrics.jsonl")[0]["loss"] == pytest.approx(focal, 1e-5)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(exported) is transformers.GraniteForCausalLM
    assert_near(exported(ids).logits, source(ids).logits)
