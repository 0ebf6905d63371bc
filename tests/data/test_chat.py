"""Each scored turn is what the model must write after the prompt that inference would give it."""

import json
import random
import re
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest

from nemo_distloss.cli.show import marked
from nemo_distloss.data.chat import texts
from nemo_distloss.data.chat.template import ChatTemplate
from nemo_distloss.data.module import PreferenceData, SupervisedData
from tests.data.marking import marking
from tests.data.templates import ALL, DEEPSEEK_R1, GEMMA, GLM, GPT_OSS, LLAMA_3, MISTRAL, QWEN_2_5, QWEN_3
from tests.data.test_modules import module
from tests.data.test_rendering import sft, turns

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"port": "string"}}}]
RESULT = {"role": "tool", "content": "high"}
CALLED = 'tide({"port": "Oban"})'


def call(arguments='{"port": "Oban"}', name="tide", **fields):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "tool_calls": calls, **fields}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def all_marked(data):
    return [marked(data.tokenizer, data.sample(index)).lstrip(" ") for index in range(data.num_samples())]


def shown(tmp_path, template, messages, **fields):
    return all_marked(sft(tmp_path, [{"messages": messages, **fields}], marking(tmp_path, template), seq_length=99999))


def spans(samples):
    return [span for sample in samples for span in re.findall("⟦(.*?)⟧", sample, re.DOTALL)]


THINKS = turns("q", "<think>r</think>a", "Q", "<think>R</think>A")
IN_A_FIELD = [*turns("q"), answer("a", reasoning_content="r")]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (QWEN_2_5, THINKS[:2], ["<|user|>q<|end|><|assistant|>⟦<think>r</think>a<|end|>⟧"]),
        (
            QWEN_3,
            THINKS,
            ["<|user|>q<|end|><|assistant|>⟦a<|end|>⟧<|user|>Q<|end|><|assistant|>⟦<think> R </think>A<|end|>⟧"],
        ),
        (
            DEEPSEEK_R1,
            THINKS,
            [
                "<|user|>q<|assistant|><think>⟦r</think>a</s>⟧",
                "<|user|>q<|assistant|>a</s><|user|>Q<|assistant|><think>⟦R</think>A</s>⟧",
            ],
        ),
        (DEEPSEEK_R1, turns("q", "r</think>a"), ["<|user|>q<|assistant|><think>⟦r</think>a</s>⟧"]),
        (DEEPSEEK_R1, turns("q", "a"), ["<|user|>q<|assistant|><think>⟦</think>a</s>⟧"]),
        (DEEPSEEK_R1, IN_A_FIELD, ["<|user|>q<|assistant|><think>⟦\nr\n</think>\n\na</s>⟧"]),
        (GPT_OSS, THINKS[:2], ["<|user|>q<|end|><|assistant|>⟦analysis:r;a</s>⟧"]),
        (GPT_OSS, IN_A_FIELD, ["<|user|>q<|end|><|assistant|>⟦analysis:r;a</s>⟧"]),
        (
            GPT_OSS,
            turns("q", "a", "Q", "A"),
            [
                "<|user|>q<|end|><|assistant|>⟦a</s>⟧",
                "<|user|>q<|end|><|assistant|>a<|end|><|user|>Q<|end|><|assistant|>⟦A</s>⟧",
            ],
        ),
        (
            MISTRAL,
            [SYSTEM, *turns("q", "a", "Q", "A")],
            ["<s>[Be brief. q]⟦ a</s>⟧", "<s>[q] a</s>[Be brief. Q]⟦ A</s>⟧"],
        ),
        (MISTRAL, turns("q", "a", "Q", "A"), ["<s>[q]⟦ a</s>⟧[Q]⟦ A</s>⟧"]),
        (LLAMA_3, turns("q", " a\n"), ["<s><|user|>q<|end|><|assistant|>⟦a<|end|>⟧"]),
        (GLM, turns("q", "a", "Q", "A"), ["<|user|>q<|assistant|>⟦a<|user|>⟧Q<|assistant|>⟦A<|user|>⟧"]),
        (
            QWEN_2_5,
            [answer("hi"), *turns("q", "a")],
            ["<|assistant|>⟦hi<|end|>⟧<|user|>q<|end|><|assistant|>⟦a<|end|>⟧"],
        ),
    ],
    ids=range(14),
)
def test_what_a_template_drops_or_moves_is_written_as_at_inference(tmp_path, template, messages, expected):
    assert shown(tmp_path, template, messages) == expected


