"""Makes a run's randomness a function of its seed: the first weights, and each step's dropout."""

import zlib

import lightning.pytorch as pl
from megatron.core import tensor_parallel
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss.distributed.groups import rank_in
from nemo_distloss.megatron.weights import fill, initialise
from nemo_distloss.megatron.wrappers import language_model
from nemo_distloss.models.load import Weights
from nemo_distloss.nemo.callback import loss_callback, real_vocabulary
from nemo_distloss.stored import storable


@storable
class Seeding(pl.Callback, io.IOMixin):
    """Draws the first weights alike at every layout, or takes them from the Hugging Face model ``source``."""

    def __init__(self, seed: int, source: str | None = None) -> None:
        self.seed = seed
        self.source = source

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if trainer.ckpt_path or trainer.strategy.restore_config:
            return
        weights = Weights(self.source) if self.source else None
        for model in map(language_model, trainer.strategy.megatron_parallel):
            if weights is None:
                initialise(model, self.seed, real_vocabulary(pl_module))
            else:
                fill(model, lambda piece: weights.get(piece.key, piece.place))
        for optimizer in trainer.optimizers:
            optimizer.reload_model_params()

    def on_train_batch_start(self, trainer: nl.Trainer, *_: object) -> None:
        """NeMo does not save its generators, so a resumed run would otherwise draw differently."""
        groups = loss_callback(trainer).groups
        place = [rank_in(groups.dp_cp), rank_in(groups.pp)]
        tensor_parallel.model_parallel_cuda_manual_seed(
            zlib.crc32(f"{self.seed} {trainer.global_step} {place}".encode())
        )
