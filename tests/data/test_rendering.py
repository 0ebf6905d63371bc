"""The tokens are those that the model sees in use, and only the assistant's are scored."""

import itertools
import json
import random

import numpy as np
import pytest
import transformers

from nemo_distloss.data.module import PreferenceData, SupervisedData, TextData, Tokenizer
from nemo_distloss.data.tokens import long_text
from nemo_distloss.data.tokens.tokenizer import bytes_to_unicode
from tests.data.marking import TEMPLATE, marking
from tests.data.test_modules import module


def turns(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


CHAT = [{"role": "system", "content": "Be brief."}, *turns("fruit?", "plum", "plum?", "a plum")]
TOOLS = [{"type": "function", "function": {"name": "getFruit", "parameters": {"Ripe": "boolean", "age": "number"}}}]


def call(**arguments):
    calls = [{"type": "function", "function": {"name": "getFruit", "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def scored_texts(tokenizer, sample):
    runs = itertools.groupby(zip(sample.ids.tolist(), sample.scored, strict=True), lambda pair: pair[1])
    return [tokenizer.ids_to_text([token for token, _ in run]) for is_scored, run in runs if is_scored]


def sft(tmp_path, records, tokenizer=None, **options):
    return module(SupervisedData, tmp_path, records, tokenizer=tokenizer or marking(tmp_path), **options)


HEADER = "{% if add_generation_prompt %}<|assistant|>{{ '\n' }}{% endif %}"
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ '\n' }}MIDDLE{{ m.content }}<|end|>{{ '\n' }}{% endfor %}"
PLAIN_TURNS = TURNS.replace("MIDDLE", "")
BOTH = ["plum<|end|>", "a plum<|end|>"]
TEMPLATES = {
    "usual": (TEMPLATE, BOTH),
    "only the last answer thinks": (
        TURNS.replace("MIDDLE", "{{ '[]' if loop.last and m.role == 'assistant' }}") + HEADER,
        ["plum<|end|>", "[]a plum<|end|>"],
    ),
    "a prompt always follows": (PLAIN_TURNS + "<|assistant|>{{ '\n' }}", BOTH),
    "the whole ends with eos": (
        PLAIN_TURNS + HEADER + "{{ eos_token if not add_generation_prompt }}",
        ["plum<|end|>", "a plum<|end|>\n</s>"],
    ),
    "none": (None, [" plum</s>", " a plum</s>"]),
}


@pytest.mark.parametrize(("template", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_every_answer_is_scored_with_its_end_token_and_nothing_else(tmp_path, template, expected):
    tokenizer = marking(tmp_path, template)
    data = sft(tmp_path, [{"messages": CHAT}], tokenizer, seq_length=99)
    in_use = tokenizer.tokenizer.apply_chat_template(CHAT, chat_template=data.store.chat.get("template"))
    assert data.sample(0).ids.tolist() == in_use
    assert in_use.count(1) <= 1
    assert scored_texts(tokenizer, data.sample(0)) == expected


def test_a_tokenizer_without_offsets_scores_the_same(tmp_path):
    symbols = [*bytes_to_unicode().values(), "pl", "um", "plum"]
    (tmp_path / "vocab.json").write_text(json.dumps({symbol: n for n, symbol in enumerate(symbols)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\np l\nu m\npl um\n")
    tokenizer = Tokenizer()
    files = (tmp_path / "vocab.json", tmp_path / "merges.txt")
    tokenizer.tokenizer = transformers.GPT2Tokenizer(*files, additional_special_tokens=["<|end|>"])
    tokenizer.tokenizer.chat_template = TEMPLATE
    data = sft(tmp_path, [{"messages": CHAT}, {"prompt": "a pl", "completion": "um"}], tokenizer, seq_length=199)
    assert data.sample(0).ids.tolist() == tokenizer.tokenizer.apply_chat_template(CHAT)
    assert [text.replace(" <", "<") for text in scored_texts(tokenizer, data.sample(0))] == BOTH
    assert scored_texts(tokenizer, data.sample(1)) == ["plum<|endoftext|>"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}</s>", "does not write message 1, of the role system"),
        ("{{ messages[-1].content | length }}" + PLAIN_TURNS + HEADER, "message 3, the assistant's, cannot be found"),
        ("{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}", "does not write message 3"),
        ("{{ raise_exception('No system role') }}", "cannot write this conversation: No system role"),
    ],
)
def test_an_answer_that_cannot_be_found_is_refused_by_its_line(tmp_path, template, message):
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        sft(tmp_path, [{"prompt": "a", "completion": "b"}, {"messages": CHAT}], marking(tmp_path, template))


@pytest.mark.parametrize(
    "record",
    [
        {"Messages": [{"Role": m["role"].title(), "Content": m["content"], "tool_calls": None} for m in CHAT]},
        {"messages": json.dumps(CHAT)},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {
            "system": "Be brief.",
            "conversations": [
                {"from": "gpt" if n % 2 else "human", "value": m["content"]} for n, m in enumerate(CHAT[1:])
            ],
            "tools": "",
        },
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {
            "system": "Be brief.",
            "history": [["fruit?", "plum"]],
            "instruction": "plum?",
            "input": "",
            "output": "a plum",
        },
    ],
    ids=range(6),
)
def test_a_conversation_in_every_shape(tmp_path, record):
    data = sft(tmp_path, [{"messages": CHAT}, record])
    assert all(map(np.array_equal, data.sample(0), data.sample(1)))


def test_alpacas_input_follows_its_instruction_and_a_weight_of_zero_is_not_scored(tmp_path):
    unweighted = [CHAT[1], CHAT[2] | {"weight": 0}, *CHAT[3:]]
    data = sft(tmp_path, [{"instruction": "Name it.", "input": "purple", "output": "plum"}, {"messages": unweighted}])
    assert data.sample(0).ids.tolist() == data.tokenizer.tokenizer.apply_chat_template(
        turns("Name it.\n\npurple", "plum")
    )
    assert scored_texts(data.tokenizer, data.sample(1)) == BOTH[1:]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "there is no 'messages', .* the keys are"),
        ({"messages": CHAT[:2]}, "the conversation has no message by the assistant"),
        ({"messages": "hello"}, "the messages must be a list"),
        ({"messages": [*CHAT, CHAT[2] | {"weight": 0.5}]}, "a message's 'weight' must be 0 or 1"),
        ({"messages": turns([{"type": "image"}], "a")}, "a message in the conversation has a part that is not text"),
        ({"messages": CHAT, "tools": "getFruit"}, "'tools' must be a list"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "'history' must be a list of"),
    ],
)
def test_a_malformed_conversation_is_named_by_its_line(tmp_path, record, message):
    with pytest.raises(ValueError, match=f"line 2: {message}"):
        sft(tmp_path, [{"messages": CHAT}, record])


def test_tools_and_every_field_reach_the_template(tmp_path):
    result = {"role": "tool", "name": "getFruit", "content": "plum", "extraField": "!"}
    messages = [CHAT[1], call(Ripe=True), result, CHAT[2]]
    sharegpt = [CHAT[1], {"from": "function_call", "value": json.dumps(call(Ripe=True)["tool_calls"][0]["function"])}]
    records = [
        {"messages": messages, "tools": TOOLS},
        {"conversations": sharegpt + messages[2:], "tools": json.dumps(TOOLS)},
    ]
    data = sft(tmp_path, records, seq_length=400)
    for sample in map(data.sample, range(2)):
        assert sample.ids.tolist() == data.tokenizer.tokenizer.apply_chat_template(messages, TOOLS)
        assert scored_texts(data.tokenizer, sample) == [json.dumps(messages[1]["tool_calls"]) + "<|end|>", BOTH[0]]
    assert data.store.notes == []


def pair(tmp_path, record):
    data = module(PreferenceData, tmp_path, [record], 400, marking(tmp_path))
    return [
        " ".join(data.tokenizer.ids_to_tokens(ids.tolist())) for ids in (data.sample(0).prompt, *data.sample(0).answers)
    ]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ((turns("a"), "plum", "a"), ["<s> <|user|> \n a <|end|> \n <|assistant|> \n", "plum <|end|>", "a <|end|>"]),
        (("a?", "plum", " plum"), ["<s> ▁a ?", "plum </s>", "▁plum </s>"]),
        (("<s>a?", " plum</s>", " a</s>\n"), ["<s> a ?", "▁plum </s>", "▁a </s>"]),
        (("a ", "plum", "?"), ["<s> ▁a", "▁plum </s>", "▁ ? </s>"]),
        (("", "plum", "a"), ["<s>", "▁plum </s>", "▁a </s>"]),
    ],
    ids=["chat", "joined", "markers", "a shared space", "no prompt"],
)
def test_a_pair_is_tokenised_as_its_whole_texts(tmp_path, texts, expected):
    assert pair(tmp_path, dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))) == expected


