"""The tokens that a model sees in use, and which of them it is taught. Every chat recipe gets them here."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np

from nemo_distloss.data.chat.messages import Conversation
from nemo_distloss.data.chat.template import ChatTemplate
from nemo_distloss.data.chat.texts import Span, texts_of, whole_text
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.long_text import tokens_of
from nemo_distloss.data.tokens.tokenizer import TextTokenizer


class Rendered(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # true for each token that the model learns to predict


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of the tokens that both start with."""
    length = min(len(first), len(second))
    different = first[:length] != second[:length]
    return int(different.argmax()) if different.any() else length


class Renderer:
    """A text is always tokenised whole. A token that lies across the edge of an answer belongs to the answer."""

    def __init__(self, tokenizer: TextTokenizer, findings: Findings, today: date) -> None:
        self._tokenizer = tokenizer
        self._findings = findings
        self._template = ChatTemplate(tokenizer, findings, today)
        self._added = tokenizer.tokenizer.added_tokens_decoder

    def _by_offsets(self, text: str, spans: Sequence[Span]) -> Rendered:
        starts, ends = np.array([*spans, (len(text) + 1, len(text) + 1)]).T
        ids = []
        scored = []
        for tokens in tokens_of(self._tokenizer.tokenizer, [text]):
            next_span = np.searchsorted(ends, tokens.starts, side="right")
            ids.append(tokens.ids)
            scored.append(tokens.ends > starts[next_span])
        return Rendered(np.concatenate(ids), np.concatenate(scored))

    def _by_prefixes(self, text: str, spans: Sequence[Span]) -> Rendered:
        """For tokenizers in Python, which give no offsets. No token reaches across a turn's end token."""
        (ids,) = self._tokenizer.encode([text])
        scored = np.zeros(len(ids), bool)
        character = token = 0  # where the previous span's end token is
        for start, end in spans:
            before, through = self._tokenizer.encode([text[character:start], text[character:end]])
            shared = shared_length(ids[token:], through)
            scored[token + shared_length(ids[token:], before) : token + shared + (shared < len(through))] = True
            last = self._added.get(through[-1]) if 0 < shared == len(through) else None
            if last is not None and text.endswith(last.content, 0, end):
                character = end - len(last.content)
                token += shared - 1
        return Rendered(ids, scored)

    def _tokenised(self, text: str, spans: Sequence[Span]) -> Rendered:
        return (self._by_offsets if self._tokenizer.tokenizer.is_fast else self._by_prefixes)(text, spans)

    def _noted(self, rendered: Rendered) -> Rendered:
        """Notes the added tokens that it teaches, and those at which it teaches the model to stop."""
        ids, scored = rendered
        self._findings.taught_ids |= self._added.keys() & set(ids[scored].tolist())
        last_ids = ids[scored & ~np.append(scored[1:], False)].tolist()
        self._findings.end_ids |= self._added.keys() & set(last_ids)
        return rendered

    def conversation(self, conversation: Conversation, turns: Sequence[int]) -> list[Rendered]:
        """The sequences in which these messages are scored, each once. Usually that is the one whole conversation."""
        texts = texts_of(self._template, conversation, turns, self._findings)
        return [self._noted(self._tokenised(*text)) for text in texts]

    def whole(self, conversation: Conversation) -> Rendered:
        """All that the template writes, as a reward model gets it in use. Whatever follows the prompt is scored."""
        ((ids, scored),) = self.conversation(conversation, [len(conversation.messages) - 1])
        (whole,) = self._tokenizer.encode([whole_text(self._template, conversation)])
        prompt_length = min(shared_length(ids[: scored.argmax()], whole), len(whole) - 1)
        return Rendered(whole, np.arange(len(whole)) >= prompt_length)

    def strings(self, prompt: str, answers: Sequence[str]) -> list[Rendered]:
        """The prompt joined with each answer as one document, with the answer and the end token scored."""
        tokenizer = self._tokenizer
        end = tokenizer.special("eos")
        texts = [prompt + tokenizer.without_trailing_space(answer) for answer in answers]
        joined = [self._tokenised(text, [(len(prompt), len(text))]) for text in texts]
        opening = tokenizer.missing_opening(joined[0].ids)
        if not opening and any(scored[:1].all() for _, scored in joined):  # a label needs a token before it
            opening = [tokenizer.bos_id]
        documents = []
        for ids, scored in joined:
            closing = [] if scored.any() and ids[-1] == end else [end]
            ids = np.concatenate([np.array(opening, np.int32), ids, np.array(closing, np.int32)])
            scored = np.concatenate([np.zeros(len(opening), bool), scored, np.ones(len(closing), bool)])
            documents.append(self._noted(Rendered(ids, scored)))
        return documents
