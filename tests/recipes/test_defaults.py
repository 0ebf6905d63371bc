"""With no option given, a recipe learns all of its data, and nothing else."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from nemo_distloss.cli.main import main
from nemo_distloss.runs.config.evaluation import found_again
from tests.data.marking import save_tokenizer
from tests.recipes.harness import assert_same_run, evaluate, lines, train

FROZEN = "trainer.lr=0"


def write(name, records):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_bin(prefix, documents):
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for document in documents:
        builder.add_document(torch.as_tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")


def source(**options):
    """A Llama whose tokenizer has no pad token."""
    save_tokenizer("source")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=113, initializer_range=0.3, **sizes, **options)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained("source")
    return model, transformers.AutoTokenizer.from_pretrained("source")


def test_the_end_token_is_learnt_from_megatrons_files(megatron_ranks):
    _, tokenizer = source()
    assert tokenizer.pad_token_id is None
    end = tokenizer.eos_token_id
    write_bin("corpus", [[*torch.randint(10, 50, (3 + n % 5,)).tolist(), 60, end] for n in range(400)])
    train(megatron_ranks, "run", "data.path=corpus.bin data.tokenizer=source trainer.max_steps=40 trainer.lr=2e-2")
    assert main(["export", "run", "out"]) == 0
    logits = transformers.AutoModelForCausalLM.from_pretrained("out")(torch.tensor([[11, 25, 37, 60]])).logits
    assert logits[0, -1].softmax(-1)[end] > 0.9


def test_a_corpus_that_is_rebuilt_is_indexed_again(megatron_ranks):
    write_bin("corpus", torch.randint(256, (100, 50)))
    train(megatron_ranks, "first", "data.path=corpus.bin data.tokenizer=bytes")
    documents = torch.randint(256, (200, 50))
    write_bin("corpus", documents)
    write_bin("copy", documents)
    rows = [
        train(megatron_ranks, f"{name}-run", f"data.path={name}.bin data.tokenizer=bytes")
        for name in ("corpus", "copy")
    ]
    assert_same_run(*rows, 1e-6)


@pytest.mark.parametrize("name", ["corpus.bin", "corpus.idx"])
def test_a_file_of_megatrons_that_is_cut_off_is_named(megatron_ranks, name):
    write_bin("corpus", torch.randint(256, (100, 50)))
    os.truncate(name, 500)
    train(megatron_ranks, "run", "data.path=corpus.bin data.tokenizer=bytes", refused=f"{name} is damaged")


def test_an_epoch_of_megatrons_files_and_a_whole_validation_file(megatron_ranks):
    model, _ = source()
    write_bin("corpus", torch.randint(113, (20, 40)))
    write_bin("held", [ids := torch.randint(113, (331,))])
    data = "data.path=corpus.bin data.validation_path=held.bin data.seq_length=32"
    assert len(train(megatron_ranks, "run", f"model.source=source {data} {FROZEN} parallel.dp=2", quick="")) == 3
    losses = [
        torch.nn.functional.cross_entropy(model(window[None, :-1]).logits[0], window[1:], reduction="sum")
        for window in (ids[start : start + 33] for start in range(0, 330, 32))
    ]
    expected = pytest.approx(sum(losses).item() / 330, 1e-5)
    assert lines("run/validation.jsonl")[-1]["val_loss"] == expected
    assert evaluate(megatron_ranks, "run")["val_loss"] == expected


def test_answers_that_differ_only_at_their_ends_have_a_gradient(megatron_ranks):
    source(max_position_embeddings=8192)
    pairs = [{"prompt": f"{n}?", "chosen": "x" * 380 + "a" * 20, "rejected": "x" * 380 + "b" * 20} for n in range(9)]
    write("pairs.jsonl", pairs)
    (row,) = train(megatron_ranks, "run", "recipe=dpo model.source=source data.path=pairs.jsonl", quick="")
    assert row["grad_norm"] > 0.1
    assert json.loads(Path("run/run.json").read_text())["data"]["seq_length"] == 8192

    train(megatron_ranks, "short", "recipe=dpo model.source=source data.path=pairs.jsonl", refused="none of 9 pairs")

    train(megatron_ranks, "pretrained")  # on windows of 32, which are no limit of a rotary model's
    (row,) = train(megatron_ranks, "aligned", "recipe=dpo model.source=pretrained data.path=pairs.jsonl", quick="")
    assert row["grad_norm"] > 0.1

    write("pairs.jsonl", [pair | {"ref_chosen_logps": -1, "ref_rejected_logps": -2} for pair in pairs])
    refused = "line 1: the pair needs 404 positions, .* reference log-probs"
    train(megatron_ranks, "cut", "recipe=dpo model.source=source data.path=pairs.jsonl", refused=refused)


@pytest.mark.parametrize("layout", ["", "parallel.dp=2 data.packed=true"])
def test_an_epoch_has_each_record_once(megatron_ranks, layout):
    """Every answer has three tokens, and the weights are frozen, so the steps' losses add up to the file's."""
    source()
    write("chats.jsonl", [{"prompt": f"{n}?", "completion": f"{n + 10}"} for n in range(19)])
    command = f"recipe=sft model.source=source data.path=chats.jsonl data.validation_fraction=0 {FROZEN} {layout}"
    rows = train(megatron_ranks, "run", command, quick="")
    total = 19 * evaluate(megatron_ranks, "run", "data.path=chats.jsonl")["val_loss"]
    assert sum(row["loss"] * size for row, size in zip(rows, (8, 8, 3), strict=True)) == pytest.approx(total, 1e-5)
    rows = train(megatron_ranks, "run", f"{command} trainer.epochs=2", quick="")
    assert sum(row["loss"] * size for row, size in zip(rows[3:], (8, 8, 3), strict=True)) == pytest.approx(total, 1e-5)


@pytest.mark.parametrize(
    ("recipe", "data"), [("embedding", "triplets.jsonl"), ("dpo", "pairs.jsonl"), ("bert", "text.txt")]
)
def test_a_last_step_with_filler_does_not_depend_on_the_layout(megatron_ranks, recipe, data):
    path = Path(__file__).parents[1] / "fixtures" / data
    command = f"recipe={recipe} data.path={path} data.tokenizer=bytes data.global_batch_size=20 trainer.epochs=1"
    layouts = "data.micro_batch_size=20", "data.micro_batch_size=2 parallel.dp=2"
    assert_same_run(*(train(megatron_ranks, n, f"{command} {each}", quick="") for n, each in enumerate(layouts)), 1e-3)


@pytest.mark.parametrize("recipe", ["moe", "embedding"])
def test_a_recipes_defaults_do_not_depend_on_the_layout(megatron_ranks, recipe):
    layouts = "data.micro_batch_size=8", "data.micro_batch_size=1 parallel.dp=2"
    assert_same_run(*(train(megatron_ranks, n, f"recipe={recipe} {each}") for n, each in enumerate(layouts)))


def test_a_dataset_folder_is_trained_on_one_split_and_validated_on_all_of_another(megatron_ranks):
    for split, count in {"train": 20, "validation": 1030, "test": 7}.items():
        records = [{"prompt": f"{split} {n}", "completion": "yes"} for n in range(count)]
        write(f"set/data/{split}-00000-of-00001.jsonl", records)
    sizes = "data.micro_batch_size=64 data.global_batch_size=64 trainer.max_steps=1"
    said = train(megatron_ranks, "run", "recipe=sft data.path=set", says=True, quick=sizes)
    assert "20 samples to train on and 1,030 held out" in said
    assert "Left out, as other splits: test-00000-of-00001.jsonl" in said
    assert evaluate(megatron_ranks, "run")["val_loss"] == pytest.approx(lines("run/validation.jsonl")[0]["val_loss"])


@pytest.mark.parametrize("pattern", ["shards/**", "*/deep/*.jsonl"])
def test_eval_finds_a_relative_pattern_from_another_folder(megatron_ranks, tmp_path, pattern):
    home = tmp_path / "with [brackets]"
    write(home / "shards/deep/part.jsonl", [{"text": f"Line {n} of a text."} for n in range(99)])
    os.chdir(home)
    train(megatron_ranks, tmp_path / "run", f"data.path={pattern}")
    os.chdir(tmp_path)
    assert evaluate(megatron_ranks, "run")["val_loss"] == pytest.approx(lines("run/validation.jsonl")[0]["val_loss"])


def test_a_name_on_the_hub_is_not_taken_for_a_folder_that_starts_with_it(tmp_path):
    (tmp_path / "gpt2-dpo").mkdir()
    assert found_again("gpt2", {"working_directory": str(tmp_path)}) == "gpt2"
    assert found_again("gpt2-dpo", {"working_directory": str(tmp_path)}) == str(tmp_path / "gpt2-dpo")
