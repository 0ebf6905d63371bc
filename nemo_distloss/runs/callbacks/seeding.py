"""Makes a run's randomness a function of its seed: the first weights, and each step's dropout."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
from megatron.core import tensor_parallel
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io
from torch import Tensor

from nemo_distloss._storable import storable
from nemo_distloss.data.samples.base import Samples
from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.weights import Piece, fill, initialise
from nemo_distloss.models.checkpoint.weights import ADAPTER_IN, ADAPTER_OUT, read_checkpoint
from nemo_distloss.models.family import EMBEDDING, HEAD
from nemo_distloss.models.hub.load import Weights
from nemo_distloss.models.layers.frozen_head import check_learnable
from nemo_distloss.models.layers.lora import LoraModel, first_adapter_weight
from nemo_distloss.nemo.callback import loss_callback, real_vocabulary

_Given = Callable[[str, tuple[int, ...], int], Tensor]  # a whole weight by its key, its place and its most rows


def _given_weight_of(piece: Piece, given: _Given) -> Tensor | None:
    """``None`` for LoRA's adapters, which no source has."""
    return None if piece.key.endswith((ADAPTER_IN, ADAPTER_OUT)) else given(piece.key, piece.place, piece.shape[0])


def _check_frozen_head(model: LoraModel, data: Samples, given: _Given) -> None:
    key = EMBEDDING if model.config.share_embeddings_and_output_weights else HEAD
    check_learnable(given(key, (), real_vocabulary(model)), data.store.chat["taught_ids"], data.tokenizer.tokenizer)


@storable
class Seeding(pl.Callback, io.IOMixin):
    """Draws the first weights alike at every layout, or takes them from the Hugging Face model ``source``.

    It also reads a ``checkpoint`` that NeMo cannot restore, because either it or this run has LoRA's adapters.
    ``lora_scale`` is that of the checkpoint's.
    """

    def __init__(
        self, seed: int, source: str | None = None, checkpoint: str | None = None, lora_scale: float | None = None
    ) -> None:
        self.seed = seed
        self.source = source
        self.checkpoint = checkpoint
        self.lora_scale = lora_scale

    def _given_weights(self) -> _Given | None:
        if self.source:
            weights = Weights(self.source)
            return lambda key, place, _: weights.get(key, place)
        if self.checkpoint:
            tensors = read_checkpoint(Path(self.checkpoint) / "weights", self.lora_scale)
            return lambda key, place, rows: tensors[key][place][:rows]  # the padding of its vocabulary may differ
        return None

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if not (trainer.ckpt_path or trainer.strategy.restore_config):
            given = self._given_weights()
            if given is not None and isinstance(pl_module, LoraModel) and isinstance(trainer.datamodule, Samples):
                _check_frozen_head(pl_module, trainer.datamodule, given)
            self._fill(trainer, given)

    def set_weights(self, trainer: nl.Trainer) -> None:
        self._fill(trainer, self._given_weights())

    def _fill(self, trainer: nl.Trainer, given: _Given | None) -> None:
        pl_module = trainer.lightning_module
        for model in map(language_model, trainer.strategy.megatron_parallel):
            if given is None:
                initialise(model, self.seed, real_vocabulary(pl_module))
            else:
                fill(model, partial(_given_weight_of, given=given))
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
