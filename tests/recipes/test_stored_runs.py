"""Runs that a release stored open, whole, in every later one. Never make these fixtures again: add new ones."""

import pydoc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from nemo.lightning import io

from nemo_distloss import stored
from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.compose import load
from tests.recipes.harness import assert_names_only_what_is_stored, assert_same_run, evaluate, lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = "model.num_layers=1 model.hidden_size=8 model.ffn_hidden_size=8 model.num_attention_heads=2"
RUNS = {"gpt": "text.txt", "moe": "text.txt", "bert": "text.txt", "embedding": "triplets.jsonl", "dpo": "pairs.jsonl"}
EXPORTED_AS = {
    "gpt": "LlamaForCausalLM",
    "moe": "MixtralForCausalLM",
    "bert": "BertForPreTraining",
    "embedding": "BertModel",
    "dpo": "LlamaForCausalLM",
}


@pytest.mark.parametrize(("recipe", "data"), RUNS.items())
def test_a_stored_run_goes_on_as_it_would_have(megatron_ranks, tmp_path, recipe, data):
    """Each was stopped after two steps. The file beside it has the metrics of four."""
    shutil.copytree(FIXTURES / recipe, tmp_path / "run")
    assert io.load_context(tmp_path / "run/checkpoints/step=1-last").model.config.hidden_size == 8
    rows = train(
        megatron_ranks,
        tmp_path / "run",
        f"recipe={recipe} {TINY} data.tokenizer=bytes data.path={FIXTURES / data} trainer.max_steps=4",
    )
    assert_same_run(rows, lines(FIXTURES / f"{recipe}-4-steps.jsonl"))
    assert rows[:2] == lines(FIXTURES / recipe / "metrics.jsonl")  # to the timings, so they did not run again
    assert_names_only_what_is_stored(tmp_path / "run/checkpoints/step=3-last")


NEW_RULES = "This release tokenises by other rules"


@pytest.mark.parametrize(("recipe", "data"), [("dpo", "marked-pairs.jsonl"), ("gpt", "text.csv")])
@pytest.mark.usefixtures("released_inputs")
def test_a_stored_run_keeps_its_rate_and_its_rotary_base_on_todays_tokens(megatron_ranks, tmp_path, recipe, data):
    """It is resumed twice, so that the record that we write is read too."""
    name = f"{recipe}-from-source"
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    overrides = f"recipe={recipe} model.source=tests/fixtures/source data.path=tests/fixtures/{data}"
    Tokenizer("tests/fixtures/source").tokenizer.save_pretrained(run / "tokenizer")
    assert evaluate(megatron_ranks, run)["val_loss"] > 0
    first, second = (train(megatron_ranks, run, f"{overrides} trainer.max_steps={n}", says=True) for n in (3, 4))
    assert (first.count(NEW_RULES), second.count(NEW_RULES)) == (1, 0)
    assert ("records are refused by this release" in first) == ("Computed the reference" in first) == (recipe == "dpo")
    rows = lines(run / "metrics.jsonl")
    assert rows[:2] == lines(FIXTURES / name / "metrics.jsonl")
    assert [(row["step"], row["lr"]) for row in rows] == [(step, 2e-3) for step in range(4)]

    changed = Path("tests/fixtures", data)
    changed.write_text(changed.read_text().replace("plum", "pear"))
    train(megatron_ranks, run, f"{overrides} trainer.max_steps=5", refused="the tokenised data differ")

    shutil.copy(FIXTURES / name / "run.json", tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.rope_theta, config.eos_token_id, hasattr(config, "rope_parameters")) == (10000, [2, 3], False)


def test_a_text_that_the_first_release_read_from_a_csv_file_stays_one_with_its_format(megatron_ranks, released_inputs):
    shutil.copytree(FIXTURES / "gpt-from-source", "run")
    overrides = "recipe=gpt model.source=tests/fixtures/source data.path=tests/fixtures/text.csv data.format=text"
    rows = train(megatron_ranks, "run", f"{overrides} trainer.max_steps=3")
    assert rows[2]["loss"] == pytest.approx(lines(FIXTURES / "gpt-from-source-4-steps.jsonl")[2]["loss"], 0.05)


COMMANDS = {
    "dpo-format-3": f"recipe=dpo {TINY} data.path=long-pairs.jsonl",
    "sft-format-3": "recipe=sft model.source=source data.path=chats",
    "moe-format-3": f"recipe=moe {TINY} data.path=text.txt data.seq_length=32",
    "embedding-format-3": f"recipe=embedding {TINY} data.tokenizer=bytes data.path=long-triplets.jsonl",
    "embedding-format-2": f"recipe=embedding {TINY} data.tokenizer=bytes data.path=long-triplets.jsonl",
}


