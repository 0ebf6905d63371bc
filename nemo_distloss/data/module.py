"""What our data modules share: tokenising once, the held-out split, the order of samples, and resuming."""

import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import lightning.pytorch as pl
import numpy as np
import torch
from nemo.lightning import io
from nemo.lightning.data import WrappedDataLoader
from nemo.lightning.pytorch.plugins import MegatronDataSampler
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from nemo_distloss._console import progress, say
from nemo_distloss._environment import cache_folder
from nemo_distloss._numbers import round_up
from nemo_distloss.data import format_1
from nemo_distloss.data.epochs import set_steps
from nemo_distloss.data.files import DataFile, data_files, held_out_paths, paths_of, reads_by_split, training_paths
from nemo_distloss.data.findings import Findings
from nemo_distloss.data.record import Record
from nemo_distloss.data.store import Ids, Store, cached, digests
from nemo_distloss.data.tokenizer import Tokenizer
from nemo_distloss.distributed.sequence import zigzag_multiple
from nemo_distloss.losses.batch import Batch
from nemo_distloss.models.specs import gpt_layers
from nemo_distloss.nemo.callback import loss_callback
from nemo_distloss.nemo.validation import collate_with_filler

_CACHE_VERSION = 3  # raise it when the same file would be tokenised differently


class _Samples(Dataset[Any]):
    def __init__(self, length: int, get: Callable[[int], Any]) -> None:
        self.length = length
        self.get = get

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.get(index)


