"""The callback that puts an exact loss, our kernels and the fused head into a NeMo 2 run."""

import math
from functools import partial
from typing import Any, Literal

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronStep

from nemo_distloss.distributed.collectives import from_last_rank
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses import Loss
from nemo_distloss.megatron.head import FusedHead
from nemo_distloss.megatron.instances import change_loaders, prepare_optimizer, set_loss_reduction
from nemo_distloss.megatron.moe_metrics import moe_metrics
from nemo_distloss.megatron.objective import Report
from nemo_distloss.megatron.settings import check_step_settings
from nemo_distloss.nemo.reductions import Reduction, StoresALoss, counterpart
from nemo_distloss.nemo.step import DrivenStep
from nemo_distloss.nemo.validation import completed
from nemo_distloss.stored import storable
from nemo_distloss.vocab.plan import Schedule

_MUST_BE_FINITE = ("loss", "moe/aux_loss", "moe/seq_aux_loss", "moe/z_loss")


def real_vocabulary(model: llm.GPTModel) -> Any:
    return getattr(model.config, "vocab_size", None) or getattr(getattr(model, "tokenizer", None), "vocab_size", None)


@storable
class DistLoss(StoresALoss, pl.Callback, io.IOMixin):
    """Trains the model on ``loss`` with the gradient of one process, at any layout.

    It counts each step's micro-batches before they run, logs what the loss reports, makes ``val_loss`` the
    true mean over all validation steps, and stops the run at a loss that is not finite. The model's
    checkpoint keys and generation stay as they are.

    Args:
        loss: One of our reductions, or any ``losses.Loss``. ``None`` means our counterpart of the
            model's own loss, with its settings. Validation gets a copy.
        fused_head: ``"auto"`` fuses the output layer into the loss wherever that is right,
            and otherwise says why not. ``True`` raises instead, and ``False`` works from the logits.
        vocab_size: The real vocabulary. ``None`` means ``config.vocab_size``, else the tokenizer's.
        val_drop_last: Replaces the loss's own setting. With ``False``, the last partial validation batch counts.
        schedule: As ``megatron.FusedHead`` takes it. So are ``chunk_size`` and ``skip_ignored``.
    """

    def __init__(
        self,
        loss: Any = None,  # NeMo-Run parses an override by its annotation, and knows no union of classes
        fused_head: bool | Literal["auto"] = "auto",
        vocab_size: int | None = None,
        *,
        val_drop_last: bool | None = None,
        schedule: Schedule = "auto",
        chunk_size: int | None = None,
        skip_ignored: bool = True,
    ) -> None:
        self.loss = loss
        self.fused_head = fused_head
        self.vocab_size = vocab_size
        self.val_drop_last = val_drop_last
        self._head = FusedHead(
            vocab_size, fused_head, schedule=schedule, chunk_size=chunk_size, skip_ignored=skip_ignored
        )
        self._reductions: dict[str, Reduction] = {}
        self._validation_totals: Report = {}
        #: What the loss reported for the last training step, and for the last validation, on every rank.
        self.metrics: dict[str, float] = {}
        self.validation_metrics: dict[str, float] = {}
        if loss is not None:
            counterpart(loss)  # refuse an unknown one before anything is built

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, nl.MegatronStrategy):
            raise TypeError(f"DistLoss needs NeMo's MegatronStrategy, got {type(strategy).__name__}")
        check_step_settings(pl_module.config)
        if self.loss is None:
            training = counterpart(pl_module.training_loss_reduction)
            validation = counterpart(pl_module.validation_loss_reduction)
        else:
            training = counterpart(self.loss)
            validation = training.for_validation()
        self._reductions = {"training": training, "validation": validation}
        drop_last = validation.val_drop_last if self.val_drop_last is None else self.val_drop_last
        if not drop_last:
            change_loaders(strategy, partial(completed, strategy, validation.objective.loss))
        self.groups = Groups.find()

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if getattr(pl_module.config, "num_moe_experts", None):
            for optimizer in trainer.optimizers:
                prepare_optimizer(getattr(optimizer, "mcore_optimizer", optimizer))

    @property
    def formula(self) -> Loss:
        """The ``Loss`` that is trained on, once the trainer has set this callback up."""
        return self._reductions["training"].objective.loss

    def _head_for(self, model: llm.GPTModel) -> FusedHead:
        self._head.vocab_size = self.vocab_size or real_vocabulary(model)
        return self._head

    def on_megatron_microbatches_start(self, step: MegatronStep) -> None:
        trainer = step.trainer
        if trainer.testing or trainer.predicting:  # the model takes its own loss, that of its MTP depths too
            self._reductions["validation"].objective._with_depths = None
            return
        stage = "validation" if step.forward_only else "training"
        reduction = self._reductions[stage]
        set_loss_reduction(step.pipeline, stage, reduction)
        DrivenStep(step, reduction, self._head_for(trainer.lightning_module), self.groups).start()

    def on_train_batch_end(self, trainer: nl.Trainer, pl_module: pl.LightningModule, *_: object) -> None:
        objective = self._reductions["training"].objective
        totals = self._reductions["training"].totals
        metrics = objective.metrics(totals) | {"tokens": objective.tokens.item()} if totals else {}
        self.metrics = from_last_rank(metrics, self.groups.pp) | moe_metrics(list(trainer.strategy.megatron_parallel))
        # Lightning runs checkpoint callbacks last, so the damaged weights are never saved.
        if not all(math.isfinite(self.metrics.get(name, 0)) for name in _MUST_BE_FINITE):
            bad = (f"{name} = {value}" for name, value in self.metrics.items() if not math.isfinite(value))
            raise FloatingPointError(f"step {trainer.global_step - 1} is not finite: {', '.join(bad)}")
        pl_module.log_dict({name: value for name, value in self.metrics.items() if name != "loss"}, batch_size=1)

    def on_validation_epoch_start(self, *_: object) -> None:
        self._validation_totals = {}

    def on_validation_batch_end(self, *_: object) -> None:
        reduction = self._reductions["validation"]
        if reduction.totals:
            reports = [report for report in (self._validation_totals, reduction.totals) if report]
            self._validation_totals = reduction.objective.merge(reports)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        totals = self._validation_totals
        metrics = self._reductions["validation"].objective.metrics(totals) if totals else {}
        metrics = from_last_rank(metrics, self.groups.pp)
        self.validation_metrics = {f"val_{name}": value for name, value in metrics.items()}
        pl_module.log_dict(self.validation_metrics)  # logged later, so it replaces the strategy's mean of means


def loss_callback(trainer: nl.Trainer) -> DistLoss:
    return next(callback for callback in trainer.callbacks if isinstance(callback, DistLoss))
