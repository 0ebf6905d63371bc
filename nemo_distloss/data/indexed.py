"""The data module for Megatron's ``.bin`` and ``.idx`` files."""

import copy
from pathlib import Path
from typing import Any

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from nemo.collections import llm

from nemo_distloss._storable import storable
from nemo_distloss.data.epochs import set_steps
from nemo_distloss.data.files.indexed import open_corpus
from nemo_distloss.data.tokens.store import digests
from nemo_distloss.nemo.signatures import with_options_of


def corpus_prefixes(data: object) -> list[str]:
    """Of every split of one of NeMo's pretraining data modules."""
    built_from = getattr(data, "build_kwargs", {})
    blends = built_from.get("blend_per_split") or [built_from.get("blend")]
    return [prefix for blend in blends if blend for prefix in blend[0]]


@storable
class IndexedData(llm.PreTrainingDataModule):
    """NeMo's module, with indices that follow its content. ``epochs`` sets the trainer's steps."""

    @with_options_of(llm.PreTrainingDataModule)
    def __init__(self, paths: Any, epochs: float | None = None, **options: Any) -> None:
        super().__init__(paths, **options)
        self.epochs = epochs

    def _training_samples(self) -> int:
        config = self.gpt_dataset_config
        prefixes, _ = config.blend or config.blend_per_split[0]
        share = config.split_matrix[0][1] if config.blend else 1
        tokens = 0
        for corpus in map(IndexedDataset, prefixes):  # whose lengths are mapped only while it lives
            tokens += int(corpus.sequence_lengths[: round(share * len(corpus))].sum(dtype="int64"))
        return (tokens - 1) // self.seq_length

    def setup(self, stage: str = "") -> None:
        prefixes = dict.fromkeys(corpus_prefixes(self))  # the held-out corpus stands for the test split too
        for prefix in prefixes:
            open_corpus(prefix)
        self.index_digest = " ".join(digests([Path(f"{prefix}.idx") for prefix in prefixes]))
        if self.epochs is not None:
            set_steps(self.trainer, self.epochs, self._training_samples() / self.global_batch_size)
        super().setup(stage)
        if self._is_scored_whole:  # Megatron would cache the first sample's mask, even that of the padded one
            self._validation_ds.masks_and_position_ids_are_cacheable = False

    @property
    def _is_scored_whole(self) -> bool:
        return isinstance(self.trainer.limit_val_batches, float)  # which is a share of the held-out file, and no count

    @property
    def gpt_dataset_config(self) -> GPTDatasetConfig:
        """Megatron keys its cached indices by the corpus's name and by the tokenizer's identifiers.

        The indices follow from the ``.idx`` file alone, so its hash joins those identifiers.
        """
        config = super().gpt_dataset_config
        config.drop_last_partial_validation_sequence = not self._is_scored_whole
        config.tokenizer = copy.copy(config.tokenizer)
        config.tokenizer.corpus = f"{self.index_digest} {self._is_scored_whole}"
        return config
