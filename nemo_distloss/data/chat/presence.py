"""Checks that a template writes all that a record says, by rendering it with marks in place of its parts.

To look for the parts themselves would not do: an answer's text may well name the tool or repeat the reasoning.
"""

import re
from collections.abc import Callable, Iterator

from nemo_distloss.data.chat.forms import Unwritten, reasoning_field
from nemo_distloss.data.chat.messages import REASONING_KEYS, Conversation, Message, with_functions
from nemo_distloss.data.chat.template import MARK, TOOL_MARK, TRIAL_TOOLS, ChatTemplate

_MARKS = re.compile(MARK + r"\d{9}")


class _Marks:
    """Each mark stands for a part of a message, and has the error for a template that leaves that part out."""

    def __init__(self) -> None:
        self._parts: dict[str, tuple[int, Unwritten]] = {}

    def new(self, turn: int, error: Unwritten) -> str:
        mark = f"{MARK}{len(self._parts):09}"
        self._parts[mark] = turn, error
        return mark

    def in_calls(self, message: Message, turn: int) -> Message:
        def mark(name: str) -> str:
            return self.new(turn, Unwritten(f"the call of {name} in message {turn + 1}"))

        return with_functions(message, lambda function: function | {"name": mark(function["name"])})

    def missing_from(self, text: str) -> Iterator[tuple[str, int, Unwritten]]:
        written = set(_MARKS.findall(text))
        return ((mark, turn, error) for mark, (turn, error) in self._parts.items() if mark not in written)


def _marked_in_prompt(message: Message, turn: int, marks: _Marks) -> Message:
    if message.get("tool_calls"):  # whose text some templates take for reasoning, and drop later
        return marks.in_calls(message, turn)
    if not message["content"].strip():
        return message
    return message | {"content": marks.new(turn, Unwritten(f"message {turn + 1}, of the role {message['role']}"))}


def check_prompts(template: ChatTemplate, conversation: Conversation, last: int) -> None:
    """Of the turns up to ``last``. A template may drop what the assistant has answered since, as at inference."""
    if not last:
        return
    marks = _Marks()
    messages = [_marked_in_prompt(message, turn, marks) for turn, message in enumerate(conversation.messages[:last])]
    tools = conversation.tools and TRIAL_TOOLS
    prompt = template.render(messages, tools, prompts=True)
    if tools and TOOL_MARK not in prompt and (template.lists_tools or template.call_form is None):
        raise Unwritten("the record's 'tools'")
    for mark, turn, error in marks.missing_from(prompt):
        answers = (later for later in range(turn + 1, last) if messages[later]["role"] == "assistant")
        if mark not in template.render(messages[: next(answers, last)], tools, prompts=True):
            raise error


def check_answer(template: ChatTemplate, message: Message, turn: int, written: Callable[[Message], str]) -> None:
    """Of a scored turn's calls, and of the reasoning in its fields. ``written`` gives an answer's text in that turn."""
    marks = _Marks()
    marked = message
    if reasoning_field(message).strip():
        remedy = "remove it" if template.reasoning_key else "move it into 'content', or remove it"
        mark = marks.new(turn, Unwritten(f"the reasoning of message {turn + 1}", remedy))
        marked = marked | {key: mark for key in REASONING_KEYS if key in message}
    if message.get("tool_calls"):
        marked = marks.in_calls(marked, turn)
    if marked is not message:
        for *_, error in marks.missing_from(written(marked)):
            raise error
