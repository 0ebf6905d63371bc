"""A recipe gives the same run at every layout, from the seed on, and resumes at another."""

import json
import math

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from tests.recipes.harness import assert_same_run, lines, train


@pytest.mark.parametrize(
    ("recipe", "layouts"),
    [
        (
            "recipe=gpt model.num_layers=4",
            ["parallel.pp=2 parallel.vp=2", "parallel.tp=2 parallel.cp=2 parallel.sequence_parallel=true"],
        ),
        ("recipe=gpt model.family=gpt2", ["parallel.dp=2 parallel.pp=2 data.micro_batch_size=1"]),
        ("recipe=bert", ["parallel.dp=2 parallel.tp=2", "parallel.pp=2 parallel.cp=2"]),
        ("recipe=embedding", ["parallel.dp=2 parallel.tp=2 data.micro_batch_size=1", "parallel.pp=2 parallel.cp=2"]),
        ("recipe=dpo", ["parallel.dp=2 parallel.tp=2", "parallel.pp=2 parallel.cp=2 data.packed=true"]),
        (
            "recipe=sft data.seq_length=96 model.num_layers=4",
            ["parallel.dp=2 parallel.pp=2 data.packed=true", "parallel.pp=2 parallel.vp=2 data.packed=true"],
        ),
        ("recipe=moe model=moe_dropless", ["parallel.dp=2 parallel.ep=2 parallel.tp=2"]),
    ],
    ids=["llama", "gpt2", "bert", "embedding", "dpo", "sft", "moe"],
)
def test_layouts_agree(megatron_ranks, tmp_path, recipe, layouts):
    expected = train(megatron_ranks, tmp_path / "one", recipe)
    for number, layout in enumerate(layouts):
        assert_same_run(train(megatron_ranks, tmp_path / str(number), f"{recipe} {layout}"), expected)
        if "embedding" not in recipe:  # whose validation pools one rank's micro-batch
            ours, theirs = (
                lines(tmp_path / name / "validation.jsonl")[-1]["val_loss"] for name in (str(number), "one")
            )
            assert ours == pytest.approx(theirs, 1e-4)
    if "dpo" in recipe:
        assert expected[0]["loss"] == pytest.approx(math.log(2), 1e-6)


@pytest.mark.parametrize(
    ("recipe", "first", "then"),
    [
        ("recipe=moe model.dropout=0.2 trainer.precision=bf16", "", ""),
        ("recipe=moe", "parallel.dp=2 parallel.ep=2", ""),
        ("recipe=dpo", "parallel.tp=2", "parallel.dp=2 data.packed=true"),
        ("recipe=gpt", "loss.schedule=chunk loss.chunk_size=16", "loss.schedule=recompute loss.skip_ignored=false"),
    ],
    ids=["dropout", "moe", "dpo", "schedule"],
)
def test_resuming_gives_the_uninterrupted_run(megatron_ranks, tmp_path, recipe, first, then):
    expected = train(megatron_ranks, tmp_path / "whole", f"{recipe} trainer.max_steps=5")
    train(megatron_ranks, tmp_path / "parts", f"{recipe} {first} trainer.max_steps=2")
    assert_same_run(train(megatron_ranks, tmp_path / "parts", f"{recipe} {then} trainer.max_steps=5"), expected)
    assert [path.name for path in (tmp_path / "parts/checkpoints").iterdir()] == ["step=4-last"]
    assert (tmp_path / "parts/checkpoints/step=4-last/context/io.json").exists()


def test_a_cosine_schedule_stretches_to_a_new_end(megatron_ranks, tmp_path):
    train(megatron_ranks, tmp_path, "trainer.min_lr=0 trainer.max_steps=2")
    rows = train(megatron_ranks, tmp_path, "trainer.min_lr=0 trainer.max_steps=6")
    assert [row["lr"] for row in rows[2:]] == pytest.approx(
        [1e-3 * (1 + math.cos(math.pi * n / 6)) for n in range(2, 6)]
    )


@pytest.mark.parametrize(("recipe", "steps"), [("bert", 30), ("embedding", 40), ("moe", 30), ("dpo", 40)])
def test_each_recipe_learns(megatron_ranks, tmp_path, recipe, steps):
    batch = "data.micro_batch_size=16 data.global_batch_size=16 trainer.lr=3e-3"
    rows = train(megatron_ranks, tmp_path, f"recipe={recipe} {batch} trainer.max_steps={steps}")
    assert np.mean([row["loss"] for row in rows[-5:]]) < 0.97 * np.mean([row["loss"] for row in rows[:5]])
    assert (tmp_path / "loss.png").stat().st_size > 0
    if recipe == "moe":
        assert min(rows[-1][f"moe/load_{expert}"] for expert in range(4)) > 0.05
    if recipe == "embedding":
        assert list(json.loads((tmp_path / "recall.json").read_text())) == ["before", "after"]


def test_a_folder_keeps_to_its_run(megatron_ranks, tmp_path):
    rows = train(megatron_ranks, tmp_path, "recipe=dpo")
    train(
        megatron_ranks, tmp_path, "recipe=dpo loss.beta=0.2", refused="different run: loss.beta was 0.1 and is now 0.2"
    )
    assert train(megatron_ranks, tmp_path, "recipe=dpo") == rows
    (tmp_path / "reference.safetensors").unlink()
    train(megatron_ranks, tmp_path, "recipe=dpo trainer.max_steps=4", refused="cannot stand in for the reference")
    assert lines(tmp_path / "metrics.jsonl") == rows


def test_megatrons_indexed_files(megatron_ranks, tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "corpus.bin"))
    for _ in range(100):
        builder.add_document(torch.randint(256, (50,)), [50])
    builder.finalize(str(tmp_path / "corpus.idx"))
    data = f"data.path={tmp_path}/corpus.bin data.tokenizer=bytes"
    rows = train(megatron_ranks, tmp_path / "run", data)
    assert rows[0]["loss"] == pytest.approx(math.log(261), 0.01)
    assert lines(tmp_path / "run/validation.jsonl")
    held_out = f"{data} data.validation_path={tmp_path}/corpus.bin"
    assert train(megatron_ranks, tmp_path / "both", held_out)
    assert lines(tmp_path / "both/validation.jsonl")[0]["val_loss"] < math.log(261) + 0.1
    np.zeros(5000, np.int32).tofile(tmp_path / "corpus.bin")
    train(megatron_ranks, tmp_path / "run", data, refused="the tokenised data differ")