def test_answers_may_differ_only_in_their_tool_calls(tmp_path):
    _, chosen, rejected = pair(tmp_path, {"prompt": turns("a"), "chosen": call(age=1), "rejected": call(age=2)})
    assert chosen != rejected == chosen.replace("1", "2")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"text": "plum"}, {"text": "a"}], "<s> ▁plum </s> <s> ▁a </s>"),
        ([{"text": "<s> plum</s>\n"}, {"text": ""}, {"text": "a</s>"}], "<s> ▁plum </s> <s> ▁a </s>"),
        ("plum a", "<s> ▁plum ▁a"),
    ],
)
def test_a_document_has_each_marker_once(tmp_path, content, expected):
    data = module(TextData, tmp_path, content, tokenizer=marking(tmp_path))
    assert data.tokenizer.ids_to_tokens(data.store.tokens.tolist()) == expected.split()


def test_packing_follows_the_records_and_not_their_end_tokens(tmp_path):
    data = sft(tmp_path, [{"prompt": "a", "completion": "</s>a"}, {"prompt": "", "completion": "a"}], packed=True)
    batch = data.collate([data.sample(0), data.sample(1)])
    assert batch["cu_seqlens"].tolist() == [[0, 4, 6]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1]]
    assert batch["loss_mask"].tolist() == [[0, 1, 1, 1, 1, 1]]


