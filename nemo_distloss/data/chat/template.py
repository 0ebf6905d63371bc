"""A tokenizer's chat template, and what small trial conversations show about how it writes."""

import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from nemo_distloss.data.chat.messages import REASONING_KEYS, Message, Tools
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.tokenizer import TextTokenizer

_PLAIN_NOTE = "The tokenizer has no chat template, so messages are written as 'User: ...' and 'Assistant: ...'."
_PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\n\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content or '' }}"
    "{{ message.tool_calls | tojson if message.tool_calls }}"
    "{{ eos_token if message.role == 'assistant' }}"
    "{{ '\n\n' if message.role != 'assistant' or not loop.last }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
#: A template is a program, which can fail in any of these ways.
TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
THINK = "<think>"
END_THINK = "</think>"

# Marks are digits, which no template changes or escapes, and which no text has.
MARK = "80513279460138"
TOOL_MARK = "61940385271946"
_QUESTION_MARK = "47206918350472"
STAND_IN: Message = {"role": "assistant", "content": MARK}
_QUESTION: Message = {"role": "user", "content": _QUESTION_MARK}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
TRIAL_TOOLS = [{"type": "function", "function": {"name": TOOL_MARK, "description": "?", "parameters": _PARAMETERS}}]
_ARGUMENTS = {"key": MARK}
_CALL_ID = "abcdefghi"  # Mistral's templates want nine characters
_PIECES = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)  # so that <think> and </think> have nothing in common


def _trial_call(content: str | None, arguments: object) -> Message:
    function = {"name": "trial", "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function, **function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


class Frame(NamedTuple):
    """What a template writes around a last answer. The first two follow the header of the assistant's turn."""

    opening: str  # only in the generation prompt, such as <think>
    lead_in: str  # only once the turn is answered, such as a space or an empty thought
    closing: str  # after the answer, through its end token
    surplus: str  # after that


class CallForm(NamedTuple):
    """The forms of a tool call that a template writes correctly."""

    empty_contents: list[str | None]  # of "" and None, for a message that is only a call
    takes_objects: bool  # as arguments
    takes_strings: bool


class ChatTemplate:
    """A template that writes the date gets ``today``, so that a run's tokens do not change at midnight."""

    def __init__(self, tokenizer: TextTokenizer, findings: Findings, today: date) -> None:
        self._tokenizer = tokenizer
        self._findings = findings
        self._today = today
        self._plain = None
        if not tokenizer.tokenizer.chat_template:
            self._plain = "".join(tokenizer.ids_to_tokens(tokenizer.markers[0])) + _PLAIN_TEMPLATE
        self.knows_think = bool(re.search("</?think>", str(tokenizer.tokenizer.chat_template)))
        added = tokenizer.tokenizer.added_tokens_decoder.values()
        self._added = tuple(token.content for token in added)
        self.special_tokens = tuple(sorted((token.content for token in added if token.special), key=len, reverse=True))
        self.special = re.compile("|".join(map(re.escape, self.special_tokens)) or "(?!)")

    def render(self, messages: list[Message], tools: Tools = None, prompts: bool = False) -> str:
        return self._tokenizer.tokenizer.apply_chat_template(
            messages,
            tools,
            chat_template=self._plain,
            add_generation_prompt=prompts,
            tokenize=False,
            strftime_now=self._today.strftime,
        )

    def _tried(self, *messages: Message, tools: Tools = None, before: Sequence[Message] = ()) -> str:
        """The text of a question and these messages, or nothing if the template does not take them."""
        try:
            return self.render([*before, _QUESTION, *messages], tools)
        except TEMPLATE_ERRORS:
            return ""

    def _split_closing(self, closing: str) -> tuple[str, str]:
        specials = list(self.special.finditer(closing))
        ends = [match for match in specials if match[0] == self._tokenizer.tokenizer.eos_token] or specials
        if closing.strip() and not ends and not closing.rstrip().endswith(self._added):
            self._findings.note("The chat template ends an answer with no special token, so none teaches it to stop.")
        end = ends[0].end() if ends else len(closing.rstrip())
        return closing[:end], closing[end:]

    @cached_property
    def frame(self) -> Frame:
        before, found, closing = self.render([_QUESTION, STAND_IN]).rpartition(MARK)
        if not found:
            raise ValueError("it does not write what the assistant says")
        if self._plain:
            self._tokenizer.special("eos")
            self._findings.note(_PLAIN_NOTE)
            self._findings.chat["template"] = self._plain
        prompt = self.render([_QUESTION], prompts=True)
        prompt, before = (text.rpartition(_QUESTION_MARK)[2] for text in (prompt, before))
        pieces = zip(_PIECES.findall(prompt), _PIECES.findall(before), strict=False)
        header = sum(len(piece) for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pieces))
        return Frame(prompt[header:], before[header:], *self._split_closing(closing))

    @cached_property
    def reasoning_key(self) -> str | None:
        """The field of a message that the template writes as its reasoning. Some write it only before a call."""
        answers = [{"role": "assistant", "content": "?"}, _trial_call("", {})]
        return next(
            (key for each in answers for key in REASONING_KEYS if MARK in self._tried(each | {key: MARK})), None
        )

    @cached_property
    def lists_tools(self) -> bool:
        """Some do so only inside a system prompt."""
        system = {"role": "system", "content": "?"}
        return any(TOOL_MARK in self._tried(tools=TRIAL_TOOLS, before=before) for before in ([], [system]))

    @cached_property
    def call_form(self) -> CallForm | None:
        """``None`` if it writes no tool calls."""

        def written(content: str | None, arguments: Any) -> str:
            return self._tried(_trial_call(content, arguments), tools=TRIAL_TOOLS)

        spelt = json.dumps(_ARGUMENTS)
        objects = {content: written(content, _ARGUMENTS) for content in ("", None)}
        objects = {content: text for content, text in objects.items() if MARK in text and str(_ARGUMENTS) not in text}
        strings = {content: text for content in ("", None) if spelt in (text := written(content, spelt))}
        if not (texts := objects or strings):
            return None
        fewest = min(text.count("None") for text in texts.values())  # Jinja prints a null as None
        contents = [content for content, text in texts.items() if text.count("None") == fewest]
        return CallForm(contents, bool(objects), bool(strings))

    def _next_header(self, answer: Message, follower: Message, tools: Tools = None) -> str | None:
        """The first special token between these two messages."""
        between = self._tried(answer, follower, tools=tools).rpartition(MARK)[2].rpartition(_QUESTION_MARK)[0]
        match = self.special.search(between)
        return match and match[0]

    @cached_property
    def answer_end(self) -> str:
        """What ends an answer. Where the template writes nothing, a model stops at the next header, as GLM does."""
        end = self.frame.closing or self._next_header(STAND_IN, _QUESTION)
        return end or self._tokenizer.ids_to_tokens([self._tokenizer.special("eos")])[0]

    @cached_property
    def call_end(self) -> str:
        """Likewise for a tool call, after which another header follows."""
        if self.frame.closing or self.call_form is None:
            return self.answer_end
        arguments = _ARGUMENTS if self.call_form.takes_objects else json.dumps(_ARGUMENTS)
        call = _trial_call(self.call_form.empty_contents[0], arguments)
        result = _QUESTION | {"role": "tool", "tool_call_id": _CALL_ID}
        return self._next_header(call, result, TRIAL_TOOLS) or self.answer_end