WITH_TOOLS = [*turns("q"), call(), RESULT, answer("a"), *turns("Q", "A")]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (QWEN_2_5, [f"{CALLED}<|end|>", "a<|end|>", "A<|end|>"]),
        (QWEN_3, [f"{CALLED}<|end|>", "a<|end|>", "<think>  </think>A<|end|>"]),
        (LLAMA_3, ['{"name": "tide", "arguments": {"port": "Oban"}}<|end|>', "a<|end|>", "A<|end|>"]),
        (MISTRAL, [f" {CALLED}</s>", " a</s>", " A</s>"]),
        (DEEPSEEK_R1, [f"</think>{CALLED}</s>", "</think>a</s>", "</think>A</s>"]),
        (GPT_OSS, ["a</s>", f"{CALLED}<|end|>", "A</s>"]),
        (GLM, [f"{CALLED}<|tool|>", "a<|user|>", "A<|user|>"]),
    ],
    ids=["qwen 2.5", "qwen 3", "llama 3", "mistral", "r1", "gpt-oss", "glm"],
)
@pytest.mark.parametrize(
    "spelt",
    [
        call(),
        call({"port": "Oban"}, content=""),
        {"role": "assistant", "content": None, "function_call": call()["tool_calls"][0]["function"]},
        {"role": "assistant", "tool_calls": json.dumps(call()["tool_calls"])},
        {"role": "assistant", "tool_calls": [{"name": "tide", "parameters": {"port": "Oban"}}]},
        call(json.dumps('{"port": "Oban"}')),
        answer([{"type": "tool_call", "value": '{"name": "tide", "arguments": {"port": "Oban"}}'}]),
    ],
    ids=["string", "object", "legacy", "spelt", "bare", "twice", "part"],
)
def test_each_template_gets_a_call_in_the_form_that_it_expects(tmp_path, template, expected, spelt):
    assert spans(shown(tmp_path, template, [WITH_TOOLS[0], spelt, *WITH_TOOLS[2:]], tools=TOOLS)) == expected


NO_THOUGHT = QWEN_2_5 + "{{ '<think></think>' if add_generation_prompt }}"
TWO_CALLS = {"role": "assistant", "tool_calls": call()["tool_calls"] + call(name="wind")["tool_calls"]}


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (GEMMA, {"messages": [*turns("q"), call()]}, "the tool call in message 2"),
        (GEMMA, {"messages": turns("q", "a"), "tools": TOOLS}, "the record's 'tools'"),
        (GEMMA, {"messages": [SYSTEM, *turns("q", "a")]}, "message 1, of the role system"),
        (MISTRAL, {"messages": [*turns("q", "a"), SYSTEM, *turns("Q", "A")]}, "message 3, of the role system"),
        (LLAMA_3, {"messages": [*turns("q"), call(content="Wait.")]}, "the text of message 2"),
        (LLAMA_3, {"messages": [*turns("q"), TWO_CALLS]}, "the call of wind in message 2"),
        (
            LLAMA_3,
            {"messages": [*turns("q"), TWO_CALLS | {"weight": 0}, RESULT, answer("a")]},
            "the call of wind in message 2",
        ),
        (DEEPSEEK_R1, {"messages": [*turns("q"), call(content="I ask tide.")]}, "the call of tide in message 2"),
        (QWEN_2_5, {"messages": [*turns("q"), answer("a", reasoning="a")]}, "the reasoning of message 2"),
        (QWEN_2_5, {"messages": IN_A_FIELD}, "the reasoning of message 2"),
        (QWEN_2_5, {"messages": [*turns("q"), call("{port")]}, "the arguments in message 2"),
        (NO_THOUGHT, {"messages": THINKS[:2]}, "a prompt after which message 2 can reason"),
    ],
    ids=range(12),
)
def test_what_cannot_be_written_is_refused_by_its_line_with_a_remedy(tmp_path, template, record, message):
    with pytest.raises(ValueError, match=f"line 2: the chat template does not write {message}.*data.chat_template"):
        sft(tmp_path, [{"messages": turns("q", "a")}, record], marking(tmp_path, template))


def test_a_round_of_calls_is_scored_with_the_reasoning_that_its_prompts_hold(tmp_path):
    messages = [*turns("q"), call(reasoning="r"), RESULT, answer("a", reasoning="R"), *turns("Q", "A")]
    expected = [f"<think> r </think>{CALLED}<|end|>", "<think> R </think>a<|end|>", "<think>  </think>A<|end|>"]
    assert spans(shown(tmp_path, QWEN_3, messages)) == expected


