"""Writes a conversation through the tokenizer's chat template, and finds the assistant's turns in the text."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from nemo_distloss.data.findings import Findings
from nemo_distloss.data.messages import Message
from nemo_distloss.data.record import Record
from nemo_distloss.data.tokenizer import Tokenizer

Span = tuple[int, int]  # of characters
PLAIN_NOTE = "The tokenizer has no chat template, so messages are written as 'User: ...' and 'Assistant: ...'."
_PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\n\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content or '' }}"
    "{{ message.tool_calls | tojson if message.tool_calls }}"
    "{{ eos_token if message.role == 'assistant' }}"
    "{{ '\n\n' if message.role != 'assistant' or not loop.last }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_MARK = "80513279460138"  # an answer that no template changes, and that no text has
_STAND_IN: Message = {"role": "assistant", "content": _MARK}


class Conversation(NamedTuple):
    record: Record
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


class ChatTemplate:
    """A template that writes the date gets ``today``, so that a run's tokens do not change at midnight."""

    def __init__(self, tokenizer: Tokenizer, findings: Findings, today: date) -> None:
        self._tokenizer = tokenizer
        self._findings = findings
        self._today = today
        self._plain = None
        if not tokenizer.tokenizer.chat_template:
            self._plain = "".join(tokenizer.ids_to_tokens(tokenizer.markers[0])) + _PLAIN_TEMPLATE
        specials = [token.content for token in tokenizer.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)")

    def _render(self, messages: list[Message], tools: object, prompts: bool = False) -> str:
        return self._tokenizer.tokenizer.apply_chat_template(
            messages,
            tools,
            chat_template=self._plain,
            add_generation_prompt=prompts,
            tokenize=False,
            strftime_now=self._today.strftime,
        )

    @cached_property
    def _closing(self) -> tuple[str, str]:
        """What the template writes after a last answer: up to its end token, and after that."""
        _, found, closing = self._render([{"role": "user", "content": "?"}, _STAND_IN], None).rpartition(_MARK)
        if not found:
            raise ValueError("it does not write what the assistant says")
        if self._plain:
            self._tokenizer.special("eos")
            self._findings.note(PLAIN_NOTE)
            self._findings.chat["template"] = self._plain
        specials = list(self._special.finditer(closing))
        ends = [match for match in specials if match[0] == self._tokenizer.tokenizer.eos_token] or specials
        if ends:
            self._findings.chat["end_id"] = self._tokenizer.tokens_to_ids([ends[0][0]])[0]
        else:
            self._findings.note("The chat template ends an answer with no special token, so none teaches it to stop.")
        end = ends[0].end() if ends else len(closing.rstrip() or closing)
        return closing[:end], closing[end:]

    def _around(self, conversation: Conversation, turn: int) -> list[str]:
        """What the whole conversation has before a stand-in for this turn's message, and after it."""
        messages = conversation.messages
        return self._render([*messages[:turn], _STAND_IN, *messages[turn + 1 :]], conversation.tools).split(_MARK)

    def _start(self, conversation: Conversation, text: str, turn: int) -> int | None:
        """After the prompt, as generation would get it. Some templates write that differently once it is answered."""
        if turn and text.startswith(prompt := self._render(conversation.messages[:turn], conversation.tools, True)):
            return len(prompt)
        around = self._around(conversation, turn)
        if len(around) == 2 and text.startswith(around[0].rstrip()):
            return len(around[0] if text.startswith(around[0]) else around[0].rstrip())
        return None

    def _end(self, conversation: Conversation, text: str, turn: int) -> int | None:
        """After the end token. Some templates write a turn differently once another follows."""
        closing, surplus = self._closing
        is_last = turn == len(conversation.messages) - 1
        answered = text if is_last else self._render(conversation.messages[: turn + 1], conversation.tools)
        if text.startswith(answered):
            return len(answered) - len(surplus) if answered.endswith(surplus) else len(answered.rstrip())
        around = self._around(conversation, turn)
        if len(around) != 2:
            return None
        after = around[1]
        if closing and after.startswith(closing):
            rest = after[len(closing) :]
        else:
            end_token = self._special.match(after.lstrip())
            rest = after.lstrip()[end_token.end() :] if end_token else after
        return len(text) - len(rest) if text.endswith(rest) else None

    def write(self, conversation: Conversation, turns: Sequence[int]) -> tuple[str, list[Span]]:
        """The whole conversation's text, and where in it the messages with these indices are."""
        record = conversation.record
        try:
            text = self._render(conversation.messages, conversation.tools)
            found = [(self._start(conversation, text, turn), self._end(conversation, text, turn)) for turn in turns]
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise record.error(f"the chat template cannot write this conversation: {error}") from None
        spans: list[Span] = []
        for turn, (start, end) in zip(turns, found, strict=True):
            if start is None or end is None or not (spans[-1][1] if spans else 0) <= start < end:
                raise record.error(
                    f"message {turn + 1}, the assistant's, cannot be found in what the chat template writes, "
                    "so it cannot be scored"
                )
            spans.append((start, end))
        record.text(text, "the conversation")
        template = str(self._plain or self._tokenizer.tokenizer.chat_template)
        if conversation.tools and "tools" not in template:
            self._findings.count("{} records have tools, which the chat template does not write", record)
        if "tool_calls" not in template and any(message.get("tool_calls") for message in conversation.messages):
            self._findings.count("{} records have tool_calls, which the chat template does not write", record)
        return text, spans
