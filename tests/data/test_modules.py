import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_distloss.data.module import BertData, PreferenceData, SupervisedData, TextData, Tokenizer, TripletData

TOKENIZER = Tokenizer()
SYSTEM = {"role": "system", "content": "Be brief."}
USER, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "Well?"), ("assistant", "Yes"), ("assistant", "No")]
)


def module(kind, tmp_path, content, seq_length=64, tokenizer=TOKENIZER, **options):
    path = tmp_path / ("data.txt" if isinstance(content, str) else "data.jsonl")
    path.write_text(content if isinstance(content, str) else "\n".join(map(json.dumps, content)))
    data = kind(
        tokenizer, str(path), seq_length, validation_fraction=0, cache_dir=str(tmp_path / "cache"), options=options
    )
    data.setup("fit")
    return data


def test_text_is_tokenised_once_and_every_token_is_a_label(tmp_path, monkeypatch):
    data = module(TextData, tmp_path, [{"text": "héllo"}, {"text": "world"}], seq_length=8)
    batch = data.collate([data.sample(index) for index in range(data.num_samples())])
    assert TOKENIZER.ids_to_text(batch["labels"][batch["loss_mask"] > 0]) == "éllo<|eos|>world<|eos|>"
    monkeypatch.setattr(TextData, "tokenise", None)
    assert isinstance(data.load().tokens, np.memmap)
    assert len(pickle.dumps(data.store)) < 500


def test_a_bert_sample_depends_on_the_seed_and_its_index(tmp_path):
    text = "".join(f"Line {number}.\n" for number in range(100, 200))
    data = module(BertData, tmp_path, text, mask_probability=0.15)
    forwards, backwards = [data.sample(i) for i in range(60)], [data.sample(i) for i in reversed(range(60))][::-1]
    assert all(map(torch.equal, data.collate(forwards).values(), data.collate(backwards).values()))
    for sample in forwards:
        first, second, _ = TOKENIZER.ids_to_text(sample["labels"][1:]).split("<|sep|>")
        assert (first > second) == sample["is_random"]
        assert (second + first if sample["is_random"] else first + second) in text.replace("\n", " ")
        assert torch.equal(sample["text"] * (1 - sample["loss_mask"]), sample["labels"] * (1 - sample["loss_mask"]))
    assert 20 < sum(sample["is_random"] for sample in forwards) < 40


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"prompt": [USER], "chosen": "Yes", "rejected": "No"},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Well?", "chosen": [USER, YES], "rejected": [USER, NO]},
        {
            "conversations": [{"from": "human", "value": "Well?"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
    ids=range(5),
)
def test_conversations_in_every_shape(tmp_path, record):
    data = module(PreferenceData, tmp_path, [record], packed=False)
    batch = data.collate([data.sample(0)])
    answers = [
        TOKENIZER.ids_to_text(labels[mask > 0])
        for labels, mask in zip(batch["labels"], batch["loss_mask"], strict=True)
    ]
    assert answers == [" Yes<|eos|>", " No<|eos|>"]
    assert TOKENIZER.ids_to_text(batch["tokens"][0]) == "User: Well?\n\nAssistant: Yes"


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "prompt": "Well?", "chosen": "Yes", "rejected": "No"},
        {"prompt": [SYSTEM, USER], "chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "Well? ", "chosen": [SYSTEM, USER, YES], "rejected": [SYSTEM, USER, NO]},
    ],
    ids=range(3),
)
def test_a_system_message_and_the_prompt_stand_once(tmp_path, record):
    prompt = module(PreferenceData, tmp_path, [record], packed=False).sample(0).prompt
    assert TOKENIZER.ids_to_text(prompt) == "System: Be brief.\n\nUser: Well?\n\nAssistant:"


def test_the_tokenizers_own_chat_template(tmp_path):
    tokenizer = Tokenizer()
    tokenizer.tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '[' if add_generation_prompt }}"
    )
    sample = module(
        PreferenceData, tmp_path, [{"chosen": [USER, YES], "rejected": [USER, NO]}], tokenizer=tokenizer
    ).sample(0)
    assert [tokenizer.ids_to_text(ids) for ids in (sample.prompt, *sample.answers)] == ["[Well?][", "Yes]", "No]"]


