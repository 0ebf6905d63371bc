"""Running text, for GPT and for BERT."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nemo_distloss.data.bundled import language_reference
from nemo_distloss.data.module import DataModule
from nemo_distloss.data.packing import padded
from nemo_distloss.data.records import records
from nemo_distloss.data.store import Notes
from nemo_distloss.data.text import blocks
from nemo_distloss.stored import storable

_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) ")


def _texts(path: Path | None) -> Iterator[tuple[str, bool]]:
    """Pieces of text, and whether each ends a document. A plain file is one document."""
    if path is None:
        yield from ((topic, True) for topic in language_reference())
    elif path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        for record in records(path):
            if text := record.text(record.require("text"), "'text'"):
                yield text, True
    else:
        yield from ((block, False) for block in blocks(path))


def _batches(pieces: Iterator[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    """About a megabyte each, which the tokenizer spreads over its threads."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece[0])) >= 2**20:
            yield batch
            batch, size = [], 0
    yield batch


@storable
class TextData(DataModule):
    """Consecutive windows of the corpus, with an end token after each document. The last is padded and masked."""

    shuffle_before_split = False

    def tokenise(self, path: Path | None, notes: Notes) -> Iterable[Sequence[int]]:
        if self.tokenizer.eos_id is None:
            self.tokenizer.special("eos")
        for batch in _batches(_texts(path)):
            for ids, (_, ends) in zip(self.tokenizer.encode([text for text, _ in batch]), batch, strict=True):
                yield ids + [self.tokenizer.eos_id] * ends

    def num_samples(self) -> int:
        return -(-(len(self.store.tokens) - 1) // self.seq_length)

    def sample(self, index: int, draw: int = 0) -> dict[str, Any]:
        window = self.store.tokens[index * self.seq_length : (index + 1) * self.seq_length + 1]
        tokens, labels = padded([window[:-1], window[1:]], self.seq_length)
        positions = torch.arange(self.seq_length)
        mask = (positions < len(window) - 1).float()
        return {"tokens": tokens, "labels": labels, "loss_mask": mask, "position_ids": positions}


@storable
class BertData(DataModule):
    """Two consecutive runs of sentences, swapped half of the time, with tokens masked as in BERT."""

    shuffle_before_split = False

    def tokenise(self, path: Path | None, notes: Notes) -> Iterable[Sequence[int]]:
        for name in ("cls", "sep", "mask"):
            self.tokenizer.special(name)
        sentences = (" ".join(part.split()) for text, _ in _texts(path) for part in _SENTENCE_END.split(text))
        spaced = (sentence + " " for sentence in sentences if sentence)
        while batch := list(islice(spaced, 4096)):
            yield from filter(None, self.tokenizer.encode(batch))

    def num_samples(self) -> int:
        return len(self.store) - 1

    def _segments(self, index: int, random: np.random.Generator) -> list[np.ndarray]:
        """Sentences from ``index`` on, cut in two at a boundary and trimmed to fit."""
        room, offsets = self.seq_length - 3, self.store.offsets
        limit = len(self.training) + 1 if index < len(self.training) else len(self.store)  # not into held-out text
        end = int(np.searchsorted(offsets, offsets[index] + room, side="right")) - 1
        end = min(max(end, index + 2), limit)
        middle = offsets[random.integers(index + 1, end)]
        first, second = self.store.tokens[offsets[index] : middle], self.store.tokens[middle : offsets[end]]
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
