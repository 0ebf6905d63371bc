"""Running text, for GPT and for BERT."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nemo_distloss.data.bundled import language_reference
from nemo_distloss.data.chat.render import Rendered
from nemo_distloss.data.files.paths import DataFile
from nemo_distloss.data.files.text import blocks
from nemo_distloss.data.samples.base import Samples, each_of
from nemo_distloss.data.samples.packing import padded
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.store import Ids, Store

_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) ")


def _batches(texts: Iterator[str]) -> Iterator[list[str]]:
    """Some hundred kilobytes each, which the tokenizer spreads over its threads."""
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= 2**18:
            yield batch
            batch = []
            size = 0
    yield batch


class _Corpus(Samples):
    columns = ("text",)
    reads_prose = True

    def documents(self, files: list[DataFile], findings: Findings) -> Iterator[str]:
        """Of files that hold records."""
        if not files:
            return iter(language_reference())
        return filter(None, (record.text(record.require("text"), "'text'") for record in self.records(files, findings)))


def _is_prose(files: list[DataFile]) -> bool:
    return any(file.format == "text" for file in files)


class TextSamples(_Corpus):
    """Consecutive windows of the corpus. The last is padded and masked.

    A document starts with what the tokenizer puts there, and ends with the end token. A plain file is one document,
    and the last of them has no end.
    """

    module_name = "TextData"

    def _document(self, parts: Iterator[np.ndarray], ends: bool = True) -> Iterator[np.ndarray]:
        last = None
        for ids in filter(len, parts):
            if last is None:
                yield np.array(self.tokenizer.missing_opening(ids))
            yield ids
            last = ids[-1]
        if ends and last not in (None, self.tokenizer.eos_id):
            yield np.array([self.tokenizer.eos_id])

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        tokenizer = self.tokenizer
        if tokenizer.eos_id is None:
            tokenizer.special("eos")
        if _is_prose(files):
            for file in each_of(files):
                yield self._document(tokenizer.encode_joined(blocks(file.path)), ends=file is not files[-1])
        else:
            for batch in _batches(map(tokenizer.without_trailing_space, self.documents(files, findings))):
                yield from map(self._document, tokenizer.encode_in_parts(batch))

    def samples_in(self, store: Store) -> int:
        return -(-(len(store.tokens) - 1) // self.seq_length)

    def _window(self, index: int) -> np.ndarray:
        store, index = self.locate(index)
        return store.tokens[index * self.seq_length : (index + 1) * self.seq_length + 1]

    def sequences(self, index: int) -> dict[str, Rendered]:
        window = self._window(index)
        return {"": Rendered(window, np.arange(len(window)) > 0)}

    def token_counts(self, store: Store) -> tuple[int, int]:
        return len(store.tokens), len(store.tokens) - 1

    def sample(self, index: int, draw: int = 0) -> dict[str, Any]:
        window = self._window(index)
        tokens, labels = padded([window[:-1], window[1:]], self.seq_length)
        positions = torch.arange(self.seq_length)
        mask = (positions < len(window) - 1).float()
        return {"tokens": tokens, "labels": labels, "loss_mask": mask, "position_ids": positions}


class BertSamples(_Corpus):
    """Two consecutive runs of sentences, swapped half of the time, with tokens masked as in BERT."""

    module_name = "BertData"

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        for name in ("cls", "sep", "mask"):
            self.tokenizer.special(name)
        prose = (block for file in each_of(files) for block in blocks(file.path)) if _is_prose(files) else None
        parts = (part for text in prose or self.documents(files, findings) for part in _SENTENCE_END.split(text))
        sentences = (" ".join(part.split()) for part in parts)
        for batch in _batches(sentence + " " for sentence in sentences if sentence):
            yield from filter(len, self.tokenizer.encode(batch))

    def samples_in(self, store: Store) -> int:
        return len(store) - 1

    def _segments(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        """Sentences from ``index`` on, cut in two at a boundary and trimmed to fit."""
        trains = index < len(self.training)
        store, index = self.locate(index)
        room = self.seq_length - 3
        offsets = store.offsets
        limit = len(self.training) + 1 if trains else len(store)  # not into held-out text
        end = int(np.searchsorted(offsets, offsets[index] + room, side="right")) - 1
        end = min(max(end, index + 2), limit)
        middle = offsets[random.integers(index + 1, end)]
        first = store.tokens[offsets[index] : middle]
        second = store.tokens[middle : offsets[end]]
        first = first[-max(room // 2, room - len(second)) :]
        return [first, second[: room - len(first)]]

    def sample(self, index: int, draw: int = 0) -> dict[str, Any]:
        random, special = np.random.default_rng([self.seed, index, draw]), self.tokenizer.special
        segments, swapped = self._segments(index, random), int(random.integers(2))
        first, second = segments[::-1] if swapped else segments
        labels = np.concatenate([[special("cls")], first, [special("sep")], second, [special("sep")]])
        candidates = np.delete(np.arange(len(labels)), [0, len(first) + 1, len(labels) - 1])
        count = max(1, round(len(candidates) * self.options["mask_probability"]))
        chosen, fate = random.choice(candidates, count, replace=False), random.random(count)
        text, mask = labels.copy(), np.zeros_like(labels)
        others = random.integers(len(self.tokenizer.tokenizer), size=count)
        text[chosen] = np.where(fate < 0.8, special("mask"), np.where(fate < 0.9, others, labels[chosen]))
        mask[chosen] = 1
        types = np.arange(len(labels)) > len(first) + 1
        rows = {"text": text, "types": types, "labels": labels, "loss_mask": mask, "attention_mask": np.ones_like(mask)}
        return dict(zip(rows, padded(list(rows.values()), self.seq_length), strict=True), is_random=swapped)

    def sequences(self, index: int) -> dict[str, Rendered]:
        sample = self.sample(index)
        text, labels, mask = (
            sample[key][sample["attention_mask"] > 0].numpy() for key in ("text", "labels", "loss_mask")
        )
        return {"input": Rendered(text, mask > 0), "labels": Rendered(labels, mask > 0)}