def test_a_conversation_that_is_cut_is_named(tmp_path):
    records = [{"messages": turns(*texts)} for texts in (("a", "b"), ("?" * 99, "b"), ("a", "b" * 99))]
    data = sft(tmp_path, records, seq_length=16, packed=True)
    assert data.store.notes == [
        "1 of 3 conversations have no answer within data.seq_length, and teach nothing (line 2).",
        "To fit data.seq_length, 1 of 3 conversations lost their end (line 3).",
    ]
    batch = data.collate([data.sample(index) for index in range(3)])
    assert batch["cu_seqlens"].tolist() == [[0, 10, 11, 27]]
    assert [part.sum() for part in batch["loss_mask"][0].split([10, 1, 16])] == [2, 0, 9]
    with pytest.raises(ValueError, match=r"no answer starts within data\.seq_length"):
        sft(tmp_path, records[1:2], seq_length=16)


def test_a_template_that_writes_the_date_gets_the_runs_first_day(tmp_path):
    tokenizer = marking(tmp_path, "{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    for day, written in {"2025-03-01": "01 Mar 2025", "2025-03-02": "02 Mar 2025"}.items():
        store = SupervisedData(tokenizer, cache_dir=str(tmp_path), started=day).load()
        assert written in tokenizer.ids_to_text(store[0].tolist())


@pytest.mark.parametrize("kind", ["marking", "bytes", "words"])
@pytest.mark.parametrize("seed", range(4))
def test_a_long_text_gets_the_tokens_of_one_call(tmp_path, monkeypatch, kind, seed):
    monkeypatch.setattr(long_text, "WINDOW", 1024)
    tokenizer = marking(tmp_path) if kind == "marking" else Tokenizer(kind)
    draw = random.Random(seed)
    words = ["plum", " ", " ", "\n", "é", "果", "</s>", "statement", "a", "a" * 333, "\n" * 77, " " * 1500][: 9 + seed]
    text = "".join(draw.choices(words, [50] * 9 + [1] * seed, k=4000))
    whole = tokenizer.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    parts = list(long_text.tokens_of(tokenizer.tokenizer, (text[at : at + 700] for at in range(0, len(text), 700))))
    ids, starts, ends = (np.concatenate(column).tolist() for column in zip(*parts, strict=True))
    assert len(parts) > 4
    assert ids == whole["input_ids"]
    assert list(zip(starts, ends, strict=True)) == whole["offset_mapping"]
    assert tokenizer.encode([text], markers=True)[0].tolist() == tokenizer.tokenizer(text)["input_ids"]
