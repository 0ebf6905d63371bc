"""``nemo-distloss show`` prints what ``train`` would score."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from nemo_distloss.cli.main import main
from tests.data.templates import DEEPSEEK_R1, QWEN_2_5
from tests.data.test_chat import TOOLS, WITH_TOOLS
from tests.data.test_rendering import turns
from tests.recipes.harness import train
from tests.recipes.test_finetuning import source_in
from tests.recipes.test_hub import FROZEN
from tests.recipes.test_stored_runs import FIXTURES


def show(capsys, words, status=0):
    capsys.readouterr()
    assert main(["show", *words.split()]) == status
    return capsys.readouterr()[status]


def write(name, *records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.slow
def test_the_first_loss_is_that_of_transformers_on_the_marked_spans(megatron_ranks, tmp_path, capsys):
    model = source_in(tmp_path, "llama", max_position_embeddings=256).double()
    write("chats.jsonl", {"messages": WITH_TOOLS, "tools": TOOLS}, {"messages": turns("q", "<think>r</think>a")})
    Path("own.jinja").write_text(DEEPSEEK_R1)
    keys = f"recipe=sft model.source={tmp_path}/source data.path=chats.jsonl data.chat_template=own.jinja"
    keys += " data.validation_fraction=0 data.micro_batch_size=1 data.global_batch_size=4"
    printed = show(capsys, f"{keys} --samples 9")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "source")
    losses = []
    for sample in re.findall("^--- .*\n(.*)", printed, re.MULTILINE):
        prompt, answer, _ = re.split("[⟦⟧]", sample)
        ids = tokenizer.encode(prompt + answer, add_special_tokens=False)
        start = len(tokenizer.encode(prompt, add_special_tokens=False))
        log_probs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        losses += [-log_probs[place - 1, ids[place]].item() for place in range(start, len(ids))]
    assert re.search(f"chats.jsonl: 2 records, 4 samples, .* tokens, {len(losses)} scored tokens", printed)
    (row,) = train(megatron_ranks, "run", f"{keys} {FROZEN}", quick="")
    assert row["loss"] == pytest.approx(np.mean(losses), 1e-5)

    assert show(capsys, "recipe=sft model.source=run data.path=chats.jsonl").count("<think>⟦") == 3
    Path("own.jinja").unlink()
    shutil.rmtree("run/checkpoints")
    assert show(capsys, "run --samples 9").replace(f"{Path.cwd()}/", "") == printed


@pytest.mark.slow
def test_it_needs_no_weights_and_no_nemo_and_survives_a_pipe(tmp_path):
    source_in(tmp_path, "llama")
    (tmp_path / "source/model.safetensors").unlink()
    Path("template.json").write_text(json.dumps({"chat_template": QWEN_2_5}))
    write("chats.jsonl", {"messages": turns("q", "plum")}, {"messages": turns("q", "b" * 30)})
    program = (
        "import sys; from nemo_distloss.cli.main import main; status = main(sys.argv[1:]); "
        "sys.exit(status or any(name in sys.modules for name in ('nemo', 'megatron', 'lightning')))"
    )
    keys = f"recipe=sft model.source={tmp_path}/source data.path=chats.jsonl data.chat_template=template.json"
    command = [sys.executable, "-c", program, "show", *keys.split(), "data.seq_length=16", "data.validation_fraction=0"]
    result = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.stdout.decode().splitlines() == [
        "--- Sample 1: 6 tokens, 2 scored",
        "<|user|>q<|end|><|assistant|>⟦plum<|end|>⟧",
        "",
        "--- Sample 2: 17 tokens, 13 scored",
        f"<|user|>q<|end|><|assistant|>⟦{'b' * 13}⟧",
        "",
        "chats.jsonl: 2 records, 2 samples, 23 tokens, 15 scored tokens. Cut to fit data.seq_length = 16: 18 tokens.",
        "2 samples to train on, and 0 held out.",
        "To fit data.seq_length, 1 of 2 conversations lost their end (line 2).",
    ]
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("recipe", "record", "expected"),
    [
        ("gpt", {"text": "a plum"}, ["a⟦ plum<|eos|>⟧", "1 record, 1 sample, 7 tokens, 6 scored tokens"]),
        ("dpo", {"prompt": "a", "chosen": "é", "rejected": "c"}, ["a⟦é<|eos|>⟧", "a⟦c<|eos|>⟧", "7 tokens, 5 scored"]),
        ("bert", {"text": "A plum. A pear."}, ["input, held out: 19 tokens, 2 scored", "plum⟦<|mask|> ⟧", "plum⟦. ⟧"]),
        ("embedding", {"query": "the", "pos": "class"}, ["query", "<|cls|> the <|sep|>", "positive"]),
    ],
)
def test_every_recipe_is_shown(capsys, recipe, record, expected):
    write("a.jsonl", record)
    printed = show(capsys, f"recipe={recipe} data.path=a.jsonl")
    assert [part for part in expected if part not in printed] == []


def test_empty_lines_after_a_template_change_nothing_and_a_record_without_an_answer_is_named(capsys):
    write("a.jsonl", {"messages": turns("q", "a", "Q", "A")}, {"messages": turns("q" * 99, "a")})
    printed = []
    for end in ("", " \r\n\r\n\n"):
        Path("t").write_text(QWEN_2_5.replace("<|end|>", "<|eos|>") + end)
        printed.append(show(capsys, "recipe=sft data.path=a.jsonl data.chat_template=t data.seq_length=64"))
    assert printed[0] == printed[1]
    assert "Sample 2: its record teaches nothing" in printed[0]
    assert "2 records, 2 samples, 50 tokens, 4 scored tokens" in printed[0]


def test_megatrons_files_are_shown_as_documents(capsys):
    builder = IndexedDatasetBuilder("corpus.bin", np.uint16)
    for text in (b"plum", b"pear!"):
        builder.add_document(torch.tensor([*text, 256]), [len(text) + 1])
    builder.finalize("corpus.idx")
    printed = show(capsys, "data.path=corpus.bin data.tokenizer=bytes")
    assert "⟦plum<|eos|>⟧" in printed
    assert "2 records, 11 tokens, all scored" in printed


def test_a_run_of_an_earlier_release_is_shown(capsys):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    assert "⟦" in show(capsys, "sft-format-3")


@pytest.mark.parametrize(
    ("words", "template", "message"),
    [
        ("nowhere", "", "nowhere is not the out_dir of a run"),
        ("nowhere recipe=sft", "", "a run's folder or the keys of train"),
        ("recipe=sft model.source=./models/typo", "", "./models/typo is no folder"),
        ("--samples -1", "", "--samples must be"),
        ("recipe=sft data.chat_template=none", "", "none does not exist"),
        ("recipe=sft data.chat_template=t", "\n", "t does not hold one chat template"),
        ("recipe=sft data.chat_template=t", "\n{% for m in messages }", "t, line 2 of the chat template"),
        ("recipe=gpt data.chat_template=t", "", "there is no key data.chat_template"),
    ],
)
def test_what_is_wrong_is_named(capsys, words, template, message):
    Path("t").write_text(template)
    assert message in show(capsys, words, status=1)
