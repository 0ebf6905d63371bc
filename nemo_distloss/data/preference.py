"""Preference pairs, as rows or packed. Batch sizes count pairs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.data.bundled import synthetic_pairs
from nemo_distloss.data.conversations import read_pair
from nemo_distloss.data.module import DataModule, listed, padded
from nemo_distloss.data.records import records
from nemo_distloss.data.store import Notes
from nemo_distloss.stored import storable


class Sample(NamedTuple):
    index_: int
    prompt: np.ndarray
    answers: tuple[np.ndarray, np.ndarray]


@storable
class PreferenceData(DataModule):
    """A pair is stored as four sequences: prompt, chosen, rejected, and the bytes of its own reference, if any."""

    #: ``[pairs, 2]``, set before training if the loss needs it.
    reference: Tensor | None = None

    def tokenising_options(self) -> Any:
        return self.seq_length

    def tokenise(self, path: Path | None, notes: Notes) -> Iterable[Sequence[int]]:
        tokenizer, room = self.tokenizer, self.seq_length + 1  # the last token is only a label
        cut: dict[str, list[int]] = {"the start of the prompt": [], "the end of an answer": []}
        count, plain_template = 0, False
        for record in synthetic_pairs() if path is None else records(path):
            pair, count = read_pair(record, tokenizer.tokenizer), count + 1
            plain_template |= pair.templated and not tokenizer.tokenizer.chat_template
            prompt = tokenizer.encode([pair.prompt], markers=not pair.templated)[0] or [tokenizer.bos_id]
            ending = [] if pair.templated else [tokenizer.special("eos")]
            answers = [answer + ending for answer in tokenizer.encode(pair.answers)]
            longest = max(map(len, answers))
            kept = min(len(prompt), max(room // 2, room - longest))
            for lines, is_cut in zip(cut.values(), (kept < len(prompt), kept + longest > room), strict=True):
                lines.extend([record.line] * is_cut)
            if not all(answers):
                raise record.error("an answer has no tokens left")
            yield prompt[-kept:]
            yield from (answer[: room - kept] for answer in answers)
            yield _own_reference(record)
        if path is None:
            notes.append("The pairs are synthetic: a line of the Python reference against its own words, shuffled.")
        if plain_template:
            notes.append(
                "The tokenizer has no chat template, so messages are written as 'User: ...' and 'Assistant: ...'."
            )
        for part, lines in cut.items():
            if lines:
                notes.append(f"To fit data.seq_length, {len(lines)} of {count} pairs lost {part} ({listed(lines)}).")

    def num_samples(self) -> int:
        return len(self.store) // 4

    def own_reference(self) -> Tensor | None:
        """The reference log-probs that the file brings, if every pair does."""
        given = np.diff(self.store.offsets)[3::4] > 0
        if given.any() and not given.all():
            raise ValueError(
                f"{self.path}: {given.sum()} of {len(given)} pairs have reference log-probs; give all or none"
            )
        rows = [self.store[4 * index + 3].astype(np.int32).view(np.float64) for index in np.flatnonzero(given)]
        return torch.from_numpy(np.stack(rows)) if rows else None

    def sample(self, index: int, draw: int = 0) -> Sample:
        return Sample(index, self.store[4 * index], (self.store[4 * index + 1], self.store[4 * index + 2]))

    def collate(self, samples: list[Sample]) -> dict[str, Tensor]:
        sequences = [(len(s.prompt), np.concatenate([s.prompt, answer])) for s in samples for answer in s.answers]
        columns = {
            "tokens": [ids[:-1] for _, ids in sequences],
            "labels": [ids[1:] for _, ids in sequences],
            "loss_mask": [np.arange(1, len(ids)) >= prompt for prompt, ids in sequences],
            "position_ids": [np.arange(len(ids) - 1) for _, ids in sequences],
        }
        real = [len(row) for row in columns["tokens"]]
        lengths = torch.tensor([self.padded_length(length) for length in real])
        positions = torch.arange(int(lengths.max()))
        batch = {key: padded(rows, len(positions)) for key, rows in columns.items()}
        batch["padding_mask"] = positions >= torch.tensor(real)[:, None]
        if self.options["packed"]:
            kept = positions < lengths[:, None]
            batch = {key: rows[kept][None] for key, rows in batch.items()}
            batch["cu_seqlens"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()[None]
        if self.reference is not None:
            batch["ref_log_probs"] = self.reference[[sample.index_ for sample in samples]].flatten()
        return batch


def _own_reference(record: Any) -> Any:
    """The two fp64 numbers under TRL's keys, as the int32 that a store holds."""
    values = [record.get(f"ref_{name}_logps") for name in ("chosen", "rejected")]
    if values == [None, None]:
        return []
    if not all(type(value) in (int, float) and -np.inf < value <= 0 for value in values):
        raise record.error(f"'ref_chosen_logps' and 'ref_rejected_logps' must be numbers up to 0, got {values}")
    return np.array(values, np.float64).view(np.int32)
