"""The callback that puts an exact loss, our kernels and the fused head into a NeMo 2 run."""

import dataclasses
import math
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import lightning.pytorch as pl
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io
from nemo.lightning.megatron_parallel import MegatronLossReduction, MegatronStep

from nemo_distloss._console import say
from nemo_distloss._storable import storable
from nemo_distloss.distributed.collectives import from_last_rank
from nemo_distloss.distributed.groups import Groups
from nemo_distloss.losses import Loss
from nemo_distloss.megatron.head.fused_head import FusedHead
from nemo_distloss.megatron.moe.metrics import moe_metrics
from nemo_distloss.megatron.stacks.model import language_model
from nemo_distloss.megatron.stacks.optimizer import prepare_optimizer
from nemo_distloss.megatron.stacks.pipeline import check_pipeline
from nemo_distloss.megatron.stacks.settings import check_step_settings
from nemo_distloss.megatron.stacks.vocabulary import settle_vocabulary
from nemo_distloss.megatron.step.context import StepContext, mtp_terms_for
from nemo_distloss.megatron.step.scaling import Report
from nemo_distloss.nemo.agreement import check_settings_agree
from nemo_distloss.nemo.instances import change_loaders, set_loss_reduction, testing_with
from nemo_distloss.nemo.reductions import Reduction, StoresALoss
from nemo_distloss.nemo.selection import check_options_exist, select
from nemo_distloss.nemo.step import DrivenStep
from nemo_distloss.nemo.validation import completed
from nemo_distloss.vocab.head.plan import Schedule

_MUST_BE_FINITE = ("loss", "moe/aux_loss", "moe/seq_aux_loss", "moe/global_aux_loss", "moe/z_loss")


def real_vocabulary(model: llm.GPTModel) -> Any:
    return getattr(model.config, "vocab_size", None) or getattr(getattr(model, "tokenizer", None), "vocab_size", None)


def stage_of(step: MegatronStep) -> str:
    """As NeMo names it in a model's ``training_loss_reduction`` and so on."""
    if step.trainer.testing or step.trainer.predicting:
        return "test" if step.trainer.testing else "predict"
    return "validation" if step.forward_only else "training"


def _stop_logging(trainer: nl.Trainer, names: set[str]) -> None:
    """Lightning would repeat the last value of a metric that this step does not have."""
    results = trainer._results
    for key in [key for key, metric in results.items() if metric.meta.name in names]:
        del results[key]
    for name in names:
        trainer.callback_metrics.pop(name, None)
        trainer.logged_metrics.pop(name, None)


