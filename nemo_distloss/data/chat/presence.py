"""Checks that the prompts of a conversation hold all that the record says before an answer."""

import re
from collections.abc import Iterator

from nemo_distloss.data.chat.forms import Unwritten
from nemo_distloss.data.chat.messages import Conversation, Message, with_functions
from nemo_distloss.data.chat.template import MARK, TOOL_MARK, TRIAL_TOOLS, ChatTemplate

_MARKS = re.compile(MARK + r"\d{9}")


class _Skeleton:
    """The conversation with a mark of its own in place of each text and of each called tool's name."""

    def __init__(self, messages: list[Message]) -> None:
        self.parts: dict[str, tuple[int, str]] = {}  # by its mark: the number of its message, and what it is
        self.messages = list(self._marked(messages))

    def _mark(self, turn: int, what: str) -> str:
        mark = f"{MARK}{len(self.parts):09}"
        self.parts[mark] = turn, what
        return mark

    def _marked(self, messages: list[Message]) -> Iterator[Message]:
        for turn, message in enumerate(messages):
            if message.get("tool_calls"):  # whose text some templates take for reasoning, and drop later
                yield self._with_marked_calls(message, turn)
            elif message["content"].strip():
                yield message | {"content": self._mark(turn, f"message {turn + 1}, of the role {message['role']}")}
            else:
                yield message

    def _with_marked_calls(self, message: Message, turn: int) -> Message:
        return with_functions(
            message, lambda each: each | {"name": self._mark(turn, f"the call of {each['name']} in message {turn + 1}")}
        )


def check_prompts(template: ChatTemplate, conversation: Conversation, last: int) -> None:
    """Of the turns up to ``last``. A template may drop what the assistant has answered since, as at inference."""
    if not last:
        return
    skeleton = _Skeleton(conversation.messages[:last])
    tools = conversation.tools and TRIAL_TOOLS
    prompt = template.render(skeleton.messages, tools, prompts=True)
    if tools and TOOL_MARK not in prompt and (template.lists_tools or template.call_form is None):
        raise Unwritten("the record's 'tools'")
    written = set(_MARKS.findall(prompt))
    for mark, (turn, what) in skeleton.parts.items():
        if mark not in written:
            answers = (later for later in range(turn + 1, last) if conversation.messages[later]["role"] == "assistant")
            if mark not in template.render(skeleton.messages[: next(answers, last)], tools, prompts=True):
                raise Unwritten(what)
