"""What our data modules share: tokenising once, the held-out split, the order of samples, and resuming."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from nemo.lightning import io
from nemo.lightning.data import WrappedDataLoader
from nemo.lightning.pytorch.plugins import MegatronDataSampler
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from nemo_distloss._console import say
from nemo_distloss._environment import cache_folder
from nemo_distloss._numbers import round_up
from nemo_distloss.data.store import Notes, Store, cached
from nemo_distloss.data.text import existing_file
from nemo_distloss.data.tokenizer import Tokenizer
from nemo_distloss.distributed.sequence import zigzag_multiple

_CACHE_VERSION = 1  # raise it when the same file would be tokenised differently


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

    ``options`` holds the keys of the recipe's ``data`` group that only one subclass has.
    """

    shuffle_before_split = True  # otherwise the end of the data is held out

    def __init__(
        self,
        tokenizer: Tokenizer,
        path: str | None = None,
        seq_length: int = 128,
        micro_batch_size: int = 8,
        global_batch_size: int = 8,
        validation_fraction: float = 0.05,
        max_validation_samples: int = 1024,
        seed: int = 0,
        cache_dir: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.path = path
        self.seq_length = seq_length
        self.seed = seed
        self.micro_batch_size = micro_batch_size
        self.global_batch_size = global_batch_size
        self.validation_fraction = validation_fraction
        self.max_validation_samples = max_validation_samples
        self.cache_dir = cache_dir
        self.options = dict(options or {})
        self.data_sampler = MegatronDataSampler(seq_length, micro_batch_size, global_batch_size)
        self._epoch: tuple[int, np.ndarray] | None = None

    def tokenise(self, path: Path | None, notes: Notes) -> Iterable[Sequence[int]]:
        """The sequences to store, from the user's file or from the default data."""
        raise NotImplementedError

    def tokenising_options(self) -> object:
        """Whatever ``tokenise`` depends on, besides the file and the tokenizer."""
        return None

    def num_samples(self) -> int:
        raise NotImplementedError

    def sample(self, index: int, draw: int = 0) -> Any:
        """``draw`` tells apart the times that a sample is used, for what is random about it."""
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        return default_collate(samples)

    def load(self) -> Store:
        path = None if self.path is None else existing_file(self.path)
        origin = sys.version if path is None else (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        key = _CACHE_VERSION, type(self).__name__, origin, self.tokenizer.digest, self.tokenising_options()
        cache = Path(self.cache_dir).expanduser() if self.cache_dir else cache_folder() / "tokens"
        return cached(cache, key, str(path or "the default data"), lambda notes: self.tokenise(path, notes))

    def setup(self, stage: str) -> None:
        self.store = self.load()
        count = self.num_samples()
        held = min(self.max_validation_samples, int(np.ceil(count * self.validation_fraction)))
        if count - held < 1:
            raise ValueError(
                f"{self.path} gives {count} samples, which leaves none to train on; "
                "add data, or lower data.seq_length or data.validation_fraction"
            )
        order = np.random.default_rng(0).permutation(count) if self.shuffle_before_split else np.arange(count)
        self.training = order[: count - held]
        self.held_out = order[count - held :].tolist()
        if not held and self.trainer is not None:
            self.trainer.limit_val_batches = 0
        say(f"Data: {self.path or 'the default'}, {count - held:,} samples to train on and {held:,} held out.")
        for note in self.store.notes:
            say(note)

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a run to be resumed."""
        split = {"samples": len(self.training), "seq_length": self.seq_length, "seed": self.seed}
        options = {name: value for name, value in self.options.items() if name != "packed"}
        return {"content": self.store.digest, "global_batch_size": self.global_batch_size, **split, **options}

    def _training_sample(self, draw: int) -> Any:
        epoch, position = divmod(draw, len(self.training))
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.training)
        return self.sample(int(self._epoch[1][position]), epoch)

    def _loader(self, mode: str, length: int, get: Callable[[int], Any]) -> WrappedDataLoader:
        # Samples are slices of a memory map, so worker processes would gain nothing.
        options = {"collate_fn": self.collate, "pin_memory": torch.cuda.is_available()}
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
        tp = strategy.tensor_model_parallel_size if strategy.sequence_parallel else 1
        return round_up(length, zigzag_multiple(strategy.context_parallel_size) * tp)


def listed(lines: list[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:8]))}{', ...' * (len(lines) > 8)}"