@storable
class DistLoss(StoresALoss, pl.Callback, io.IOMixin):
    """Trains the model on ``loss`` with the gradient of one process, at any layout.

    It counts each step's micro-batches before they run, logs what the loss reports, makes ``val_loss`` and
    ``test_loss`` the true means over all their steps, and stops the run at a loss that is not finite. The model's
    checkpoint keys and generation stay as they are.

    Args:
        loss: A name of ``configs/loss``, one of our reductions, or any ``losses.Loss`` or its import path. ``None``
            means our counterpart of the model's own loss. That, and a name, keep the settings of the model's own.
            Validation gets a copy, which serves ``trainer.test`` too.
        fused_head: ``"auto"`` fuses the output layer into the loss wherever that is right,
            and otherwise says why not. ``True`` raises instead, and ``False`` works from the logits.
        vocab_size: The real vocabulary. ``None`` means ``config.vocab_size``, else the tokenizer's.
        val_drop_last: Leave the last partial validation batch out. By default it counts, unless ``loss`` is a
            reduction, which has this setting itself.
        schedule: As ``megatron.FusedHead`` takes it. So are ``chunk_size`` and ``skip_ignored``.
        options: Any options of the loss.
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
        **options: Any,
    ) -> None:
        self._chosen = "masked_token" if loss is None and "datasets" in options else loss
        self._options = options
        self.loss = loss
        if self._chosen is None:
            check_options_exist(options)
        else:
            reduction = select(self._chosen, options)  # what is wrong is refused before anything is built
            self.loss = reduction if options or isinstance(loss, str) else loss
        self.fused_head = fused_head
        self.vocab_size = vocab_size
        follows_loss = val_drop_last is None and isinstance(loss, MegatronLossReduction)
        self.val_drop_last = loss.val_drop_last if follows_loss else bool(val_drop_last)
        self.head = FusedHead(
            vocab_size, fused_head, schedule=schedule, chunk_size=chunk_size, skip_ignored=skip_ignored
        )
        self._reductions: dict[str, Reduction] = {}
        self._totals: Report = {}  # of the validation or test that is running
        self._testing = ExitStack()
        self._checked: set[str] = set()  # the stages that have run
        #: What the loss reported for the last training step, and for the last validation, on every rank.
        self.metrics: dict[str, float] = {}
        self.validation_metrics: dict[str, float] = {}

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, nl.MegatronStrategy):
            raise TypeError(f"DistLoss needs NeMo's MegatronStrategy, got {type(strategy).__name__}")
        check_step_settings(pl_module.config)
        own = getattr(pl_module, "training_loss_reduction", None)
        if own is None or own is not self._reductions.get("training"):  # after trainer.fit, the model has ours
            self._replace(own, pl_module)
        self._check_settings_agree("training", trainer, pl_module)
        modes = ["test"] if self.val_drop_last else ["test", "validation"]
        change_loaders(strategy, partial(completed, trainer, self._reductions["validation"].objective.loss, modes))
        self.groups = Groups.find()

    def reduction_for(self, own: MegatronLossReduction | None) -> Reduction:
        """What is trained on in a model whose own reduction this is."""
        return select(own if self._chosen is None else self._chosen, self._options, own)

    def _replace(self, own: MegatronLossReduction | None, model: llm.GPTModel) -> None:
        training = self.reduction_for(own)
        original = self.reduction_for(model.validation_loss_reduction) if self._chosen is None else training
        validation = original.for_validation()
        self._reductions = {"training": training, "validation": validation, "test": validation}
        loss = training.objective.loss
        described = repr(loss) if dataclasses.is_dataclass(loss) else type(loss).__name__
        if own is None:
            say(f"DistLoss trains on {described}.")
        else:
            say(f"DistLoss replaces the model's {type(own).__name__} with {described}.")

    def _check_settings_agree(self, stage: str, trainer: nl.Trainer, model: llm.GPTModel) -> None:
        loss = self._reductions.get("training", self._reductions[stage]).objective.loss
        check_settings_agree(loss, trainer, model.config, self._options)

    def on_fit_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        if sum(isinstance(callback, DistLoss) for callback in trainer.callbacks) > 1:
            raise ValueError("the trainer has DistLoss twice. Our own recipes have one, and take loss.KEY=VALUE.")
        self.vocabulary_of(trainer.strategy.megatron_parallel[-1], pl_module)  # for an early model_log_probs
        for optimizer in trainer.optimizers:
            prepare_optimizer(getattr(optimizer, "mcore_optimizer", optimizer))

    @property
    def formula(self) -> Loss:
        """The ``Loss`` that is trained on, once the trainer has set this callback up."""
        return self._reductions["training"].objective.loss

    @property
    def formulas(self) -> list[Loss]:
        """That one, and its copies for the other stages."""
        return [reduction.objective.loss for reduction in self._reductions.values()]

    def vocabulary_of(self, chunk: llm.GPTModel, model: llm.GPTModel) -> int | None:
        """Settle the real vocabulary of one of the model's virtual stages."""
        return settle_vocabulary(language_model(chunk), self.vocab_size or real_vocabulary(model))

    def on_megatron_microbatches_start(self, step: MegatronStep) -> None:
        stage = stage_of(step)
        if (reduction := self._reductions.get(stage)) is None:
            return
        if stage not in self._checked:  # again, now that the datasets exist
            self._check_settings_agree(stage, step.trainer, step.pl_module)
            self._checked.add(stage)
        if stage != "test":
            set_loss_reduction(step.pipeline, stage, reduction)
        model = step.pipeline[-1]
        loss = reduction.objective.loss
        check_step_settings(model.config)
        if stage == "training":
            check_pipeline(model.config)
        vocab_size = self.vocabulary_of(model, step.trainer.lightning_module)
        mtp = mtp_terms_for(loss, self.head, model)
        context = StepContext(loss, model.config, self.groups, vocab_size, mtp, model_gets_mask=False)
        DrivenStep(step, reduction, self.head, context).start()

    def on_train_batch_end(self, trainer: nl.Trainer, pl_module: pl.LightningModule, *_: object) -> None:
        if (reduction := self._reductions.get("training")) is None:
            return
        objective = reduction.objective
        earlier = self.metrics
        metrics = objective.metrics(reduction.totals) | {"tokens": objective.tokens.item()} if reduction.totals else {}
        self.metrics = from_last_rank(metrics, self.groups.pp) | moe_metrics(list(trainer.strategy.megatron_parallel))
        # Lightning runs checkpoint callbacks last, so the damaged weights are never saved.
        if not all(math.isfinite(self.metrics.get(name, 0)) for name in _MUST_BE_FINITE):
            bad = (f"{name} = {value}" for name, value in self.metrics.items() if not math.isfinite(value))
            raise FloatingPointError(f"step {trainer.global_step - 1} is not finite: {', '.join(bad)}")
        _stop_logging(trainer, earlier.keys() - self.metrics.keys())
        pl_module.log_dict({name: value for name, value in self.metrics.items() if name != "loss"}, batch_size=1)

    def _add_step(self, stage: str) -> None:
        reduction = self._reductions.get(stage)
        if reduction is not None and reduction.totals:
            self._totals = reduction.objective.merge([report for report in (self._totals, reduction.totals) if report])

    def _log_means(self, stage: str, prefix: str, pl_module: pl.LightningModule) -> dict[str, float]:
        """They are logged after the strategy's mean of step means, and so replace it."""
        totals = self._totals
        self._totals = {}
        if (reduction := self._reductions.get(stage)) is None:
            return {}
        means = from_last_rank(reduction.objective.metrics(totals) if totals else {}, self.groups.pp)
        metrics = {f"{prefix}_{name}": value for name, value in means.items()}
        pl_module.log_dict(metrics)
        return metrics

    def on_validation_epoch_start(self, *_: object) -> None:
        self._totals = {}

    def on_validation_batch_end(self, *_: object) -> None:
        self._add_step("validation")

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.validation_metrics = self._log_means("validation", "val", pl_module)

    def on_test_epoch_start(self, trainer: nl.Trainer, pl_module: pl.LightningModule) -> None:
        self._totals = {}
        if "test" in self._reductions:
            self._testing.enter_context(testing_with(trainer.strategy.megatron_parallel, self._reductions["test"]))

    def on_test_batch_end(self, *_: object) -> None:
        self._add_step("test")

    def on_test_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._testing.close()
        self._log_means("test", "test", pl_module)


def loss_callback(trainer: nl.Trainer) -> DistLoss:
    return next(callback for callback in trainer.callbacks if isinstance(callback, DistLoss))
