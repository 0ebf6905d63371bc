"""One turn as inference has it: the prompt that the model gets, and all that it must write after that."""

import re
from collections import Counter
from typing import NamedTuple

from nemo_distloss.data.chat.forms import Unwritten, reasoning_field
from nemo_distloss.data.chat.messages import Message, Tools, functions_of
from nemo_distloss.data.chat.template import END_THINK, MARK, STAND_IN, THINK, ChatTemplate

_NOT_COMPARED = re.compile(r"\s+|</?think>")  # templates lay these out in their own way


class Turn(NamedTuple):
    prompt: str
    answer: str  # through its end token


def _bare(text: str) -> str:
    return _NOT_COMPARED.sub("", text)


def _reasoning_in_content(message: Message) -> str:
    return (message["content"] or "").rpartition(END_THINK)[0].replace(THINK, "").strip()


def reasoning_of(message: Message) -> str:
    return reasoning_field(message).strip() or _reasoning_in_content(message)


class _Question:
    """The messages before the assistant's turn with the number ``turn``, and how an answer to them is written."""

    def __init__(self, template: ChatTemplate, context: list[Message], tools: Tools, turn: int) -> None:
        self._template = template
        self._context = context
        self._tools = tools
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
        if _bare(content) in _bare(answer):
            return answer
        before, found, after = self._written(message | {"content": MARK}).partition(MARK)
        if not found:
            raise Unwritten(f"the text of {self._name}")
        whole = before + content + after
        if len(_bare(whole)) <= len(_bare(answer)):  # it has respelt the text, and cut nothing
            return answer
        if END_THINK in before:
            raise Unwritten(f"the reasoning of {self._name}")
        return whole

    def _with_reasoning(self, message: Message) -> str:
        answer = self._with_whole_content(message)
        reasoning = reasoning_field(message).strip()
        has_a_place = self._template.reasoning_key or _reasoning_in_content(message)
        if not reasoning or (has_a_place and _bare(reasoning) in _bare(answer)):
            return answer
        if THINK in answer or END_THINK in answer or not self._template.knows_think:
            raise Unwritten(f"the reasoning of {self._name}", "move it into 'content', or remove it")
        return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{answer}"

    def _check_calls(self, message: Message, answer: str) -> None:
        for name, count in Counter(function["name"] for function in functions_of(message)).items():
            if answer.count(name) < count:
                raise Unwritten(f"the call of {name} in {self._name}")

    def answer(self, message: Message) -> str:
        prompt_end = self.prompt[-99:].rstrip()
        if prompt_end.endswith(END_THINK) and reasoning_of(message):
            raise Unwritten(f"a prompt after which {self._name} can reason", "remove the reasoning")
        answer = self._with_reasoning(message)
        self._check_calls(message, answer)
        if not prompt_end.endswith(THINK):
            return answer
        if answer.lstrip().startswith(THINK):
            thought = answer.lstrip().removeprefix(THINK)
            return thought.removeprefix(self.prompt.rpartition(THINK)[2])
        return answer if END_THINK in answer else END_THINK + answer


def turn_of(template: ChatTemplate, context: list[Message], message: Message, tools: Tools, turn: int) -> Turn:
    question = _Question(template, context, tools, turn)
    return Turn(question.prompt, question.answer(message))
