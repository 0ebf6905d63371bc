"""Preference pairs, as rows or packed. Batch sizes count pairs."""

import contextlib
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_distloss.data.bundled import synthetic_pairs
from nemo_distloss.data.chat.pairs import pair_tokens
from nemo_distloss.data.chat.render import Rendered, Renderer
from nemo_distloss.data.files.paths import DataFile
from nemo_distloss.data.files.record import Record, shown
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.samples.packing import collate_next_tokens, collate_sequences
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.store import Ids, Store


class Sample(NamedTuple):
    index_: int
    prompt: np.ndarray
    answers: tuple[np.ndarray, np.ndarray]

    def sequences(self) -> list[Rendered]:
        joined = [np.concatenate([self.prompt, answer]) for answer in self.answers]
        return [Rendered(ids, np.arange(len(ids)) >= len(self.prompt)) for ids in joined]


class PreferenceSamples(Samples):
    """A pair is stored as four sequences: prompt, chosen, rejected, and the bytes of its own reference, if any."""

    module_name = "PreferenceData"
    columns = ("chosen", "rejected")

    #: ``[pairs, 2]``, set before training if the loss needs it.
    reference: Tensor | None = None

    is_for_scores = False  # and so the last token is an input too, and there is no reference

    def tokenising_options(self) -> object:
        return self.seq_length, self.goes_on_with_old_data

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        renderer = Renderer(self.tokenizer, findings, self.started)
        limit = self.seq_length + (not self.is_for_scores)  # for log-probs, the last token is only a label
        differs = False
        if not files:
            findings.note("The pairs are synthetic: a line of the Python reference against its own words, shuffled.")
        records = self.records(files, findings, synthetic_pairs())
        tokens_of = partial(pair_tokens, renderer=renderer, whole=self.is_for_scores)
        for record, pair in self.with_tokens(records, findings, tokens_of):
            if pair is None:
                yield from (np.zeros(1), np.zeros(1), np.zeros(1), _own_reference(record))  # two equal answers
                continue
            prompt, answers = pair
            if not all(map(len, answers)):
                raise record.error("an answer has no tokens left")
            longest = max(map(len, answers))
            reference = np.empty(0) if self.is_for_scores else _own_reference(record)
            if len(reference) and len(prompt) + longest > limit and not self.goes_on_with_old_data:
                raise record.error(
                    f"the pair needs {len(prompt) + longest - 1} positions, and data.seq_length is {self.seq_length}. "
                    "Cut, it would not match its own reference log-probs: raise the length, or remove those."
                )
            kept = min(len(prompt), max(limit // 2, limit - longest))
            if kept < len(prompt):
                findings.count("To fit data.seq_length, {} pairs lost the start of the prompt", record)
            if kept + longest > limit:
                findings.count("To fit data.seq_length, {} pairs lost the end of an answer", record)
            chosen, rejected = (answer[: limit - kept] for answer in answers)
            findings.cut_tokens += 2 * (len(prompt) - kept) + sum(map(len, answers)) - len(chosen) - len(rejected)
            if np.array_equal(chosen, rejected):
                findings.count("{} pairs have the same tokens for both answers, and so teach no preference", record)
            else:
                differs = True
            yield from (prompt[-kept:], chosen, rejected, reference)
        if findings.records and not differs and not self.goes_on_with_old_data:
            raise ValueError(
                f"in none of {findings.records} pairs do the answers differ within data.seq_length = {self.seq_length}"
            )

    def samples_in(self, store: Store) -> int:
        return len(store) // 4

    @cached_property
    def longest_sample(self) -> int:
        lengths = np.concatenate([np.diff(store.offsets).reshape(-1, 4) for store in self.stores])
        return int((lengths[:, 0] + lengths[:, 1:3].max(1)).max()) - (not self.is_for_scores)

    def own_reference(self) -> Tensor | None:
        """The reference log-probs that the files bring, if every pair does."""
        given = np.concatenate([np.diff(store.offsets)[3::4] > 0 for store in self.stores])
        if not given.any():
            return None
        if not given.all():
            paths = " and ".join(filter(None, (self.path, self.validation_path)))
            raise ValueError(f"{paths}: {given.sum()} of {len(given)} pairs have reference log-probs; give all or none")
        rows = [store[4 * index + 3] for store, index in map(self.locate, range(self.num_samples()))]
        return torch.from_numpy(np.stack(rows).astype(np.int32).view(np.float64))

    def sample(self, index: int, draw: int = 0) -> Sample:
        store, place = self.locate(index)
        return Sample(index, store[4 * place], (store[4 * place + 1], store[4 * place + 2]))

    def sequences(self, index: int) -> dict[str, Rendered]:
        return dict(zip(("chosen", "rejected"), self.sample(index).sequences(), strict=True))

    def token_counts(self, store: Store) -> tuple[int, int]:
        prompts, chosen, rejected, _ = np.diff(store.offsets).reshape(-1, 4).sum(0).tolist()
        return 2 * prompts + chosen + rejected, chosen + rejected

    def collate(self, samples: list[Sample]) -> dict[str, Tensor]:
        sequences = [sequence for sample in samples for sequence in sample.sequences()]
        batch = collate_next_tokens(sequences, self.padded_length, self.options["packed"])
        if self.reference is not None:
            batch["ref_log_probs"] = self.reference[[sample.index_ for sample in samples]].flatten()
        return batch


class RewardSamples(PreferenceSamples):
    """The same pairs for a reward model, which reads each text to its end."""

    module_name = "RewardData"
    is_for_scores = True

    def collate(self, samples: list[Sample]) -> dict[str, Tensor]:
        sequences = [sequence for sample in samples for sequence in sample.sequences()]
        columns = {
            "tokens": [ids for ids, _ in sequences],
            "loss_mask": [scored for _, scored in sequences],
            "position_ids": [np.arange(len(ids)) for ids, _ in sequences],
        }
        return collate_sequences(columns, self.padded_length, self.options["packed"])


def _own_reference(record: Record) -> np.ndarray:
    """The two fp64 numbers under TRL's keys, as the int32 that a store holds."""
    values = [record.get(f"ref_{name}_logps") for name in ("chosen", "rejected")]
    if values == [None, None]:
        return np.empty(0)
    if record.cells:
        with contextlib.suppress(TypeError, ValueError):
            values = list(map(float, values))
    if not all(type(value) in (int, float) and -np.inf < value <= 0 for value in values):
        raise record.error(f"'ref_chosen_logps' and 'ref_rejected_logps' must be numbers up to 0, got {shown(values)}")
    return np.array(values, np.float64).view(np.int32)
