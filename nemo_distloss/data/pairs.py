"""Turns a preference record, in any of the usual shapes, into the text of a prompt and of two answers."""

from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from nemo_distloss.data.chat import Message, read_messages, render
from nemo_distloss.data.records import Record


class Pair(NamedTuple):
    prompt: str
    answers: list[str]  # chosen, rejected
    templated: bool  # the text already has its special tokens


def _same(first: list[Message], second: list[Message]) -> bool:
    return [(m["role"], m["content"].strip()) for m in first] == [(m["role"], m["content"].strip()) for m in second]


def _joined(record: Record, prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The prompt, then what both answers start with, which may repeat the prompt or its end."""
    if any(_same(shared[start : start + len(prompt)], prompt) for start in range(len(shared) + 1)):
        return shared
    overlap = max(n for n in range(len(prompt) + 1) if _same(prompt[len(prompt) - n :], shared[:n]))
    rest = shared[overlap:]
    if rest and rest[0]["role"] != "assistant" and prompt[-1]["role"] == "user":
        raise record.error("the answers start with a prompt of their own, which differs from the record's")
    return prompt + rest


def _conversation(
    record: Record, prompt: object, answers: dict[str, object]
) -> tuple[list[Message], list[list[Message]]]:
    chosen, rejected = (read_messages(record, value, repr(name), "assistant") for name, value in answers.items())
    shared = 0  # many sets repeat the prompt at the start of both answers
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    given = [] if prompt is None else read_messages(record, prompt, "the prompt", "user")
    context = _joined(record, given, chosen[:shared])
    if not context:
        raise record.error(
            "there is no 'prompt' or 'conversations', and the answers do not start with the same messages"
        )
    if system := record.get("system"):
        first = read_messages(record, system, "'system'", "system")
        if context[0]["role"] != "system":
            context = first + context
        elif not _same(context[:1], first):
            raise record.error("'system' differs from the conversation's own system message")
    for name, answer in zip(answers, (chosen[shared:], rejected[shared:]), strict=True):
        if [message["role"] for message in answer] != ["assistant"] or not answer[0]["content"].strip():
            raise record.error(f"after the prompt, {name!r} must be one message by the assistant that is not empty")
    return context, [chosen[shared:], rejected[shared:]]


def read_pair(record: Record, tokenizer: PreTrainedTokenizerBase) -> Pair:
    """Three strings are taken as they are. Messages, and strings with a ``system``, go through the chat template."""
    prompt = record.get("conversations") or record.get("prompt")
    answers = {name: record.require(name) for name in ("chosen", "rejected")}
    plain = record.get("system") is None and not isinstance(prompt, list | dict)
    if plain and all(isinstance(answer, str) for answer in answers.values()):
        for name, answer in answers.items():
            if not answer.strip():
                raise record.error(f"{name!r} is empty, so there is no answer to score")
        texts = [record.text(answer, repr(name)) for name, answer in answers.items()]
        return Pair(record.text(record.require("prompt"), "'prompt'"), texts, templated=False)

    context, replies = _conversation(record, prompt, answers)
    return Pair(*render(record, tokenizer, context, replies), templated=True)
