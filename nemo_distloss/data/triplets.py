"""Queries with a positive and hard negatives. Batch sizes count examples."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.data.bundled import docstring_pairs
from nemo_distloss.data.module import DataModule, listed
from nemo_distloss.data.packing import padded
from nemo_distloss.data.records import Record, records
from nemo_distloss.data.store import Notes
from nemo_distloss.stored import storable


def _texts(record: Record, value: Any, name: str) -> list[str]:
    texts = [record.text(item, name) for item in (value if isinstance(value, list) else [value])]
    return [text.strip() for text in texts if text.strip()]


def read_example(record: Record) -> tuple[str, list[str], list[str]]:
    """The query, positives and negatives, under the keys of NeMo, FlagEmbedding or sentence-transformers."""
    query = record.text(record.require("query", "anchor"), "the query").strip()
    positives = _texts(record, record.require("pos_doc", "pos", "positive"), "a positive")
    negatives = _texts(record, record.get("neg_doc", "neg", "negative", "negatives") or [], "a negative")
    numbered = sorted((int(key[9:]), key) for key in record.fields if key.startswith("negative_") and key[9:].isdigit())
    negatives += [text for _, key in numbered for text in _texts(record, record.get(key) or [], "a negative")]
    if not (query and positives):
        raise record.error(f"the {'positive' if query else 'query'} is empty")
    return query, positives, negatives


@storable
class TripletData(DataModule):
    """An example is its query, its first positive and its first negatives. Missing negatives are masked filler."""

    @property
    def rows(self) -> int:
        return 2 + self.options["num_hard_negatives"]

    def tokenising_options(self) -> object:
        return self.seq_length, self.rows

    def tokenise(self, path: Path | None, notes: Notes) -> Iterable[Sequence[int]]:
        events = (
            "were cut to data.seq_length",
            "have too few negatives, and get filler",
            "have more texts than are used",
        )
        lines: dict[str, list[int]] = {event: [] for event in events}
        count = 0
        for record in docstring_pairs() if path is None else records(path):
            (query, positives, negatives), count = read_example(record), count + 1
            rows = self.tokenizer.encode([query, positives[0], *negatives][: self.rows], markers=True)
            unused = len(positives) > 1 or len(negatives) > self.rows - 2
            for event, happened in zip(
                events, (max(map(len, rows)) > self.seq_length, len(rows) < self.rows, unused), strict=True
            ):
                lines[event].extend([record.line] * happened)
            yield from (row[:-1][: self.seq_length - 1] + row[-1:] for row in rows)  # the closing marker stays
            yield from [[]] * (self.rows - len(rows))
        if path is not None:
            notes.extend(
                f"{len(where)} of {count} examples {event} ({listed(where)})."
                for event, where in lines.items()
                if where
            )

    def num_samples(self) -> int:
        return len(self.store) // self.rows

    def sample(self, index: int, draw: int = 0) -> list[np.ndarray]:
        return [self.store[index * self.rows + row] for row in range(self.rows)]

    def collate(self, samples: list[list[np.ndarray]]) -> dict[str, Tensor]:
        rows = [row if len(row) else np.array([self.tokenizer.pad_id]) for sample in samples for row in sample]
        length = self.padded_length(max(map(len, rows)))
        ids = padded(rows, length, self.tokenizer.pad_id)
        return {
            "input_ids": ids,
            "attention_mask": padded([np.ones_like(row) for row in rows], length),
            "token_type_ids": torch.zeros_like(ids),
            "negative_mask": torch.tensor([[len(row) > 0 for row in sample] for sample in samples])[:, 2:],
            "positive_ids": torch.tensor([text_id(sample[1]) for sample in samples]),
        }


def text_id(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.tobytes(), digest_size=7).digest(), "big")
