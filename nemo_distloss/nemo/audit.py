"""The callback that measures how unevenly NeMo's own loss weighs tokens."""

import math
from typing import Any

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections.llm.bert.loss import BERTLossReduction
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronStep
from torch import Tensor

from nemo_distloss._console import say
from nemo_distloss._storable import storable
from nemo_distloss.distributed.collectives import from_last_rank
from nemo_distloss.distributed.groups import Groups, rank_in, size_of
from nemo_distloss.losses.batch import Batch
from nemo_distloss.megatron.step.audit import unevenness


@storable
class DistLossAudit(pl.Callback, io.IOMixin):
    """Changes nothing in training, and logs ``audit/weight_ratio`` and ``audit/effective_share`` for each step.

    Both are 1 if all tokens weigh the same. At the end of training, it prints the worst step's.
    """

    def __init__(self) -> None:
        self._counts: list[Tensor] = []
        self._divides_once = False
        self._worst: dict[str, float] = {}
        #: Of the last training step, on every rank.
        self.metrics: dict[str, float] = {}

    def setup(self, trainer: nl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._groups = Groups.find()
        self._is_last_stage = rank_in(self._groups.pp) == size_of(self._groups.pp) - 1

    def on_train_batch_start(self, *_: object) -> None:
        self._counts = []

    def on_megatron_microbatch_end(self, step: MegatronStep, batch: Batch, output: Any, forward_callback: Any) -> None:
        """Virtual stages count a micro-batch several times, which changes neither metric."""
        mask = output[1] if isinstance(output, tuple) else batch.get("loss_mask")  # some models return the mask to use
        if step.forward_only or mask is None or not self._is_last_stage:
            return
        self._counts.append(mask.sum())
        returns_mean = isinstance(forward_callback, BERTLossReduction) and forward_callback.add_sop_loss
        self._divides_once = step.pl_module.config.calculate_per_token_loss and not returns_mean

    def on_train_batch_end(self, trainer: nl.Trainer, pl_module: pl.LightningModule, *_: object) -> None:
        found = unevenness(self._counts, self._groups.dp_cp, self._divides_once) if self._counts else {}
        self.metrics = from_last_rank({name: value.item() for name, value in found.items()}, self._groups.pp)
        if not self.metrics:
            raise ValueError("distloss_audit needs a loss over tokens, and this model's batches have no loss_mask")
        pl_module.log_dict(self.metrics, prog_bar=True, batch_size=1)
        if self.metrics["audit/effective_share"] <= self._worst.get("audit/effective_share", math.inf):
            self._worst = self.metrics

    def on_train_end(self, *_: object) -> None:
        if self._worst:
            ratio, share = self._worst.values()
            say(
                f"In the most uneven step, the stock loss weighs a token {ratio:.3g} times as much as another. "
                f"The effective share of tokens is {share:.1%}."
            )
