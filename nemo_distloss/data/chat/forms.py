"""Gives each message the form that the chat template expects: of its tool calls, and of its reasoning."""

import hashlib
import json
import re
from typing import Any

from nemo_distloss.data.chat.messages import REASONING_KEYS, Conversation, Message, as_function, with_functions
from nemo_distloss.data.chat.template import END_THINK, THINK, CallForm, ChatTemplate
from nemo_distloss.data.files.record import shown

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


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
    return with_functions(message, lambda each: each | {"arguments": _arguments(each["arguments"], form, turn)})


def reasoning_field(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def _with_reasoning_in_form(message: Message, template: ChatTemplate) -> Message:
    """In the field that the template reads, or else in the text, if it knows the tags."""
    if message["role"] != "assistant":
        return message
    content = message["content"] or ""
    thought, has_one, rest = content.lstrip().partition(END_THINK)
    reasoning = reasoning_field(message)
    key = template.reasoning_key
    if key and reasoning:
        return message | {key: reasoning}
    if key and has_one and thought.startswith(THINK):
        return message | {key: thought.removeprefix(THINK).strip("\n"), "content": rest.lstrip("\n")}
    if reasoning and template.knows_think and (not has_one or reasoning.strip() in thought):
        text = content if has_one else f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{content}"
        return {name: value for name, value in message.items() if name not in REASONING_KEYS} | {"content": text}
    return message


def in_expected_form(conversation: Conversation, template: ChatTemplate) -> Conversation:
    messages = [
        _with_reasoning_in_form(_with_calls_in_form(message, template, turn), template)
        for turn, message in enumerate(conversation.messages)
    ]
    return conversation._replace(messages=messages)


def _short_id(given: object) -> str:
    return str(given) if _SHORT_ID.fullmatch(str(given)) else hashlib.sha256(str(given).encode()).hexdigest()[:9]


def in_strictest_form(conversation: Conversation) -> Conversation:
    """With tools and calls as OpenAI nests them, and with the ids of nine characters that Mistral's templates want."""
    messages = []
    unanswered: list[str] = []
    for turn, message in enumerate(conversation.messages):
        if message.get("tool_calls"):
            calls = [as_function(call) for call in message["tool_calls"]]
            unanswered = [
                _short_id(call.get("id") or (turn, place, call["function"])) for place, call in enumerate(calls)
            ]
            message = message | {
                "tool_calls": [call | {"id": id_} for call, id_ in zip(calls, unanswered, strict=True)]
            }
        elif message["role"] == "tool" and (message.get("tool_call_id") or unanswered):
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or unanswered.pop(0))}
        messages.append(message)
    return Conversation(
        conversation.record, messages, conversation.tools and list(map(as_function, conversation.tools))
    )
