"""Reads messages and tools, in the spellings of OpenAI and ShareGPT, as chat templates take them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from nemo_distloss.data.chat.flags import FLAGS
from nemo_distloss.data.files.record import Record, folded, shown
from nemo_distloss.data.files.text import normalised

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant") | {
    "human": "user",
    "observation": "tool",
    "function": "tool",
}
_OWN_KEYS = ("role", "from", "content", "value", "tool_calls", "function_call")
_USUAL_KEYS = ("name", "tool_call_id", "weight", *REASONING_KEYS)  # in any letter case
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # of OpenAI, Llama, LangChain and Anthropic
_KIND_OF_PART = {"text": "text", "reasoning": "reasoning", "thinking": "reasoning", "tool_call": "call"}
_SPELLS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{.*?(['"])(role|from)\2\s*:""", re.IGNORECASE | re.DOTALL)


class Conversation(NamedTuple):
    record: Record
    messages: list[Message]
    tools: Tools = None


def as_function(item: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in OpenAI's form, where it may have been bare."""
    if "function" in item:
        return {"type": "function", **item}
    function = {key: value for key, value in item.items() if key not in ("id", "type")}
    return {"type": "function", "function": function} | ({"id": item["id"]} if "id" in item else {})


def with_functions(message: Message, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Message:
    """Changes the name and arguments of each tool call, which most files wrap in a ``function``."""
    calls = [
        call | {"function": change(call["function"])} if "function" in call else change(call)
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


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


def _parts(record: Record, content: Any, name: str) -> dict[str, list[str]]:
    """The texts of a message's content, by their kind. A string is one part."""
    texts: dict[str, list[str]] = {kind: [] for kind in _KIND_OF_PART.values()}
    if not isinstance(content, list):
        return texts | {"text": [record.text(content, name)]}
    for item in content:
        part = record.part(item if isinstance(item, dict) else {"type": "text", "text": item})
        kind = _KIND_OF_PART.get(folded(str(part.get("type"))))
        if kind is None:
            raise record.error(f"{name} has a part that is not text, in {shown(content)}")
        if flags := [key for key in FLAGS if part.get(key) is not None]:
            raise record.error(f"{name} has {flags[0]!r} on a part, but only whole turns are scored: flag the message")
        texts[kind].append(record.text(part.require("text", "value", "thinking"), f"a part of {name}"))
    return texts


def _listed(record: Record, value: Any, name: str) -> list[Any]:
    value = _passed_on(record.unpacked(value or [], name))
    return value if isinstance(value, list) else [value]


def _with_arguments(fields: Record, function: dict[str, Any], name: str) -> dict[str, Any]:
    """Under the key ``arguments``, and encoded at most once."""
    rest = {key: value for key, value in function.items() if folded(key) not in _ARGUMENT_KEYS}
    if len(rest) == len(function) and (unknown := sorted(rest.keys() - {"name", "id", "type", "index"})):
        raise fields.error(f"{name} has {unknown[0]!r}, and no 'arguments'")
    arguments = fields.part(function).get(*_ARGUMENT_KEYS)
    if isinstance(arguments, str) and arguments.startswith('"'):
        arguments = fields.unpacked(arguments, name)
    in_place = function if "arguments" in function else rest
    return in_place | {"arguments": {} if arguments is None else arguments}


def _calls(fields: Record, functions: list[Any], name: str) -> list[dict[str, Any]]:
    """Those under ``tool_calls``, and ``functions``, which are bare names with their arguments."""
    name = f"a tool call in {name}"
    calls = _listed(fields, fields.get("tool_calls"), name)
    for value in (*functions, fields.get("function_call")):
        calls += [{"type": "function", "function": function} for function in _listed(fields, value, name)]
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise fields.error(f"{name} must be an object with a 'name', got {shown(call)}")
    return with_functions({"tool_calls": calls}, lambda function: _with_arguments(fields, function, name))["tool_calls"]


def _message(record: Record, item: dict[str, Any], name: str) -> Message:
    fields = record.part(item)
    speaker = record.text(fields.require("role", "from"), f"a role in {name}").strip().lower()
    if speaker not in _ROLES:
        raise record.error(f"{name} has the role {speaker!r}, which is none of {', '.join(_ROLES)}")
    message: Message = {"role": _ROLES[speaker], "content": None}
    functions = []
    if speaker == "function_call":
        functions = [fields.require("content", "value")]
    elif fields.get("content", "value") is not None or not (fields.get("tool_calls") or fields.get("function_call")):
        parts = _parts(record, fields.require("content", "value"), f"a message in {name}")
        message["content"] = "".join(parts["text"])
        message |= {"reasoning_content": "".join(parts["reasoning"])} if parts["reasoning"] else {}
        functions = parts["call"]
    if calls := _calls(fields, functions, name):
        message["tool_calls"] = calls
    elif message["content"] is None:
        raise record.error(f"a message in {name} has neither a text nor a tool call")
    for key, value in item.items():
        if value is not None and folded(key) not in _OWN_KEYS:
            value = record.text(value, repr(key)) if folded(key) in REASONING_KEYS else value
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


def read_tools(record: Record) -> Tools:
    """Those under ``tools``, or else under OpenAI's older ``functions``."""
    key = "tools" if record.get("tools") else "functions"
    tools = record.unpacked(record.get(key) or None, repr(key))
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise record.error(f"{key!r} must be a list of objects, got {shown(tools)}")
    tools = _passed_on(tools or [])
    return (tools if key == "tools" else list(map(as_function, tools))) or None
