"""One turn as inference has it: the prompt that the model gets, and all that it must write after that."""

import re
from typing import NamedTuple

from nemo_distloss.data.chat.forms import Unwritten, reasoning_field
from nemo_distloss.data.chat.messages import Message, Tools
from nemo_distloss.data.chat.presence import check_answer
from nemo_distloss.data.chat.template import END_THINK, MARK, STAND_IN, THINK, ChatTemplate

_NOT_COMPARED = re.compile(r"\s+|</?think>")  # templates lay these out in their own way


class Turn(NamedTuple):
    prompt: str
    answer: str  # through its end token


def _without_layout(text: str) -> str:
    return _NOT_COMPARED.sub("", text)


def reasoning_of(message: Message) -> str:
    in_content = (message["content"] or "").rpartition(END_THINK)[0].replace(THINK, "")
    return (reasoning_field(message) or in_content).strip()


class _Question:
    """The messages before the assistant's turn with the number ``turn``, and how an answer to them is written."""

    def __init__(self, template: ChatTemplate, context: list[Message], tools: Tools, turn: int) -> None:
        self._template = template
        self._context = context
        self._tools = tools
        self._turn = turn
        self._name = f"message {turn + 1}"
        if context:
            self.prompt = template.render(context, tools, prompts=True)
        else:  # transformers renders no empty conversation
            self.prompt = self._through_header() + template.frame.opening

    def _answered(self, message: Message) -> str:
        return self._template.render([*self._context, message], self._tools)

    def _through_header(self) -> str:
        """What stands before any answer. The stand-in is the last message, so it breaks no order of roles."""
        return self._answered(STAND_IN).rpartition(MARK)[0].removesuffix(self._template.frame.lead_in)

    def _written(self, message: Message) -> str:
        """Some templates write the prompt differently once it is answered."""
        text = self._answered(message)
        before = self.prompt if text.startswith(self.prompt) else self._through_header()
        if not text.startswith(before):
            raise ValueError(f"{self._name}, the assistant's, cannot be found in what it writes")
        answer = text[len(before) :]
        frame = self._template.frame
        answer = answer.removesuffix(frame.surplus) if answer.endswith(frame.surplus) else answer.rstrip()
        end = self._template.call_end if message.get("tool_calls") else self._template.answer_end
        has_another_end = frame.closing and answer.endswith(self._template.special_tokens)
        return answer if answer.endswith(end) or has_another_end else answer + end

    def _with_whole_content(self, message: Message) -> str:
        """A template may cut the reasoning from every answer, since it is written for the earlier turns of a prompt."""
        answer = self._written(message)
        content = message["content"] or ""
        if _without_layout(content) in _without_layout(answer):
            return answer
        before, found, after = self._written(message | {"content": MARK}).partition(MARK)
        if not found:
            raise Unwritten(f"the text of {self._name}")
        whole = before + content + after
        if len(_without_layout(whole)) <= len(_without_layout(answer)):  # it has respelt the text, and cut nothing
            return answer
        if END_THINK in before:
            raise Unwritten(f"the reasoning of {self._name}")
        return whole

    def answer(self, message: Message) -> str:
        prompt_end = self.prompt.rstrip()
        if prompt_end.endswith(END_THINK) and reasoning_of(message):
            raise Unwritten(f"a prompt after which {self._name} can reason", "remove the reasoning")
        check_answer(self._template, message, self._turn, self._written)
        answer = self._with_whole_content(message)
        if not prompt_end.endswith(THINK):
            return answer
        if answer.lstrip().startswith(THINK):
            thought = answer.lstrip().removeprefix(THINK)
            return thought.removeprefix(self.prompt.rpartition(THINK)[2])
        return answer if END_THINK in answer else END_THINK + answer


def turn_of(template: ChatTemplate, context: list[Message], message: Message, tools: Tools, turn: int) -> Turn:
    question = _Question(template, context, tools, turn)
    return Turn(question.prompt, question.answer(message))
