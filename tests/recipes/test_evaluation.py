"""`eval` gives what the run's own validation gave, at any layout, and changes nothing."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from nemo_distloss.cli.main import main
from nemo_distloss.data.module import Tokenizer
from nemo_distloss.recipes import recipes
from nemo_distloss.runs.config.evaluation import evaluated
from tests.recipes.harness import evaluate, lines, train
from tests.recipes.test_stored_runs import RUNS, TINY

FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(folder):
    """But for the log that NeMo keeps open in a process that has trained there."""
    paths = set(folder.rglob("*")) - {folder / "nemo_error_log.txt", folder / "lightning_logs.txt"}
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def assert_as_validated(result, run):
    expected = lines(run / "validation.jsonl")[-1]
    assert {name: result[name] for name in expected} == pytest.approx(expected, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ("recipe=gpt loss.label_smoothing=0.1", "parallel.tp=2 parallel.pp=2 data.micro_batch_size=3"),
        ("recipe=moe model=moe_dropless", "parallel.dp=2 parallel.ep=2"),
        ("recipe=bert data.mask_probability=0.3 loss.add_sop_loss=false", "parallel.cp=2"),
        ("recipe=embedding loss=hard_negative loss.num_hard_negatives=2", "parallel.dp=2"),
        ("recipe=sft data.seq_length=96 model.lora.rank=2", "parallel.tp=2 data.packed=true"),
        ("recipe=dpo loss.beta=0.5", "parallel.pp=2"),
    ],
    ids=["gpt", "moe", "bert", "embedding", "sft", "dpo"],
)
def test_the_held_out_data_at_another_layout(megatron_ranks, tmp_path, recipe, layout):
    train(megatron_ranks, tmp_path, recipe)
    before = contents(tmp_path)
    result = evaluate(megatron_ranks, tmp_path, layout)
    assert_as_validated(result, tmp_path)
    assert contents(tmp_path) == before
    if "embedding" in recipe:
        assert result["recall@10"] == json.loads((tmp_path / "recall.json").read_text())["after"]["recall@10"]


@pytest.mark.parametrize("recipe", ["embedding", "moe"])
@pytest.mark.slow
def test_a_loss_that_couples_examples_on_fewer_ranks(megatron_ranks, tmp_path, recipe):
    train(megatron_ranks, tmp_path, f"recipe={recipe} parallel.dp=2")
    assert_as_validated(evaluate(megatron_ranks, tmp_path), tmp_path)


@pytest.mark.parametrize("start", ["", f"model.source={FIXTURES}/source model.lora.rank=2 trainer.lr=0.01"])
@pytest.mark.slow
def test_another_file_gives_what_it_would_have_if_held_out(megatron_ranks, tmp_path, start):
    """For DPO, that takes the weights with which the run began."""
    other = tmp_path / "other.csv"
    other.write_text("prompt,chosen,rejected\n" + "".join(f"{n} and {n}?,{2 * n},no idea\n" for n in range(13)))
    recipe = f"recipe=dpo {start} data.path={FIXTURES}/pairs.jsonl"
    train(megatron_ranks, tmp_path / "told", f"{recipe} data.validation_path={other} data.max_validation_samples=99")
    first = tmp_path / "first.csv"
    first.write_text("prompt,chosen,rejected\nWhy?,because,no\n")
    train(megatron_ranks, tmp_path / "run", f"{recipe} data.validation_path={first}")
    result = evaluate(megatron_ranks, tmp_path / "run", f"data.path={other} parallel.dp=2")
    assert_as_validated(result, tmp_path / "told")
    assert result["val_loss"] != pytest.approx(math.log(2), 1e-5)


def test_a_run_without_held_out_data_needs_a_file(megatron_ranks, tmp_path):
    train(megatron_ranks, tmp_path, "data.validation_fraction=0 trainer.max_steps=1")
    with pytest.raises(ValueError, match="has held no data out"):
        evaluate(megatron_ranks, tmp_path)


@pytest.mark.slow
def test_a_source_or_data_that_changed_is_refused(megatron_ranks, tmp_path):
    pairs = Path(shutil.copy(FIXTURES / "pairs.jsonl", tmp_path))
    train(megatron_ranks, tmp_path / "base")
    train(megatron_ranks, tmp_path / "run", f"recipe=dpo model.source={tmp_path}/base data.path={pairs}")
    assert evaluate(megatron_ranks, tmp_path / "run", f"data.path={pairs}")["val_loss"] < math.log(2)
    shutil.rmtree(tmp_path / "base")
    evaluate(megatron_ranks, tmp_path / "run", f"data.path={pairs}", refused="which the run began with")
    train(megatron_ranks, tmp_path / "base", "trainer.seed=7")
    evaluate(megatron_ranks, tmp_path / "run", f"data.path={pairs}", refused="no longer the model that the run began")
    pairs.write_text(pairs.read_text().partition("\n")[2])
    evaluate(megatron_ranks, tmp_path / "run", refused="pairs.jsonl has changed")


@pytest.mark.slow
def test_megatrons_indexed_files(megatron_ranks, tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "corpus.bin"))
    for _ in range(100):
        builder.add_document(torch.randint(256, (50,)), [50])
    builder.finalize(str(tmp_path / "corpus.idx"))
    train(megatron_ranks, tmp_path / "run", f"data.path={tmp_path}/corpus.bin data.tokenizer=bytes")
    assert_as_validated(evaluate(megatron_ranks, tmp_path / "run"), tmp_path / "run")
    result = evaluate(megatron_ranks, tmp_path / "run", f"data.path={tmp_path}/corpus.bin")
    assert result["val_loss"] == pytest.approx(math.log(261), 0.02)
    with pytest.raises(ValueError, match="the 8 samples to score are no multiple of 6"):
        evaluate(megatron_ranks, tmp_path / "run", "parallel.dp=3")

    data = f"data.path={tmp_path}/corpus.bin"
    train(megatron_ranks, tmp_path / "all", f"{data} data.tokenizer=bytes data.validation_fraction=0")
    assert evaluated(recipes(), str(tmp_path / "all"), None, [data]).config.data.max_validation_samples is None


@pytest.mark.parametrize("recipe", ["gpt", "bert", "dpo"])
@pytest.mark.usefixtures("released_inputs")
def test_a_run_of_the_release(megatron_ranks, tmp_path, recipe):
    run = shutil.copytree(FIXTURES / recipe, tmp_path / "run")
    Tokenizer(encoder=recipe == "bert").tokenizer.save_pretrained(run / "tokenizer")
    result = evaluate(megatron_ranks, run)
    data = f"data.tokenizer=bytes data.path=tests/fixtures/{RUNS[recipe]}"
    train(megatron_ranks, run, f"recipe={recipe} {TINY} {data} trainer.max_steps=2")  # which only validates
    assert_as_validated(result, run)


@pytest.mark.parametrize(
    ("key", "message"),
    [("trainer.lr=1", "eval takes"), ("data.seq_length=16", "needs a data.path"), ("parallel.tp=3", "impossible")],
)
@pytest.mark.usefixtures("released_inputs")
def test_keys_that_cannot_apply_are_refused(capsys, key, message):
    assert main(["eval", str(FIXTURES / "gpt"), key]) == 1
    assert message in capsys.readouterr().err
