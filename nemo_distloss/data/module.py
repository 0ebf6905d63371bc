"""The Lightning side of our data: the order of samples, resuming, and lengths that the layout can split."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import lightning.pytorch as pl
import numpy as np
import torch
from nemo.collections.common.tokenizers import TokenizerSpec
from nemo.lightning import io
from nemo.lightning.data import WrappedDataLoader
from nemo.lightning.pytorch.plugins import MegatronDataSampler
from torch.utils.data import Dataset

from nemo_distloss._console import say
from nemo_distloss._numbers import round_up
from nemo_distloss._storable import storable
from nemo_distloss.data.epochs import set_steps
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.samples.corpus import BertSamples, TextSamples
from nemo_distloss.data.samples.preference import PreferenceSamples, RewardSamples
from nemo_distloss.data.samples.supervised import SupervisedSamples
from nemo_distloss.data.samples.triplets import TripletSamples
from nemo_distloss.data.tokens.tokenizer import TextTokenizer
from nemo_distloss.distributed.sequence import zigzag_multiple
from nemo_distloss.losses.batch import Batch
from nemo_distloss.models.layers.specs import gpt_layers
from nemo_distloss.nemo.callback import loss_callback
from nemo_distloss.nemo.validation import collate_with_filler
from nemo_distloss.upgrade import rules_of


class _Dataset(Dataset[Any]):
    def __init__(self, length: int, get: Callable[[int], Any]) -> None:
        self.length = length
        self.get = get

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.get(index)


class DataModule(Samples, pl.LightningDataModule, io.IOMixin):
    """The ``n``-th training sample depends only on the data, the seed and ``n``, and not on the layout."""

    _epoch: tuple[int, np.ndarray] | None = None

    @cached_property
    def data_sampler(self) -> MegatronDataSampler:
        return MegatronDataSampler(self.seq_length, self.micro_batch_size, self.global_batch_size)

    def setup(self, stage: str) -> None:
        self.tokenise_and_split()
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
        for remark in self.remarks():
            say(remark)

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
        has_megatrons_experts = config.num_moe_experts and config.transformer_layer_spec is gpt_layers
        if has_megatrons_experts and not rules_of(self.run_format).routes_no_padding:
            batch.pop("padding_mask", None)  # such a run began on Megatron's own MoE layer, which takes none
        return batch

    def _loader(self, mode: str, length: int, get: Callable[[int], Any]) -> WrappedDataLoader:
        # Samples are slices of a memory map, so worker processes would gain nothing.
        collate = self._collate_items if mode == "train" else self._collate_samples
        options = {"collate_fn": collate, "pin_memory": torch.cuda.is_available()}
        return WrappedDataLoader(mode=mode, dataset=_Dataset(length, get), **options)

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


@storable
class Tokenizer(TextTokenizer, TokenizerSpec, io.IOMixin):
    """The tokenizer that NeMo expects."""


@storable
class TextData(TextSamples, DataModule):
    """The data module of ``gpt`` and ``moe``."""


@storable
class BertData(BertSamples, DataModule):
    """The data module of ``bert``."""


@storable
class SupervisedData(SupervisedSamples, DataModule):
    """The data module of ``sft`` and ``distill``."""


@storable
class PreferenceData(PreferenceSamples, DataModule):
    """The data module of ``dpo``."""


@storable
class RewardData(RewardSamples, DataModule):
    """The data module of ``reward``."""


@storable
class TripletData(TripletSamples, DataModule):
    """The data module of ``embedding``."""
