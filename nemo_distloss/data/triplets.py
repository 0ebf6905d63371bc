"""Queries with a positive and hard negatives. Batch sizes count examples."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.data.bundled import docstring_pairs
from nemo_distloss.data.files import DataFile
from nemo_distloss.data.findings import Findings
from nemo_distloss.data.module import DataModule
from nemo_distloss.data.packing import padded
from nemo_distloss.data.record import Record
from nemo_distloss.data.store import Ids, Store
from nemo_distloss.stored import storable

_SPELLS_A_LIST = re.compile(r"""\s*\[\s*(['"].*['"]\s*)?\]\s*""", re.DOTALL)


def _texts(record: Record, value: Any, name: str) -> list[str]:
    if record.cells and value and _SPELLS_A_LIST.fullmatch(value):
        value = record.unpacked(value, name)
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

    columns = ("query", "anchor", "pos_doc", "pos", "positive")

    @property
    def rows(self) -> int:
        return 2 + self.options["num_hard_negatives"]

    def tokenising_options(self) -> object:
        return self.seq_length, self.rows

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        for record in self.records(files, findings, docstring_pairs()):
            query, positives, negatives = read_example(record)
            rows = self.tokenizer.encode([query, positives[0], *negatives][: self.rows], markers=True)
            events = {
                "were cut to data.seq_length": max(map(len, rows)) > self.seq_length,
                "have too few negatives, and get filler": len(rows) < self.rows,
                "have more texts than are used": len(positives) > 1 or len(negatives) > self.rows - 2,
            }
            for event, happened in events.items():
                if happened and files:
                    findings.count(f"{{}} examples {event}", record)
            yield from (
                np.append(row[:-1][: self.seq_length - 1], row[-1:]) for row in rows
            )  # the closing marker stays
            yield from [np.empty(0)] * (self.rows - len(rows))

    def samples_in(self, store: Store) -> int:
        return len(store) // self.rows

    def sample(self, index: int, draw: int = 0) -> list[np.ndarray]:
        store, index = self.locate(index)
        return [store[index * self.rows + row] for row in range(self.rows)]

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
