"""Scores a run's checkpoint through NeMo's ``llm.validate``, and writes nothing into the run."""

import dataclasses
from pathlib import Path
from typing import Any

import fiddle as fdl
import lightning.pytorch as pl
import nemo_run as run
import torch
import torch.distributed as dist
from nemo import lightning as nl
from nemo.collections import llm
from nemo.lightning import io

from nemo_distloss._console import say
from nemo_distloss.data.module import PreferenceData, Tokenizer, TripletData
from nemo_distloss.distributed.collectives import gather_objects
from nemo_distloss.losses.preference.loss import answer_log_probs
from nemo_distloss.models.checkpoint.context import Call, context_file, read_context
from nemo_distloss.models.checkpoint.rebuild import rebuild
from nemo_distloss.nemo.callback import loss_callback
from nemo_distloss.nemo.predict import predict
from nemo_distloss.runs.build.assemble import data_module, optimizer, teacher_callbacks, trainer_with
from nemo_distloss.runs.build.start import start
from nemo_distloss.runs.callbacks.first_weights import restore_first_weights
from nemo_distloss.runs.callbacks.folder import RunFolder
from nemo_distloss.runs.callbacks.loop import die_at_signals
from nemo_distloss.runs.callbacks.recall import recall
from nemo_distloss.runs.callbacks.record import data_identity
from nemo_distloss.runs.callbacks.resume import vet
from nemo_distloss.runs.config.data_arguments import beginning_of, data_arguments
from nemo_distloss.runs.config.evaluation import Evaluated
from nemo_distloss.runs.store.reference_file import REFERENCE, read_reference
from nemo_distloss.runs.store.tokens import has_other_rules


class Evaluation(pl.Callback, io.IOMixin):
    """Loads the checkpoint only when validation starts, because DPO may first need the run's starting weights."""

    def __init__(self) -> None:
        self.evaluated: Evaluated
        self.result: dict[str, float] = {}

    def setup(self, trainer: nl.Trainer, pl_module: llm.GPTModel, stage: str) -> None:
        folder, checkpoint, record, config, _, is_held_out = self.evaluated
        chosen = gather_objects(checkpoint.name, dist.group.WORLD)
        if len(set(chosen)) > 1:
            raise ValueError(f"the run in {folder} has saved while these ranks were starting: give --checkpoint STEP")
        vet(checkpoint / "weights", config.model.trust_checkpoint, "module.")
        identity = data_identity(trainer.datamodule)
        if is_held_out and has_other_rules(folder, record, identity, config.data.path):
            say("This release tokenises by other rules, so the held-out tokens may differ from the run's own.")
        elif is_held_out and identity["content"] != record["data"].get("content"):
            data = config.data.path or "the default data"
            raise ValueError(f"{data} has changed since the run in {folder} held a part of it out: give data.path=FILE")

    def _reference(self, trainer: nl.Trainer, data: PreferenceData) -> torch.Tensor:
        path = self.evaluated.run / REFERENCE
        if (own := data.own_reference()) is not None:
            return own
        stored = read_reference(path)
        if self.evaluated.is_held_out and stored and stored.origin.get("tokens") == data.identity["content"]:
            return stored.log_probs
        restore_first_weights(trainer, self.evaluated.record, stored, self.evaluated.config.model.trust_checkpoint)
        reference = predict(trainer, data.held_out, answer_log_probs, "Reference log-probs")
        return reference.new_zeros(data.num_samples(), 2).index_copy_(0, torch.tensor(data.held_out), reference)

    def on_validation_start(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        die_at_signals(trainer)
        data = trainer.datamodule
        if isinstance(data, PreferenceData) and getattr(loss_callback(trainer).formula, "needs_reference", False):
            data.reference = self._reference(trainer, data)
        trainer.strategy.restore_config = nl.RestoreConfig(path=str(self.evaluated.checkpoint))
        trainer.strategy.selective_restore()

    def on_validation_end(self, trainer: nl.Trainer, pl_module: llm.GPTModel) -> None:
        self.result = dict(loss_callback(trainer).validation_metrics)
        if isinstance(trainer.datamodule, TripletData):
            self.result |= recall(trainer)


def _stored_loss(checkpoint: Path, trusted: bool) -> Any:
    """The callback that the run trained with, which may hold a loss of the user's own."""
    trainer = read_context(checkpoint)["trainer"]
    callbacks = trainer.arguments.get("callbacks") or () if isinstance(trainer, Call) else ()
    for place, callback in enumerate(callbacks):
        if (callback.target if isinstance(callback, Call) else callback.kind).name == "DistLoss":
            return fdl.copy_with(
                rebuild(checkpoint, f"trainer.callbacks[{place}]", callback, trusted), val_drop_last=False
            )
    raise ValueError(f"{context_file(checkpoint)} describes no loss")


def assemble_evaluation(evaluated: Evaluated, scratch: str) -> run.Partial:
    """Its trainer's last callback is an ``Evaluation``, which must be given ``evaluated`` once it is built."""
    folder, checkpoint, record, config, options, _ = evaluated
    recipe = dataclasses.replace(config.definition, model_settings=lambda _: {})
    tokenizer = run.Config(Tokenizer, str(folder / "tokenizer"), record["model"]["vocab_size"])
    data = data_module(recipe, tokenizer, data_arguments(config, recipe, beginning_of(record)))
    if "options" in dir(data):
        data.options = options | {name: value for name, value in data.options.items() if name == "packed"}
    loss = _stored_loss(checkpoint, config.model.trust_checkpoint)
    trainer = trainer_with(config, [*teacher_callbacks(config), loss, run.Config(Evaluation)])
    fdl.assign(trainer, inference_mode=False, enable_checkpointing=False)
    return run.Partial(
        llm.validate,
        model=start(config, recipe).model,
        data=data,
        trainer=trainer,
        optim=optimizer(config),
        log=run.Config(RunFolder, explicit_log_dir=scratch),
        tokenizer="data",
    )
