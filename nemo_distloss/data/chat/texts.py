"""Lays a conversation's scored turns out in as few texts as give each of them the prompt that it has at inference."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from nemo_distloss.data.chat.forms import Unwritten, in_expected_form, in_strictest_form
from nemo_distloss.data.chat.messages import Conversation, Message
from nemo_distloss.data.chat.presence import check_prompts
from nemo_distloss.data.chat.template import END_THINK, TEMPLATE_ERRORS, ChatTemplate
from nemo_distloss.data.chat.turns import Turn, reasoning_of, turn_of
from nemo_distloss.data.tokens.findings import Findings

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

    def _exactly(self, whole: str, turns: list[Turn]) -> list[Text]:
        """From the last turn back, each is scored in the text that holds most of it, or else ends a text of its own."""
        texts: list[Text] = []
        for turn in reversed(turns):
            found = [(span, spans) for text, spans in texts if (span := self._span(text, turn))]
            if found:
                span, spans = max(found, key=lambda each: each[0])
                spans.append(span)
            else:
                own = turn.prompt + turn.answer
                is_whole = not texts and whole.startswith(own)
                texts.append(Text(whole if is_whole else own, [(len(turn.prompt), len(own))]))
        return [Text(text, sorted(spans)) for text, spans in reversed(texts)]

    def _with_anchor(self, index: int) -> Message:
        """The anchor stands before any space at the end, which a template may trim."""
        message = self._messages[index]
        content = message["content"] or ""
        end = len(content.rstrip())
        return message | {"content": content[:end] + _ANCHOR + content[end:]}

    def _short_contexts(self, turns: set[int]) -> Iterator[tuple[int, int, list[Message]]]:
        """Each turn, the last message before it that is not the assistant's, and a context with an anchor in that.

        The context has the system prompt, the last question, and the call that the anchored message answers.
        """
        messages = self._messages
        system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
        question = start = anchored = 0
        for index, message in enumerate(messages):
            if index in turns:
                first = [messages[question]] if question < start else []
                recent = [*messages[start:anchored], self._with_anchor(anchored), *messages[anchored + 1 : index]]
                yield index, anchored, [*system, *first, *recent]
            if message["role"] == "user":
                question = start = index
            elif index and message["role"] != "assistant" and messages[index - 1]["role"] == "assistant":
                start = index - 1
            if message["role"] != "assistant":
                anchored = index

    def _anchor_places(self, whole: str, anchored: list[int]) -> dict[int, int]:
        """Where the text of each of these messages ends. Empty if an anchor changes what the template writes."""
        messages = list(self._messages)
        for index in anchored:
            messages[index] = self._with_anchor(index)
        *parts, last = self._template.render(messages, self._tools).split(_ANCHOR)
        if len(parts) != len(anchored) or "".join(parts) + last != whole:
            return {}
        return dict(zip(anchored, accumulate(map(len, parts)), strict=True))

    def _span_after_anchor(self, whole: str, place: int, turn: int, context: list[Message]) -> Span | None:
        try:
            prompt, answer = self._turn(turn, context)
        except (Unwritten, *TEMPLATE_ERRORS):  # the template does not take this short context
            return None
        header = prompt.rpartition(_ANCHOR)[2]
        return self._span_at(whole, place + len(header), answer) if whole.startswith(header, place) else None

    def _by_anchors(self, whole: str, turns: Sequence[int]) -> list[Span] | None:
        """Finds the turns in the whole text in linear time, or gives ``None`` if one needs a text of its own.

        One rendering with anchors shows where to look, and a short context shows what to look for.
        """
        contexts = list(self._short_contexts(set(turns)))
        places = self._anchor_places(whole, sorted({anchored for _, anchored, _ in contexts}))
        spans = []
        for turn, anchored, context in contexts:
            span = self._span_after_anchor(whole, places[anchored], turn, context) if places else None
            if (span := span or self._span(whole, self._turn(turn))) is None:
                return None
            message = self._messages[turn]
            if message.get("tool_calls") and reasoning_of(message) not in whole[span[0] : span[1]]:
                return None  # the prompt of the next turn may still have that reasoning
            spans.append(span)
        return spans

    def _quickly(self, whole: str, turns: Sequence[int]) -> Text | None:
        """Rendering each turn's whole prompt is quadratic, so that is done only for the first and the last ones."""
        ends = [self._turn(turn) for turn in (*turns[:_CHECKED], *turns[-_CHECKED:])]
        (text, spans), *further = self._exactly(whole, ends)
        if further:
            return None
        middle = self._by_anchors(whole, turns[_CHECKED:-_CHECKED])
        if middle is None or not text.startswith(whole[: middle[-1][1]]):
            return None
        return Text(text, sorted(spans + middle))

    def texts(self, turns: Sequence[int]) -> list[Text]:
        whole = self._template.render(self._messages, self._tools)
        if len(turns) > _FEW_TURNS and (text := self._quickly(whole, turns)):
            return [text]
        return self._exactly(whole, [self._turn(turn) for turn in turns])


def _texts(template: ChatTemplate, conversation: Conversation, turns: Sequence[int]) -> list[Text]:
    conversation = in_expected_form(conversation, template)
    check_prompts(template, conversation, turns[-1])
    return _Layout(template, conversation).texts(turns)


def texts_of(
    template: ChatTemplate, conversation: Conversation, turns: Sequence[int], findings: Findings
) -> list[Text]:
    """One text, unless the template rewrites the prompt or the end token of a turn once another follows."""
    record = conversation.record
    try:
        try:
            texts = _texts(template, conversation, turns)
        except TEMPLATE_ERRORS:
            texts = _texts(template, in_strictest_form(conversation), turns)
    except Unwritten as error:
        raise record.error(str(error)) from None
    except TEMPLATE_ERRORS as error:
        raise record.error(f"the chat template cannot write this conversation: {error}") from None
    if conversation.tools and not template.lists_tools:
        findings.count("{} records have 'tools', which this chat template does not list at inference either", record)
    record.text(texts[-1].text, "the conversation")
    return texts


def whole_text(template: ChatTemplate, conversation: Conversation) -> str:
    """What the template writes for a conversation that ``texts_of`` has taken."""

    def written(its_form: Conversation) -> str:
        expected = in_expected_form(its_form, template)
        return template.render(expected.messages, expected.tools)

    try:
        return written(conversation)
    except TEMPLATE_ERRORS:
        return written(in_strictest_form(conversation))