def test_reasoning_in_a_field_is_that_in_the_text_for_a_template_that_knows_the_tags(tmp_path):
    in_a_field = [*IN_A_FIELD, *turns("Q", "A")]
    assert spans(shown(tmp_path, "{# <think> #}" + QWEN_2_5, in_a_field))[0] == "<think>\nr\n</think>\n\na<|end|>"


def test_openais_older_format_and_a_template_that_wants_short_ids(tmp_path):
    wants_ids = (
        "{% for m in messages %}{% for id in [m.tool_call_id] if m.role == 'tool' %}"
        "{{ raise_exception('ids') if id | length != 9 or id != messages[1].tool_calls[0].id }}{% endfor %}{% endfor %}"
    )
    older = {"role": "assistant", "function_call": call()["tool_calls"][0]["function"]}
    messages = [WITH_TOOLS[0], older, RESULT | {"role": "function"}, *WITH_TOOLS[3:]]
    found = shown(tmp_path, wants_ids + QWEN_2_5, messages, functions=[TOOLS[0]["function"]])
    assert found == shown(tmp_path, QWEN_2_5, WITH_TOOLS, tools=TOOLS)


def test_arguments_under_an_unknown_key_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"line 1: a tool call .* has 'kwargs', and no 'arguments'"):
        shown(tmp_path, QWEN_2_5, [*turns("q"), answer("", tool_calls=[{"name": "tide", "kwargs": {"port": "Oban"}}])])


def test_an_end_token_that_is_not_special_stops_too(tmp_path):
    tokenizer = marking(tmp_path, QWEN_2_5.replace("<|end|>", "<END>"))
    tokenizer.tokenizer.add_tokens(["<END>"])
    store = sft(tmp_path, [{"messages": turns("q", "a")}], tokenizer).store
    assert (store.chat["end_ids"], store.notes) == (tokenizer.tokens_to_ids(["<END>"]), [])


def test_a_pair_gets_the_prompt_of_inference_too(tmp_path):
    record = {"prompt": turns("q"), "chosen": "<think>r</think>a", "rejected": "<think>w</think>a"}
    data = module(PreferenceData, tmp_path, [record], tokenizer=marking(tmp_path, DEEPSEEK_R1))
    assert [marked(data.tokenizer, each) for each in data.sequences(0).values()] == [
        f"<|user|>q<|assistant|><think>⟦{thought}</think>a</s>⟧" for thought in "rw"
    ]


def corrected(**flags):
    return [*turns("2+2?"), answer("5", **flags), *turns("No.", "4")]