def test_truncation_is_reported(tmp_path):
    short = {"prompt": "p", "chosen": "a", "rejected": "b"}
    data = module(
        PreferenceData, tmp_path, [short, short | {"prompt": "p" * 99}, short | {"chosen": "a" * 99}], packed=False
    )
    assert [note.split(", ")[1] for note in data.store.notes] == [
        "1 of 3 pairs lost the start of the prompt (line 2).",
        "1 of 3 pairs lost the end of an answer (line 3).",
    ]
    assert data.collate([data.sample(1), data.sample(2)])["tokens"].shape == (4, 64)


def test_references_are_read_and_a_pair_that_has_them_is_never_cut(tmp_path):
    short = {"prompt": "p", "chosen": "a", "rejected": "b", "ref_chosen_logps": -1.25, "ref_rejected_logps": -3}
    assert module(PreferenceData, tmp_path, [short] * 3).own_reference().tolist() == [[-1.25, -3]] * 3
    for key in ("prompt", "chosen", "rejected"):
        with pytest.raises(ValueError, match="line 2: the pair needs 100 positions"):
            module(PreferenceData, tmp_path, [short, short | {key: "a" * 99}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chosen": " "}, "'chosen' is empty"),
        ({"rejected": None}, "'rejected' is null"),
        ({"chosen": [USER]}, ".*one message by the assistant"),
        ({"chosen": [USER, YES], "rejected": [USER, NO]}, "the answers start with a prompt of their own"),
        ({"system": "Be long.", "prompt": [SYSTEM, USER]}, "'system' differs"),
        ({"chosen": 3}, "'chosen' must be"),
        ({"prompt": [USER | {"role": "usr"}]}, "the prompt has the role 'usr'"),
    ],
)
def test_a_malformed_pair_is_named_by_its_line(tmp_path, change, message):
    good = {"prompt": "p", "chosen": "a", "rejected": "b"}
    with pytest.raises(ValueError, match=f"line 2: {message}"):
        module(PreferenceData, tmp_path, [good, good | change])
    assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())


def test_triplets_as_three_libraries_write_them(tmp_path):
    content = [
        {"query": "q", "pos_doc": "p", "neg_doc": ["n"]},
        {"query": "q", "pos": ["p"], "neg": ["n"], "pos_scores": [1]},
        {"anchor": "q", "positive": "p", "negative": "n"},
        {"anchor": "q", "positive": "other", "negative_2": "m", "negative_1": "n"},
    ]
    data = module(TripletData, tmp_path, content, num_hard_negatives=2)
    batch = data.collate([data.sample(index) for index in range(4)])
    assert TOKENIZER.ids_to_text(batch["input_ids"][:, 0]) == "qpn<|pad|>" * 3 + "qonm"
    assert batch["negative_mask"].tolist() == [[True, False]] * 3 + [[True, True]]
    assert (batch["positive_ids"] == batch["positive_ids"][0]).tolist() == [True, True, True, False]


def test_a_file_that_changes_and_keeps_its_size_and_time_is_tokenised_again(tmp_path):
    text = "a" * 2**21
    first = module(TextData, tmp_path, text + "b" + text)
    before = os.stat(first.path)
    Path(first.path).write_text(text + "c" + text)
    os.utime(first.path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first.load().tokens[len(text)] == ord("c")


@pytest.mark.parametrize("depth", [101, 900, 5000])
@pytest.mark.parametrize("as_string", [False, True])
def test_a_field_that_is_nested_past_the_limit_is_refused(tmp_path, depth, as_string):
    messages = f'[{{"role": "user", "content": "a", "more": {"[" * depth}{"]" * depth}}}]'
    path = tmp_path / "deep.jsonl"
    path.write_text(f'{{"messages": {json.dumps(messages) if as_string else messages}}}')
    with pytest.raises(ValueError, match=r"line 1: .* nested too deeply: the limit is 100 levels"):
        SupervisedData(TOKENIZER, str(path), cache_dir=str(tmp_path)).load()