@pytest.mark.parametrize(("name", "command"), COMMANDS.items(), ids=COMMANDS)
def test_a_stored_run_keeps_the_defaults_that_it_began_with(megatron_ranks, name, command):
    """A new run would have other lengths, splits, negatives or experts."""
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    assert load(recipes(), [*command.split(), f"out_dir={name}"]).trainer.max_steps == (
        50 if "embedding" in name else 100
    )
    validated = lines(f"{name}/validation.jsonl")[-1]["val_loss"]
    assert evaluate(megatron_ranks, name)["val_loss"] == pytest.approx(validated, 1e-4)
    for steps in (3, 4):
        rows = train(megatron_ranks, name, f"{command} trainer.max_steps={steps}", quick="trainer.warmup_steps=0")
    assert_same_run(rows, lines(f"{name}-4-steps.jsonl"))
    assert rows[:2] == lines(FIXTURES / name / "metrics.jsonl")
    assert main(["export", name, "out"]) == 0


def test_a_stored_run_refuses_another_file_and_always_takes_its_own_tokens(megatron_ranks):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    own = Path("long-pairs.jsonl").read_text()
    edited = own.replace('"chosen": "', '"chosen": "!')
    Path("other.jsonl").write_text(edited)

    def resumed(more, **expected):
        command = f"{COMMANDS['dpo-format-3']} {more}"
        return train(megatron_ranks, "dpo-format-3", command, quick="trainer.warmup_steps=0", **expected)

    resumed("data.path=other.jsonl", refused="the tokenised data differ")
    for steps, text in {3: edited, 4: own}.items():  # its record cannot tell an edited file from other rules
        Path("long-pairs.jsonl").write_text(text)
        assert NEW_RULES in resumed(f"trainer.max_steps={steps}", says=True)


def test_a_setting_that_the_release_did_not_record_still_stops_an_export(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "gpt", tmp_path / "run")
    Tokenizer().tokenizer.save_pretrained(run / "tokenizer")
    described = run / "checkpoints/step=1-last/context/model.yaml"
    described.write_text(described.read_text().replace("softmax_scale: null", "softmax_scale: 0.25"))
    assert main(["export", str(run), str(tmp_path / "out")]) == 1
    assert "has no softmax_scale=0.25" in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "architecture"), EXPORTED_AS.items())
def test_a_stored_run_exports(tmp_path, recipe, architecture):
    run = shutil.copytree(FIXTURES / recipe, tmp_path / "run")
    Tokenizer(encoder=recipe in ("bert", "embedding")).tokenizer.save_pretrained(run / "tokenizer")
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    model, report = getattr(transformers, architecture).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert model.config.architectures == [architecture]
    assert report.pop("missing_keys") == ["pooler.dense.bias", "pooler.dense.weight"] * (recipe == "embedding")
    assert not any(report.values())


# What else a checkpoint, or a NeMo-Run experiment, of the release can name.
OTHER_RELEASED_NAMES = (
    "cpu.layers.Attention cpu.layers.Norm cpu.lora.LoRA cpu.specs.gpt_block losses.bert.BertLoss "
    "losses.dpo.PreferenceLoss losses.masked_token.MaskedTokenLoss losses.retrieval.RankingLoss "
    "megatron.moe.MegatronMoe "
    "nemo.reductions.HardNegativeRankingLoss nemo.reductions.LossReduction recipes.runtime.folder.Resume "
    "recipes.runtime.folder.RunFolder recipes.runtime.folder.RunRecord"
)


def test_every_released_name_still_resolves():
    for name in OTHER_RELEASED_NAMES.split():
        assert pydoc.locate(f"nemo_distloss.{name}").__name__ == name.rpartition(".")[2]


def test_every_stored_name_is_known_by_that_name():
    for name in stored.HOMES:
        member = getattr(stored, name)
        assert (member.__module__, member.__qualname__) == ("nemo_distloss.stored", name)


@pytest.mark.slow
def test_a_program_that_imports_only_nemo_opens_a_stored_run():
    program = "import sys; from nemo.lightning import io; print(type(io.load_context(sys.argv[1]).model).__name__)"
    command = [sys.executable, "-c", program, FIXTURES / "embedding/checkpoints/step=1-last"]
    assert "EncoderModel" in subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