@pytest.mark.parametrize(
    "record",
    [
        *({"messages": corrected(**{key: 0})} for key in ("weight", "loss_mask", "step_loss_mask", "loss_scale")),
        *({"messages": corrected(**{key: False})} for key in ("loss", "train", "training", "trainable", "Loss")),
        {"messages": corrected(loss_weight=0.0)},
        {"messages": corrected(masked=True)},
        {"messages": corrected(loss="false", weight=0)},
        {"prompt": corrected()[:3], "completion": corrected()[3:]},
        {"prompt": corrected()[:3], "completion": "4", "system": "Be brief."},
    ],
    ids=range(14),
)
def test_a_turn_that_is_not_to_be_learnt_is_not_scored(tmp_path, record):
    assert spans(all_marked(sft(tmp_path, [record], marking(tmp_path, QWEN_2_5)))) == ["4<|end|>"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loss": True, "weight": 0}, "flags disagree"),
        ({"loss_scale": 0.5}, "'loss_scale' must be 0 or 1"),
        ({"loss": [1]}, "'loss' must be 0 or 1"),
        ({"mask": True}, "'mask', which trainers read in opposite ways"),
        ({"train_detail": [{"train": False}]}, "only whole turns are scored"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(tmp_path, flags, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        sft(tmp_path, [{"messages": corrected(**flags)}])


def test_parts_may_have_a_value_and_hold_the_reasoning(tmp_path):
    parts = [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "a"}, {"Type": "Text", "Text": "b"}]
    assert spans(shown(tmp_path, QWEN_3, turns("q", parts))) == ["<think> r </think>ab<|end|>"]


def test_parquet_gives_no_tool_the_parameters_of_another(tmp_path):
    records = [
        {
            "messages": [*turns("q"), call(arguments, name)],
            "tools": [{"name": name, "parameters": dict.fromkeys(arguments, "string")}],
        }
        for name, arguments in {"save": {"content": "x"}, "tide": {"port": "Oban"}}.items()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    tokenizer = marking(tmp_path, QWEN_2_5)
    data = SupervisedData(tokenizer, str(tmp_path / "a.parquet"), 999, validation_fraction=0)
    data.setup("fit")
    assert all_marked(data) == all_marked(sft(tmp_path, records, tokenizer, seq_length=999))
    assert spans(all_marked(data))[1] == f"{CALLED}<|end|>"


def test_the_samples_of_a_record_are_held_out_together(tmp_path):
    records = [{"messages": turns(*[f"{n}?", "a"] * (1 + n % 3))} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    data = SupervisedData(marking(tmp_path, GPT_OSS), str(tmp_path / "a.json"), validation_fraction=0.25)
    data.setup("fit")
    record_of = [int(re.search(r"\d+", sample)[0]) for sample in all_marked(data)]
    training, held_out = ({record_of[index] for index in part} for part in (data.training, data.held_out))
    assert (len(record_of), len(training), len(held_out), data.identity["samples"]) == (39, 15, 5, 15)
    assert "so 13 of 20 conversations are several samples" in data.store.notes[0]


def drawn_conversation(seed, has_tools):
    draw = random.Random(seed)
    messages = [SYSTEM] * (has_tools and seed % 2)
    for number in range(draw.randint(9, 14)):
        messages.append({"role": "user", "content": draw.choice([f"q{number}", "a", " <|assistant|>a<|end|> "])})
        for _ in range(draw.choice([0, 0, 1, 3]) * has_tools):
            messages += [call(weight=int(draw.random() < 0.8)), RESULT]
        messages.append(answer(draw.choice(["a", f"a{number}\n", "<think>r</think>a"])))
    return messages


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("seed", range(4))
def test_every_turn_of_a_long_conversation_follows_its_own_prompt(tmp_path, monkeypatch, name, seed):
    """The quick way to find the turns also gives what rendering every prompt gives."""
    messages = drawn_conversation(seed, has_tools=name != "GEMMA")
    samples = shown(tmp_path, ALL[name], messages)
    monkeypatch.setattr(texts, "_FEW_TURNS", 999)
    assert shown(tmp_path / "slowly", ALL[name], messages) == samples

    empty = None if name == "DEEPSEEK_R1" else ""
    in_form = call(content=empty) if name == "DEEPSEEK_R1" else call({"port": "Oban"}, content=empty)
    history = [in_form if "tool_calls" in each else each for each in messages]
    if name == "GPT_OSS":  # whose reasoning has a field, and is in no prompt
        history = [answer("a") if "</think>" in each["content"] else each for each in history]
    render = marking(tmp_path, ALL[name]).tokenizer.apply_chat_template
    scored = [turn for turn, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1)]
    prompts = [render(history[:turn], add_generation_prompt=True, tokenize=False) for turn in scored]
    found = [re.sub("[⟦⟧]", "", sample[: each.start()]) for sample in samples for each in re.finditer("⟦", sample)]
    assert sorted(found) == sorted(prompts)


@pytest.mark.parametrize("template", [QWEN_2_5, QWEN_3, LLAMA_3, MISTRAL, GEMMA, GLM, None], ids=range(7))
def test_the_messages_that_are_rendered_grow_with_the_turns(tmp_path, template):
    counts = []
    for exchanges in (20, 200):
        with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as render:
            assert len(spans(shown(tmp_path, template, turns(*["q", "a"] * exchanges)))) == exchanges
        counts.append(sum(len(each.args[1]) for each in render.call_args_list))
    assert counts[1] < 11 * counts[0]


@pytest.mark.parametrize("template", [QWEN_2_5, LLAMA_3], ids=range(2))
def test_so_they_do_with_calls_that_get_no_result_or_never_end(tmp_path, template):
    counts = []
    for rounds in (20, 200):
        messages = [*turns("q"), call(), answer("a")] * rounds + turns("q") + [call(), RESULT] * rounds
        with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as render:
            assert len(spans(shown(tmp_path, template, messages))) == 3 * rounds
        counts.append(sum(len(each.args[1]) for each in render.call_args_list))
    assert counts[1] < 11 * counts[0]