class DataModule(pl.LightningDataModule, io.IOMixin):
    """The ``n``-th training sample depends only on the data, the seed and ``n``, and not on the layout.

    ``options`` holds the keys of the recipe's ``data`` group that only one subclass has. ``run_format`` and the ISO
    date ``started`` are those of the run, whose tokens must stay the same for as long as it is resumed.
    ``epochs`` sets the trainer's steps. With ``fills_epochs``, masked filler completes each epoch's last step, which
    would otherwise begin the next epoch.
    """

    columns: ClassVar[tuple[str, ...]]  # keys that it reads, by which a CSV file's header is found
    reads_prose = False  # running text, of which the end is held out, and not a random part

    def __init__(
        self,
        tokenizer: Tokenizer,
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
        run_format: int = 4,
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
        self.data_sampler = MegatronDataSampler(seq_length, micro_batch_size, global_batch_size)
        self._epoch: tuple[int, np.ndarray] | None = None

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

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        return default_collate(samples)

    def records(self, files: list[DataFile], findings: Findings, default: Iterable[Record] = ()) -> Iterator[Record]:
        sources = (file.records(self.columns) for file in each_of(files)) if files else [default]
        for records in sources:
            for record in records:
                findings.records += 1
                yield record

    def _sequences(self, files: list[DataFile], findings: Findings) -> Iterator[Ids]:
        if len(files) > 1:
            findings.note(f"{len(files):,} files are read, from {files[0].path.name} to {files[-1].path.name}.")
        if notes := [file.note for file in files if file.note]:
            findings.note(notes[0])
        yield from self.tokenise(files, findings)

    def _stored(self, path: str | None, paths: list[Path]) -> Store:
        file_format = self.format
        if path is not None and self.run_format == 1:
            file_format = file_format or format_1.file_format(path, self.reads_prose)
        files = [] if path is None else data_files(path, file_format, self.reads_prose, paths)
        origin = [
            (str(file.resolve()), digest, *how) for (file, *how), digest in zip(files, digests(paths), strict=True)
        ]
        tokenizer = self.tokenizer.tokenizer
        day = str(self.started) if "strftime_now" in str(tokenizer.chat_template) else None
        rules = _CACHE_VERSION, self.run_format, self.tokenizer.digest, str(tokenizer.special_tokens_map), day
        key = type(self).__name__, origin or sys.version, rules, self.tokenising_options()
        cache = Path(self.cache_dir).expanduser() if self.cache_dir else cache_folder() / "tokens"
        findings = Findings(names_files=len(files) > 1)
        return cached(cache, key, path or "the default data", self._sequences(files, findings), findings)

    @property
    def _knows_splits(self) -> bool:
        return reads_by_split(self.run_format, self.validation_fraction)

    def load(self) -> Store:
        if self.path is None:
            return self._stored(None, [])
        return self._stored(self.path, training_paths(self.path, self.validation_path, self._knows_splits))

    def _say_what_is_left_out(self, held_out: list[Path]) -> None:
        if self.path is None:
            return
        used = {path.resolve() for path in (*training_paths(self.path, None, self._knows_splits), *held_out)}
        if left := [path.name for path in paths_of(self.path) if path.resolve() not in used]:
            say(f"Left out, as other splits: {', '.join(left[:3])}{f' and {len(left) - 3} more' * (len(left) > 3)}.")

    def num_samples(self) -> int:
        """Those of ``data.path``, and then those that are used of ``data.validation_path``."""
        return len(self.training) + len(self.held_out)

    def locate(self, index: int) -> tuple[Store, int]:
        """The store that holds a sample, and its index there."""
        count = self.samples_in(self.store)
        return (self.store, index) if index < count else (self.stores[1], index - count)

    def _split(self) -> tuple[np.ndarray, np.ndarray]:
        count = self.samples_in(self.store)
        if self.validation_path is not None:
            held = min(self.max_validation_samples, self.samples_in(self.stores[1]))
            return np.arange(count), count + np.arange(held)
        held = min(self.max_validation_samples, int(np.ceil(count * self.validation_fraction)))
        order = np.arange(count) if self.reads_prose or held == count else np.random.default_rng(0).permutation(count)
        return order[: count - held], order[count - held :]

    def setup(self, stage: str) -> None:
        self.store = self.load()
        held_out_files = (
            held_out_paths(self.validation_path, self.path, self._knows_splits) if self.validation_path else []
        )
        self.stores = (
            [self.store, self._stored(self.validation_path, held_out_files)] if held_out_files else [self.store]
        )
        self.training, held_out = self._split()
        self.held_out = held_out.tolist()
        if not len(self.training) and stage != "validate":
            raise ValueError(
                f"{self.path} gives {self.samples_in(self.store)} samples, which leaves none to train on; "
                "add data, or lower data.seq_length or data.validation_fraction"
            )
        if not self.held_out and stage == "validate":
            raise ValueError(f"{self.validation_path or self.path} gives no samples")
        if not self.held_out and self.trainer is not None:
            self.trainer.limit_val_batches = 0
        set_steps(self.trainer, self.epochs, self._epoch_length / self.global_batch_size)
        counts = f"{len(self.training):,} samples to train on and {len(self.held_out):,} held out"
        counts = f"{len(self.held_out):,} samples to score" if stage == "validate" else counts
        say(f"Data: {self.path or 'the default'}, {counts}.")
        self._say_what_is_left_out(held_out_files)
        for note in self.store.notes:
            say(note)
        for store in self.stores[1:]:
            if (count := self.samples_in(store)) > len(self.held_out):
                say(f"In {self.validation_path}: data.max_validation_samples takes the first of {count:,} samples.")
            for note in (note for note in store.notes if note not in self.store.notes):
                say(f"In {self.validation_path}: {note}")

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to be resumed."""
        split = {"samples": len(self.training), "seq_length": self.seq_length, "seed": self.seed}
        options = {name: value for name, value in self.options.items() if name != "packed"}
        content = " ".join(store.digest for store in self.stores)
        return {"content": content, "global_batch_size": self.global_batch_size, **split, **options}

    @property
    def _epoch_length(self) -> int:
        return round_up(len(self.training), self.global_batch_size) if self.fills_epochs else len(self.training)

    def _training_sample(self, draw: int) -> tuple[Any, bool]:
        """The sample, and whether it is real."""
        epoch, position = divmod(draw, self._epoch_length)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.training)
        order = self._epoch[1]
        return self.sample(int(order[position % len(order)]), epoch), position < len(order)

    def _collate_items(self, items: list[tuple[Any, bool]]) -> Batch:
        assert self.trainer is not None
        if not all(is_real for _, is_real in items):
            return collate_with_filler(self.collate, loss_callback(self.trainer).formula, items)
        return self._collate_samples([sample for sample, _ in items])

    def _collate_samples(self, samples: list[Any]) -> Batch:
        assert self.trainer is not None
        batch = self.collate(samples)
        config: Any = self.trainer.lightning_module.config
        if self.run_format < 4 and config.num_moe_experts and config.transformer_layer_spec is gpt_layers:
            batch.pop("padding_mask", None)  # such a run began on Megatron's own MoE layer, which takes none
        return batch

    def _loader(self, mode: str, length: int, get: Callable[[int], Any]) -> WrappedDataLoader:
        # Samples are slices of a memory map, so worker processes would gain nothing.
        collate = self._collate_items if mode == "train" else self._collate_samples
        options = {"collate_fn": collate, "pin_memory": torch.cuda.is_available()}
        return WrappedDataLoader(mode=mode, dataset=_Samples(length, get), **options)

    def train_dataloader(self) -> WrappedDataLoader:
        assert self.trainer is not None
        self.data_sampler.init_global_step = self.trainer.global_step
        self.data_sampler.init_consumed_samples = self.trainer.global_step * self.global_batch_size
        steps = max(self.trainer.max_steps, self.trainer.global_step, int(self.trainer.val_check_interval)) + 1
        return self._loader("train", steps * self.global_batch_size, self._training_sample)

    def val_dataloader(self) -> WrappedDataLoader:
        return self._loader("validation", len(self.held_out), lambda index: self.sample(self.held_out[index]))

    def padded_length(self, length: int) -> int:
        """The shortest length from ``length`` up that the trainer's layout can split."""
        strategy = getattr(self.trainer, "strategy", None)
        if strategy is None:
            return length
        # Two interleaved stages are each other's next and previous, and Megatron then swaps the shapes that they send.
        if strategy.pipeline_model_parallel_size == 2 and strategy.virtual_pipeline_model_parallel_size:
            length = self.longest_sample
        tp = strategy.tensor_model_parallel_size if strategy.sequence_parallel else 1
        return round_up(length, zigzag_multiple(strategy.context_parallel_size) * tp)


def each_of(files: list[DataFile]) -> Iterator[DataFile]:
    """With a progress bar, since each of many shards may be read too soon to show its own."""
    return iter(progress(files, "Tokenising", unit=" files", disable=len(files) == 1))
