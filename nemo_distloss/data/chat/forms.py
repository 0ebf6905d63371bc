"""Gives each message the form that the chat template expects: of its tool calls, and of its reasoning."""

import json
from typing import Any

from nemo_distloss.data.chat.messages import REASONING_KEYS, Conversation, Message, with_functions
from nemo_distloss.data.chat.template import END_THINK, THINK, CallForm, ChatTemplate
from nemo_distloss.data.record import shown


class Unwritten(Exception):
    """The template leaves out a part of the conversation. The message says which, and what can be done."""

    def __init__(self, what: str, remedy: str = "remove that from the record") -> None:
        super().__init__(f"the chat template does not write {what}: give data.chat_template=FILE, or {remedy}")


def _arguments(given: Any, form: CallForm, turn: int) -> Any:
    if not isinstance(given, str):
        return given if form.takes_objects else json.dumps(given, ensure_ascii=False)
    if not form.takes_objects:
        return given
    try:
        return json.loads(given.strip() or "{}", strict=False)
    except ValueError:
        if form.takes_strings:
            return given
        raise Unwritten(f"the arguments in message {turn + 1}, {shown(given)}", "make them valid JSON") from None


def _with_calls_in_form(message: Message, template: ChatTemplate, turn: int) -> Message:
    if not message.get("tool_calls"):
        return message
    if (form := template.call_form) is None:
        raise Unwritten(f"the tool call in message {turn + 1}")
    if not message["content"] and message["content"] not in form.empty_contents:
        message = message | {"content": form.empty_contents[0]}
    return with_functions(message, lambda each: each | {"arguments": _arguments(each.get("arguments", {}), form, turn)})


def reasoning_field(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def _with_reasoning_in_form(message: Message, template: ChatTemplate) -> Message:
    """A template that has a field for it would write an empty thought before the one in the content."""
    if message["role"] != "assistant":
        return message
    reasoning = reasoning_field(message)
    thought, has_one, rest = (message["content"] or "").lstrip().partition(END_THINK)
    if not reasoning and has_one and thought.startswith(THINK) and template.knows_think and template.reasoning_key:
        return message | {template.reasoning_key: thought.removeprefix(THINK).strip("\n"), "content": rest.lstrip("\n")}
    return message | {template.reasoning_key: reasoning} if reasoning and template.reasoning_key else message


def in_expected_form(conversation: Conversation, template: ChatTemplate) -> Conversation:
    messages = [
        _with_reasoning_in_form(_with_calls_in_form(message, template, turn), template)
        for turn, message in enumerate(conversation.messages)
    ]
    return conversation._replace(messages=messages)
