"""Makes a run's randomness a function of its seed: the first weights, and each step's dropout."""

import zlib
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
from megatron.core import tensor_parallel
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss._storable import storable
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.weights import fill, initialise
from nemo_distloss.models.family import EMBEDDING, HEAD
from nemo_distloss.models.hub.load import Weights
from nemo_distloss.models.layers.frozen_head import check_learnable
from nemo_distloss.models.layers.lora import LoraModel, first_adapter_weight
from nemo_distloss.models.layers.reward import RewardModel
from nemo_distloss.models.source_weights import CheckpointWeights, SourceWeights, fill_from
from nemo_distloss.nemo.callback import loss_callback, real_vocabulary


def _check_frozen_head(model: LoraModel, data: Samples, given: SourceWeights) -> None:
    key = EMBEDDING if model.config.share_embeddings_and_output_weights else HEAD
    check_learnable(
        given.get(key, ())[: real_vocabulary(model)], data.store.chat["taught_ids"], data.tokenizer.tokenizer
    )


@storable
class Seeding(pl.Callback, io.IOMixin):
    """Draws the first weights alike at every layout, or takes them from the Hugging Face model ``source``.

    It also reads a ``checkpoint`` that NeMo cannot restore, because of LoRA's adapters or a new score layer.
    ``lora_scale`` is that of the checkpoint's adapters.
    """

    def __init__(
        self, seed: int, source: str | None = None, checkpoint: str | None = None, lora_scale: float | None = None
    ) -> None:
        self.seed = seed
        self.source = source
        self.checkpoint = checkpoint
        self.lora_scale = lora_scale

    def _given_weights(self) -> SourceWeights | None:
        if self.source:
            return Weights(self.source)
        return CheckpointWeights(Path(self.checkpoint), self.lora_scale) if self.checkpoint else None

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if not (trainer.ckpt_path or trainer.strategy.restore_config):
            given = self._given_weights()
            has_frozen_head = isinstance(pl_module, LoraModel) and not isinstance(pl_module, RewardModel)
            if given is not None and has_frozen_head and isinstance(trainer.datamodule, Samples):
                _check_frozen_head(pl_module, trainer.datamodule, given)
            self._fill(trainer, given)

    def set_weights(self, trainer: nl.Trainer) -> None:
        self._fill(trainer, self._given_weights())

    def _fill(self, trainer: nl.Trainer, given: SourceWeights | None) -> None:
        pl_module = trainer.lightning_module
        for model in map(language_model, trainer.strategy.megatron_parallel):
            if given is None:
                initialise(model, self.seed, real_vocabulary(pl_module))
            else:
                fill_from(model, given, self.seed)
            if isinstance(pl_module, LoraModel):
                fill(model, partial(first_adapter_weight, seed=self.seed))
        for optimizer in trainer.optimizers:
            optimizer.reload_model_params()

    def on_train_batch_start(self, trainer: nl.Trainer, *_: object) -> None:
        """NeMo does not save its generators, so a resumed run would otherwise draw differently."""
        groups = loss_callback(trainer).groups
        place = [rank_in(groups.dp_cp), rank_in(groups.pp)]
        tensor_parallel.model_parallel_cuda_manual_seed(
            zlib.crc32(f"{self.seed} {trainer.global_step} {place}".encode())
        )
