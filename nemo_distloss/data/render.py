"""The tokens that a model sees in use, and which of them it is taught. ``sft`` and ``dpo`` both get theirs here."""

from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np

from nemo_distloss.data.chat import ChatTemplate, Conversation, Span
from nemo_distloss.data.findings import Findings
from nemo_distloss.data.long_text import tokens_of
from nemo_distloss.data.tokenizer import Tokenizer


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

    def __init__(self, tokenizer: Tokenizer, findings: Findings, today: date) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, findings, today)

    def _by_offsets(self, text: str, spans: Sequence[Span]) -> Rendered:
        ids = []
        scored = []
        for tokens in tokens_of(self._tokenizer.tokenizer, [text]):
            ids.append(tokens.ids)
            scored.append(np.zeros(len(tokens.ids), bool))
            for start, end in spans:
                scored[-1] |= (tokens.ends > start) & (tokens.starts < end)
        return Rendered(np.concatenate(ids), np.concatenate(scored))

    def _by_prefixes(self, text: str, spans: Sequence[Span]) -> Rendered:
        """For tokenizers in Python, which give no offsets."""
        (ids,) = self._tokenizer.encode([text])
        scored = np.zeros(len(ids), bool)
        for start, end in spans:
            before, through = self._tokenizer.encode([text[:start], text[:end]])
            last = shared_length(ids, through)
            scored[shared_length(ids, before) : last + (last < len(through))] = True
        return Rendered(ids, scored)

    def _tokenised(self, text: str, spans: Sequence[Span]) -> Rendered:
        return (self._by_offsets if self._tokenizer.tokenizer.is_fast else self._by_prefixes)(text, spans)

    def conversation(self, conversation: Conversation, turns: Sequence[int]) -> Rendered:
        """The ids of ``apply_chat_template``, with these messages scored."""
        return self._tokenised(*self._template.write(conversation, turns))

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
            documents.append(Rendered(ids, scored))
        return documents
