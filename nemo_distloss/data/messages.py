"""Reads messages and tools, in the spellings of OpenAI and ShareGPT, as chat templates take them."""

import re
from typing import Any

from nemo_distloss.data.record import Record, folded, shown
from nemo_distloss.data.text import normalised

Message = dict[str, Any]
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant") | {
    "human": "user",
    "observation": "tool",
}
_OWN_KEYS = ("role", "from", "content", "value")
_USUAL_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content", "weight")  # in any letter case
_SPELLS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{.*?(['"])(role|from)\2\s*:""", re.IGNORECASE | re.DOTALL)


def _passed_on(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _passed_on(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_passed_on(inner) for inner in value]
    return normalised(value) if isinstance(value, str) else value


def text_or_messages(record: Record, value: Any, name: str) -> Any:
    """For a key that may hold either. In a CSV file both are strings."""
    spells_messages = record.cells and value and _SPELLS_MESSAGES.match(value)
    return record.unpacked(value, name) if spells_messages else value


def _content(record: Record, value: Any, name: str) -> str:
    if not isinstance(value, list):
        return record.text(value, name)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise record.error(f"{name} has a part that is not text, in {shown(value)}")
    return "".join(record.text(part.get("text"), name) for part in value)


def _message(record: Record, item: dict[str, Any], name: str) -> Message:
    fields = record.part(item)
    speaker = record.text(fields.require("role", "from"), f"a role in {name}").strip().lower()
    if speaker not in _ROLES:
        raise record.error(f"{name} has the role {speaker!r}, which is none of {', '.join(_ROLES)}")
    message: Message = {"role": _ROLES[speaker]}
    if speaker == "function_call":
        calls = _passed_on(record.unpacked(fields.require("content", "value"), f"a function_call in {name}"))
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        message |= {"content": "", "tool_calls": calls}
    elif fields.get("content", "value") is not None or not fields.get("tool_calls"):
        message["content"] = _content(record, fields.require("content", "value"), f"a message in {name}")
    elif "content" in fields.fields:
        message["content"] = None
    for key, value in item.items():
        if value is not None and folded(key) not in _OWN_KEYS:
            message[folded(key) if folded(key) in _USUAL_KEYS else key] = _passed_on(value)
    return message


def read_messages(record: Record, value: Any, name: str, role: str) -> list[Message]:
    """A string is one message by ``role``."""
    if isinstance(value, str):
        return [{"role": role, "content": record.text(value, name)}]
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise record.error(f"{name} must be a string, a message or a list of messages, got {shown(value)}")
    return [_message(record, item, name) for item in items]


def same_messages(first: list[Message], second: list[Message]) -> bool:
    def said(message: Message) -> object:
        return message["role"], (message.get("content") or "").strip(), message.get("tool_calls") or None

    return list(map(said, first)) == list(map(said, second))


def with_system(record: Record, messages: list[Message]) -> list[Message]:
    """The messages, after the record's own ``system`` if it has one."""
    if not (system := record.get("system")):
        return messages
    first = read_messages(record, system, "'system'", "system")
    if messages[0]["role"] != "system":
        return first + messages
    if not same_messages(messages[:1], first):
        raise record.error("'system' differs from the conversation's own system message")
    return messages


def read_tools(record: Record) -> list[dict[str, Any]] | None:
    tools = record.unpacked(record.get("tools") or None, "'tools'")
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise record.error(f"'tools' must be a list of objects, got {shown(tools)}")
    return _passed_on(tools) or None
