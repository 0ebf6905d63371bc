"""Turns a preference record, in any of the usual shapes, into the tokens of a prompt and of two answers."""

import numpy as np

from nemo_distloss.data.chat.messages import (
    Conversation,
    Message,
    read_messages,
    read_tools,
    same_messages,
    text_or_messages,
    with_system,
)
from nemo_distloss.data.chat.render import Renderer, shared_length
from nemo_distloss.data.files.record import Record

_ANSWERS = ("chosen", "rejected")


def _joined(record: Record, prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The prompt, then what both answers start with, which may repeat the prompt or its end."""
    if any(same_messages(shared[start : start + len(prompt)], prompt) for start in range(len(shared) + 1)):
        return shared
    overlap = max(n for n in range(len(prompt) + 1) if same_messages(prompt[len(prompt) - n :], shared[:n]))
    rest = shared[overlap:]
    if rest and rest[0]["role"] != "assistant" and prompt[-1]["role"] == "user":
        raise record.error("the answers start with a prompt of their own, which differs from the record's")
    return prompt + rest


def _parts(record: Record) -> tuple[object, list[object]]:
    """The prompt and the answers, each a string or messages."""
    prompt = record.get("conversations") or record.get("prompt")
    answers = [text_or_messages(record, record.require(name), repr(name)) for name in _ANSWERS]
    return text_or_messages(record, prompt, "the prompt"), answers


def _read_strings(record: Record) -> tuple[str, list[str]] | None:
    """The prompt and the answers, if they are three strings with no ``system`` and no ``tools``."""
    prompt, answers = _parts(record)
    is_chat = record.get("system") is not None or read_tools(record) or isinstance(prompt, list | dict)
    if is_chat or not all(isinstance(answer, str) for answer in answers):
        return None
    texts = [record.text(answer, repr(name)) for name, answer in zip(_ANSWERS, answers, strict=True)]
    for name, text in zip(_ANSWERS, texts, strict=True):
        if not text.strip():
            raise record.error(f"{name!r} is empty, so there is no answer to score")
    return record.text(record.require("prompt"), "'prompt'"), texts


def _is_one_answer(messages: list[Message]) -> bool:
    if [message["role"] for message in messages] != ["assistant"]:
        return False
    return bool(messages[0].get("tool_calls") or messages[0]["content"].strip())


def _said(message: Message) -> object:
    return message["role"], message.get("content"), message.get("tool_calls") or None


def _read_conversations(record: Record) -> list[Conversation]:
    """The prompt's messages, with each of the two answers as the last."""
    prompt, answers = _parts(record)
    chosen, rejected = (
        read_messages(record, answer, repr(name), "assistant") for name, answer in zip(_ANSWERS, answers, strict=True)
    )
    shared = 0  # many sets repeat the prompt at the start of both answers
    while shared < min(len(chosen), len(rejected)) - 1 and _said(chosen[shared]) == _said(rejected[shared]):
        shared += 1
    given = [] if prompt is None else read_messages(record, prompt, "the prompt", "user")
    context = _joined(record, given, chosen[:shared])
    if not context:
        raise record.error(
            "there is no 'prompt' or 'conversations', and the answers do not start with the same messages"
        )
    context = with_system(record, context)
    for name, answer in zip(_ANSWERS, (chosen[shared:], rejected[shared:]), strict=True):
        if not _is_one_answer(answer):
            raise record.error(f"after the prompt, {name!r} must be one message by the assistant that is not empty")
    return [Conversation(record, [*context, answer[-1]], read_tools(record)) for answer in (chosen, rejected)]


def pair_tokens(record: Record, renderer: Renderer, whole: bool = False) -> tuple[np.ndarray, list[np.ndarray]]:
    """An answer may merge with the prompt's last token. Then both start there, and so follow the same tokens.

    An answer stops at its end token. With ``whole``, it has all that the template writes for the conversation.
    """
    if strings := _read_strings(record):
        prompt, answers = strings
        both = renderer.strings(prompt, answers)
    elif whole:
        both = [renderer.whole(each) for each in _read_conversations(record)]
    else:
        both = [renderer.conversation(each, [len(each.messages) - 1])[0] for each in _read_conversations(record)]
    prompts = [ids[: scored.argmax()] for ids, scored in both]
    shared = shared_length(*prompts)
    if not shared:
        raise record.error("the two answers follow no common token of the prompt")
    return prompts[0][:shared], [ids[shared : len(ids) - scored[::-1].argmax()] for ids, scored in both]
