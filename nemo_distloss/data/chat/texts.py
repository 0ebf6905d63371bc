"""Lays a conversation's scored turns out in as few texts as give each of them the prompt that it has at inference."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from nemo_distloss.data.chat.forms import Unwritten, in_expected_form
from nemo_distloss.data.chat.messages import Conversation, Message
from nemo_distloss.data.chat.presence import check_prompts
from nemo_distloss.data.chat.template import END_THINK, TEMPLATE_ERRORS, ChatTemplate
from nemo_distloss.data.chat.turns import Turn, reasoning_of, turn_of
from nemo_distloss.data.findings import Findings

Span = tuple[int, int]  # of characters
_ANCHOR = "39157028464391"
_CHECKED = 2  # turns at either end of a long conversation, whose whole prompts are rendered
_FEW_TURNS = 8


class Text(NamedTuple):
    text: str
    spans: list[Span]  # that are scored


class _Layout:
    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._messages = conversation.messages
        self._tools = conversation.tools

    def _turn(self, turn: int, context: list[Message] | None = None) -> Turn:
        return turn_of(self._template, context or self._messages[:turn], self._messages[turn], self._tools, turn)

    def _forms_in_history(self, answer: str) -> Iterator[str]:
        """Once another turn follows, an answer may lose its reasoning, and an end token that ends the whole text."""
        frame = self._template.frame
        first_end = self._template.special.search(frame.closing)
        for form in (answer, answer.rpartition(END_THINK)[2].lstrip("\n"), answer.removeprefix(frame.lead_in)):
            yield form
            if first_end:
                yield form.removesuffix(frame.closing[first_end.end() :])

    def _span_at(self, text: str, start: int, answer: str) -> Span | None:
        forms = (form for form in self._forms_in_history(answer) if text.startswith(form, start))
        return next(((start, start + len(form)) for form in forms), None)

    def _span(self, text: str, turn: Turn) -> Span | None:
        return self._span_at(text, len(turn.prompt), turn.answer) if text.startswith(turn.prompt) else None

    def _exactly(self, whole: str, turns: list[Turn]) -> Iterator[Text]:
        """Each text ends in the last turn that is left, and holds those earlier ones that it has unchanged."""
        while turns:
            *earlier, last = turns
            text = last.prompt + last.answer
            last_span = len(last.prompt), len(text)
            text = whole if whole.startswith(text) else text
            whole = ""
            spans = [self._span(text, turn) for turn in earlier]
            yield Text(text, [*filter(None, spans), last_span])
            turns = [turn for turn, span in zip(earlier, spans, strict=True) if span is None]

    def _with_anchor(self, index: int) -> Message:
        """The anchor stands before any space at the end, which a template may trim."""
        message = self._messages[index]
        content = message["content"] or ""
        end = len(content.rstrip())
        return message | {"content": content[:end] + _ANCHOR + content[end:]}

    def _window(self, turn: int, question: int, previous: int) -> list[Message]:
        """A short context for a turn: the system prompt, the last question, and the calls since the previous turn."""
        system = self._messages[:1] if self._messages[0]["role"] in ("system", "developer") else []
        first = self._messages[question : question + 1] if question < previous else []
        return [*system, *first, *self._messages[max(question, previous) : turn - 1], self._with_anchor(turn - 1)]

    def _windows(self, turns: set[int]) -> Iterator[tuple[int, list[Message]]]:
        question = previous = 0
        for index, message in enumerate(self._messages):
            if index in turns:
                yield index, self._window(index, question, previous)
            if message["role"] == "user":
                question = index
            elif message["role"] == "assistant":
                previous = index

    def _by_anchors(self, whole: str, turns: Sequence[int]) -> list[Span] | None:
        """Finds the turns in linear time, or gives ``None`` if the template does not write them as in a short context.

        One rendering with an anchor in the message before each turn shows where to look.
        """
        messages = list(self._messages)
        for turn in turns:
            messages[turn - 1] = self._with_anchor(turn - 1)
        parts = self._template.render(messages, self._tools).split(_ANCHOR)
        if len(parts) != len(turns) + 1 or "".join(parts) != whole:
            return None
        spans = []
        for anchor, (turn, window) in zip(accumulate(map(len, parts)), self._windows(set(turns)), strict=False):
            prompt, answer = self._turn(turn, window)
            header = prompt.rpartition(_ANCHOR)[2]
            span = self._span_at(whole, anchor + len(header), answer) if whole.startswith(header, anchor) else None
            message = self._messages[turn]
            is_in_next_prompt = message.get("tool_calls") and reasoning_of(message)
            if span is None or (is_in_next_prompt and whole[slice(*span)] != answer):
                return None
            spans.append(span)
        return spans

    def _quickly(self, whole: str, turns: Sequence[int]) -> Text | None:
        """Rendering each turn's whole prompt is quadratic, so that is done only for the first and the last ones."""
        ends = [self._turn(turn) for turn in (*turns[:_CHECKED], *turns[-_CHECKED:])]
        (text, spans), *further = self._exactly(whole, ends)
        if further:
            return None
        try:
            middle = self._by_anchors(whole, turns[_CHECKED:-_CHECKED])
        except TEMPLATE_ERRORS:  # it does not take a short context
            return None
        if middle is None or not text.startswith(whole[: middle[-1][1]]):
            return None
        return Text(text, sorted(spans + middle))

    def texts(self, turns: Sequence[int]) -> list[Text]:
        whole = self._template.render(self._messages, self._tools)
        if len(turns) > _FEW_TURNS and (text := self._quickly(whole, turns)):
            return [text]
        return list(self._exactly(whole, [self._turn(turn) for turn in turns]))[::-1]


def texts_of(
    template: ChatTemplate, conversation: Conversation, turns: Sequence[int], findings: Findings
) -> list[Text]:
    """One text, unless the template rewrites the prompt or the end token of a turn once another follows."""
    record = conversation.record
    try:
        conversation = in_expected_form(conversation, template)
        check_prompts(template, conversation, turns[-1], findings)
        texts = _Layout(template, conversation).texts(turns)
    except Unwritten as error:
        raise record.error(str(error)) from None
    except TEMPLATE_ERRORS as error:
        raise record.error(f"the chat template cannot write this conversation: {error}") from None
    record.text(texts[-1].text, "the conversation")
    return texts
