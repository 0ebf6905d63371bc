"""Queries with a positive and hard negatives. Batch sizes count examples."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.data.bundled import docstring_pairs
from nemo_distloss.data.chat.render import Rendered
from nemo_distloss.data.files.paths import DataFile
from nemo_distloss.data.files.record import Record
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.samples.packing import padded
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.store import Ids, Store

_SPELLS_A_LIST = re.compile(r"""\s*\[\s*(['"].*['"]\s*)?\]\s*""", re.DOTALL)
_ID_BYTES = 7


class Example(NamedTuple):
    texts: list[np.ndarray]  # the query, its positive and its negatives, of which filler is empty
    positive_ids: list[int]  # of that positive, and of the record's further ones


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


class TripletSamples(Samples):
    """An example is its query, its first positive and its first negatives. Missing negatives are masked filler.

    Its options may have ``query_prompt`` and ``document_prompt``, ``lower_case``, and a false ``pools_prompt``.
    """

    module_name = "TripletData"
    columns = ("query", "anchor", "pos_doc", "pos", "positive")

    @property
    def rows(self) -> int:
        return 2 + self.options["num_hard_negatives"]

    @property
    def _prompts(self) -> list[str]:
        """Of each row of an example."""
        return [self.options.get("query_prompt", ""), *[self.options.get("document_prompt", "")] * (self.rows - 1)]

    @property
    def _stored_rows(self) -> int:
        """The last has the ids of the further positives, as bytes."""
        return self.rows + 1

    def _encode(self, query: str, documents: list[str]) -> list[np.ndarray]:
        texts = [self._prompts[0] + query, *(self._prompts[1] + document for document in documents)]
        return self.tokenizer.encode(
            [text.lower() for text in texts] if self.options.get("lower_case") else texts, True
        )

    @cached_property
    def _prompt_lengths(self) -> list[int]:
        """As sentence-transformers counts them: with the opening marker, and 0 without a prompt."""
        closing = len(self.tokenizer.markers[1])
        alone = self._encode("", [""] * (self.rows - 1))
        return [len(ids) - closing if prompt else 0 for prompt, ids in zip(self._prompts, alone, strict=True)]

    def tokenising_options(self) -> object:
        return self.seq_length, self.rows, self._prompts[:2], self.options.get("lower_case", False)

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        if (longest := max(self._prompt_lengths)) + 1 >= self.seq_length:
            raise ValueError(
                f"a prompt of {longest} tokens leaves no room for a text in data.seq_length = {self.seq_length}"
            )
        for record in self.records(files, findings, docstring_pairs()):
            query, positives, negatives = read_example(record)
            documents = [positives[0], *negatives][: self.rows - 1]
            encoded = self._encode(query, documents + positives[1:])
            rows = encoded[: 1 + len(documents)]
            events = {
                "were cut to data.seq_length": max(map(len, rows)) > self.seq_length,
                "have too few negatives, and get filler": len(rows) < self.rows,
                "have more texts than are used": len(positives) > 1 or len(negatives) > self.rows - 2,
            }
            for event, happened in events.items():
                if happened and files:
                    findings.count(f"{{}} examples {event}", record)
            findings.cut_tokens += sum(max(0, len(row) - self.seq_length) for row in rows)
            yield from map(self._cut, rows)
            yield from [np.empty(0)] * (self.rows - len(rows))
            yield np.frombuffer(b"".join(_digest(self._cut(row)) for row in encoded[len(rows) :]), np.uint8)

    def _cut(self, row: np.ndarray) -> np.ndarray:
        """The closing marker stays."""
        return np.append(row[:-1][: self.seq_length - 1], row[-1:])

    def samples_in(self, store: Store) -> int:
        return len(store) // self._stored_rows

    @cached_property
    def longest_sample(self) -> int:
        return max(
            int(np.diff(store.offsets).reshape(-1, self._stored_rows)[:, : self.rows].max()) for store in self.stores
        )

    def sample(self, index: int, draw: int = 0) -> Example:
        store, index = self.locate(index)
        rows = [store[index * self._stored_rows + row] for row in range(self._stored_rows)]
        digests = rows.pop().astype(np.uint8).reshape(-1, _ID_BYTES)
        return Example(rows, [text_id(rows[1]), *(int.from_bytes(digest.tobytes(), "big") for digest in digests)])

    def sequences(self, index: int) -> dict[str, Rendered]:
        names = ["query", "positive", *(f"negative {number}" for number in range(1, self.rows - 1))]
        texts = zip(names, self.sample(index).texts, strict=True)
        return {name: Rendered(ids, np.zeros(len(ids), bool)) for name, ids in texts if len(ids)}

    def token_counts(self, store: Store) -> tuple[int, None]:
        return int(np.diff(store.offsets).reshape(-1, self._stored_rows)[:, : self.rows].sum()), None

    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        samples = [example.texts for example in examples]
        most = max(len(example.positive_ids) for example in examples)
        rows = [row if len(row) else np.array([self.tokenizer.pad_id]) for sample in samples for row in sample]
        length = self.padded_length(max(map(len, rows)))
        ids = padded(rows, length, self.tokenizer.pad_id)
        batch = {
            "input_ids": ids,
            "attention_mask": padded([np.ones_like(row) for row in rows], length),
            "token_type_ids": torch.zeros_like(ids),
            "negative_mask": torch.tensor([[len(row) > 0 for row in sample] for sample in samples])[:, 2:],
            "positive_ids": torch.tensor([ids + ids[:1] * (most - len(ids)) for _, ids in examples]).squeeze(1),
            "query_ids": torch.tensor([text_id(sample[0]) for sample in samples]),
        }
        if not self.options.get("pools_prompt", True):
            starts = torch.tensor(self._prompt_lengths * len(samples))
            batch["pooling_mask"] = batch["attention_mask"] * (torch.arange(length) >= starts[:, None])
        return batch


def _digest(tokens: np.ndarray) -> bytes:
    return hashlib.blake2b(tokens.astype(np.int64).tobytes(), digest_size=_ID_BYTES).digest()


def text_id(tokens: np.ndarray) -> int:
    return int.from_bytes(_digest(tokens), "big")
