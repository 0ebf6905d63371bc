"""What all recipes' data share: tokenising once, and the held-out split. It imports no NeMo."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from nemo_distloss._console import progress
from nemo_distloss._environment import cache_folder
from nemo_distloss._errors import is_refusal
from nemo_distloss.data.chat.render import Rendered
from nemo_distloss.data.files.paths import (
    DataFile,
    data_files,
    held_out_paths,
    paths_of,
    reads_by_split,
    training_paths,
)
from nemo_distloss.data.files.record import Record
from nemo_distloss.data.tokens.findings import Findings
from nemo_distloss.data.tokens.store import Ids, Store, cached, digests
from nemo_distloss.data.tokens.tokenizer import TextTokenizer
from nemo_distloss.upgrade import FORMAT, rules_of

_Tokens = TypeVar("_Tokens")
_CACHE_VERSION = 4  # raise it when the same file would be tokenised differently


class Samples:
    """A recipe's files as tokens, and the samples that are cut from them.

    ``options`` holds the keys of the recipe's ``data`` group that only one subclass has. ``run_format`` and the ISO
    date ``started`` are those of the run. ``epochs`` sets the trainer's steps. With ``fills_epochs``, masked filler
    completes each epoch's last step, which would otherwise begin the next epoch.
    """

    module_name: ClassVar[str]  # of its data module, in ``stored``
    columns: ClassVar[tuple[str, ...]]  # keys that it reads, by which a CSV file's header is found
    reads_prose = False  # running text, of which the end is held out, and not a random part

    def __init__(
        self,
        tokenizer: TextTokenizer,
        path: str | None = None,
        seq_length: int = 128,
        micro_batch_size: int = 8,
        global_batch_size: int = 8,
        validation_fraction: float = 0.05,
        max_validation_samples: int | None = 1024,
        seed: int = 0,
        cache_dir: str | None = None,
        options: dict[str, Any] | None = None,
        validation_path: str | None = None,
        format: str | None = None,
        run_format: int = FORMAT,
        started: str | None = None,
        epochs: float | None = None,
        fills_epochs: bool = False,
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.path = path
        self.seq_length = seq_length
        self.seed = seed
        self.micro_batch_size = micro_batch_size
        self.global_batch_size = global_batch_size
        self.validation_fraction = validation_fraction
        self.max_validation_samples = max_validation_samples or sys.maxsize
        self.epochs = epochs
        self.fills_epochs = fills_epochs
        self.cache_dir = cache_dir
        self.options = dict(options or {})
        self.validation_path = validation_path
        self.format = format
        self.run_format = run_format
        self.started = date.fromisoformat(started) if started else date.today()
        self._inputs: dict[Path, object] = {}  # what each store's tokens were made from

    def tokenise(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        """The sequences to store, from the user's files or, without any, from the default data."""
        raise NotImplementedError

    def tokenising_options(self) -> object:
        """Whatever ``tokenise`` depends on, besides the files and the tokenizer."""
        return None

    def samples_in(self, store: Store) -> int:
        raise NotImplementedError

    @cached_property
    def longest_sample(self) -> int:
        """In positions."""
        return self.seq_length

    def sample(self, index: int, draw: int = 0) -> Any:
        """``draw`` tells apart the times that a sample is used, for what is random about it."""
        raise NotImplementedError

    def sequences(self, index: int) -> dict[str, Rendered]:
        """A sample for a person to read: the sequences that the model gets, by their names."""
        raise NotImplementedError

    def token_counts(self, store: Store) -> tuple[int, int | None]:
        """All tokens, and those that are scored, if the loss is over a fixed set of tokens."""
        return len(store.tokens), None

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        return default_collate(samples)

    def records(self, files: list[DataFile], findings: Findings, default: Iterable[Record] = ()) -> Iterator[Record]:
        sources = (file.records(self.columns) for file in each_of(files)) if files else [default]
        for records in sources:
            for record in records:
                findings.records += 1
                yield record

    @property
    def goes_on_with_old_data(self) -> bool:
        """Whether these are the data of a run that an earlier release began, which today's checks must not stop."""
        return not rules_of(self.run_format).refuses_records and self.validation_fraction < 1

    def with_tokens(
        self, records: Iterable[Record], findings: Findings, tokens_of: Callable[[Record], _Tokens]
    ) -> Iterator[tuple[Record, _Tokens | None]]:
        """``None`` for a record that an earlier release took and this one refuses. It keeps its place in the run."""
        first_refusal = None
        has_tokens = False
        for record in records:
            try:
                tokens = tokens_of(record)
                has_tokens = True
            except ValueError as error:
                if not (self.goes_on_with_old_data and is_refusal(error)):
                    raise
                first_refusal = first_refusal or error
                findings.note(f"A new run would be refused: {first_refusal}")
                findings.count("{} records are refused by this release, and teach nothing from here on", record)
                tokens = None
            yield record, tokens
        if first_refusal and not has_tokens:
            raise first_refusal

    def _sequences(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        if len(files) > 1:
            findings.note(f"{len(files):,} files are read, from {files[0].path.name} to {files[-1].path.name}.")
        if notes := [file.note for file in files if file.note]:
            findings.note(notes[0])
        yield from self.tokenise(files, findings)

    def _stored(self, path: str | None, paths: list[Path]) -> Store:
        files = [] if path is None else data_files(path, self.format, self.reads_prose, paths)
        origin = [
            (str(file.resolve()), digest, *how) for (file, *how), digest in zip(files, digests(paths), strict=True)
        ]
        tokenizer = self.tokenizer.tokenizer
        day = str(self.started) if "strftime_now" in str(tokenizer.chat_template) else None
        rules = _CACHE_VERSION, self.tokenizer.digest, str(tokenizer.special_tokens_map), day
        key = self.module_name, origin or sys.version, rules, self.tokenising_options()
        cache = Path(self.cache_dir).expanduser() if self.cache_dir else cache_folder() / "tokens"
        findings = Findings(names_files=len(files) > 1)
        store = cached(cache, key, path or "the default data", self._sequences(files, findings), findings)
        self._inputs[store.folder] = [(digest, file_format) for _, digest, file_format, _ in origin] or sys.version
        return store

    @property
    def _knows_splits(self) -> bool:
        return reads_by_split(self.run_format, self.validation_fraction)

    def load(self) -> Store:
        if self.path is None:
            return self._stored(None, [])
        return self._stored(self.path, training_paths(self.path, self.validation_path, self._knows_splits))

    def num_samples(self) -> int:
        """Those of ``data.path``, and then those that are used of ``data.validation_path``."""
        return len(self.training) + len(self.held_out)

    def locate(self, index: int) -> tuple[Store, int]:
        """The store that holds a sample, and its index there."""
        count = self.samples_in(self.store)
        return (self.store, index) if index < count else (self.stores[1], index - count)

    def _records_in(self, store: Store) -> int:
        """Or, of running text, its samples."""
        return self.samples_in(store) - len(store.continuing)

    def _samples_of(self, store: Store, records: np.ndarray) -> np.ndarray:
        """A record's samples stay together, so that none of them is both trained on and held out."""
        if not len(store.continuing):
            return records
        firsts = np.delete(np.arange(self.samples_in(store) + 1), store.continuing)
        return np.array([sample for record in records for sample in range(*firsts[record : record + 2])], np.int64)

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        count = self._records_in(self.store)
        if self.validation_path is not None:
            held = min(self.max_validation_samples, self._records_in(self.stores[1]))
            training = np.arange(self.samples_in(self.store))
            return training, len(training) + self._samples_of(self.stores[1], np.arange(held))
        held = min(self.max_validation_samples, int(np.ceil(count * self.validation_fraction)))
        order = np.arange(count) if self.reads_prose or held == count else np.random.default_rng(0).permutation(count)
        return self._samples_of(self.store, order[: count - held]), self._samples_of(self.store, order[count - held :])

    @cached_property
    def _held_out_files(self) -> list[Path]:
        return held_out_paths(self.validation_path, self.path, self._knows_splits) if self.validation_path else []

    def tokenise_and_split(self) -> None:
        self.store = self.load()
        self.stores = [self.store]
        if self._held_out_files:
            self.stores.append(self._stored(self.validation_path, self._held_out_files))
        self.training, held_out = self._split()
        self.held_out = held_out.tolist()

    def _left_out(self) -> list[str]:
        if self.path is None:
            return []
        used = {
            path.resolve() for path in (*training_paths(self.path, None, self._knows_splits), *self._held_out_files)
        }
        return [path.name for path in paths_of(self.path) if path.resolve() not in used]

    def remarks(self) -> Iterator[str]:
        """What a person should know about how the files were read."""
        if left := self._left_out():
            yield f"Left out, as other splits: {', '.join(left[:3])}{f' and {len(left) - 3} more' * (len(left) > 3)}."
        yield from self.store.notes
        for store in self.stores[1:]:
            if (count := self.samples_in(store)) > len(self.held_out):
                yield f"In {self.validation_path}: data.max_validation_samples takes the first of {count:,} samples."
            yield from (f"In {self.validation_path}: {note}" for note in store.notes if note not in self.store.notes)

    @property
    def inputs_digest(self) -> str:
        """Of the files and the tokenizer. It tells changed data from changed rules for tokenising them."""
        return hashlib.sha256(json.dumps([self.tokenizer.digest, *self._inputs.values()]).encode()).hexdigest()

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to be resumed. ``content`` is a digest of the tokens."""
        records = len(self.training) - int(np.isin(self.training, self.store.continuing).sum())
        split = {"samples": records, "seq_length": self.seq_length, "seed": self.seed}
        options = {name: value for name, value in self.options.items() if name != "packed"}
        content = " ".join(store.digest for store in self.stores)
        return {"content": content, "global_batch_size": self.global_batch_size, **split, **options}

    def padded_length(self, length: int) -> int:
        return length


def each_of(files: list[DataFile]) -> Iterator[DataFile]:
    """With a progress bar, since each of many shards may be read too soon to show its own."""
    return iter(progress(files, "Tokenising", unit=" files", disable=len(files) == 1))
