"""Preference pairs, as rows or packed. Batch sizes count pairs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.data.bundled import synthetic_pairs
from nemo_distloss.data.module import DataModule, listed
from nemo_distloss.data.packing import collate_sequences
from nemo_distloss.data.pairs import read_pair
from nemo_distloss.data.records import Record, records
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

    def tokenising_options(self) -> object:
        return self.seq_length

    def tokenise(self, path: Path | None, notes: Notes) -> Iterable[Sequence[int]]:
        tokenizer = self.tokenizer
        limit = self.seq_length + 1  # the last token is only a label
        cut: dict[str, list[int]] = {"the start of the prompt": [], "the end of an answer": []}
        count = 0
        plain_template = False
        for record in synthetic_pairs() if path is None else records(path):
            pair = read_pair(record, tokenizer.tokenizer)
            count += 1
            plain_template |= pair.templated and not tokenizer.tokenizer.chat_template
            prompt = tokenizer.encode([pair.prompt], markers=not pair.templated)[0] or [tokenizer.bos_id]
            ending = [] if pair.templated else [tokenizer.special("eos")]
            answers = [answer + ending for answer in tokenizer.encode(pair.answers)]
            longest = max(map(len, answers))
            kept = min(len(prompt), max(limit // 2, limit - longest))
            for lines, is_cut in zip(cut.values(), (kept < len(prompt), kept + longest > limit), strict=True):
                lines.extend([record.line] * is_cut)
            if not all(answers):
                raise record.error("an answer has no tokens left")
            yield prompt[-kept:]
            yield from (answer[: limit - kept] for answer in answers)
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
        batch = collate_sequences(columns, self.padded_length, self.options["packed"])
        if self.reference is not None:
            batch["ref_log_probs"] = self.reference[[sample.index_ for sample in samples]].flatten()
        return batch


def _own_reference(record: Record) -> Sequence[int]:
    """The two fp64 numbers under TRL's keys, as the int32 that a store holds."""
    values = [record.get(f"ref_{name}_logps") for name in ("chosen", "rejected")]
    if values == [None, None]:
        return []
    if not all(type(value) in (int, float) and -np.inf < value <= 0 for value in values):
        raise record.error(f"'ref_chosen_logps' and 'ref_rejected_logps' must be numbers up to 0, got {values}")
    return np.array(values, np.float64).view(np.int32).tolist()
