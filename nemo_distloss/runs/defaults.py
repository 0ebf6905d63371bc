"""The defaults that depend on other keys, or on the run that has begun in ``out_dir``. It imports no NeMo."""

from collections.abc import Collection
from functools import reduce
from pathlib import Path
from typing import Any

from nemo_distloss.data.files import has_validation_split
from nemo_distloss.runs.files import started_run
from nemo_distloss.runs.recipe import recipes
from nemo_distloss.runs.schema import Config, Moe
from nemo_distloss.runs.validate import indexed_prefix


def _fit_learning_rate(config: Config, given: Collection[str], record: dict[str, Any]) -> None:
    """The presets' rates are for random weights, and ruin trained ones. A run that has begun keeps its own."""
    trainer = config.trainer
    recipe = recipes()[config.recipe]
    lr = record["trainer"]["lr"] if record else (config.model.lora and recipe.lora_lr) or recipe.source_lr
    if trainer.min_lr is not None and "trainer.min_lr" not in given:
        trainer.min_lr *= lr / trainer.lr
    trainer.lr = lr


def _fit_balance_loss(moe: Moe, given: Collection[str]) -> None:
    """Asking for the loss over a micro-batch, or for its pool, replaces the default loss over each sequence."""
    if moe.balance_over_dp and "model.moe.aux_loss" not in given:
        moe.aux_loss = Moe.seq_aux_loss
    if ("model.moe.aux_loss" in given or moe.balance_over_dp) and "model.moe.seq_aux_loss" not in given:
        moe.seq_aux_loss = 0.0


def _fit_what_is_held_out(config: Config, given: Collection[str]) -> None:
    data = config.data
    is_open = data.validation_path is None and "data.validation_fraction" not in given
    if is_open and data.path is not None and not indexed_prefix(data.path) and has_validation_split(data.path):
        data.validation_path = data.path
    if data.validation_path is not None and "data.max_validation_samples" not in given:
        data.max_validation_samples = None


def _fit_length_of_run(config: Config, given: Collection[str]) -> None:
    trainer = config.trainer
    is_open = trainer.epochs is None and (trainer.max_steps is None or "trainer.max_steps" not in given)
    if is_open and config.model.source is not None and config.data.path is not None:
        trainer.epochs = 1.0


def _former_defaults(config: Config, record: dict[str, Any]) -> dict[str, Any]:
    """For a run before format 4: the values that it has for the keys whose defaults then changed."""
    values = {}
    if config.data.seq_length is None:
        values["data.seq_length"] = record["data"].get("seq_length")
    if config.model.moe is not None and (weights := record["model"].get("moe_aux_loss_coeff")) is not None:
        names = "model.moe.aux_loss", "model.moe.seq_aux_loss"
        values |= dict(zip(names, weights if isinstance(weights, list) else [weights, 0.0], strict=True))
        values["model.moe.capacity_factor"] = record["model"].get("moe_expert_capacity_factor")
    return values


def fit_defaults(config: Config, given: Collection[str]) -> None:
    """Set the keys that are not among those ``given``."""
    record = started_run(Path(config.out_dir)) or {}
    loss: Any = config.loss
    if config.model.source is not None and "trainer.lr" not in given:
        _fit_learning_rate(config, given, record)
    if "trainer.keep_checkpoints" not in given:  # or a resumed run would remove those that it has kept
        config.trainer.keep_checkpoints = record.get("keep_checkpoints", 0)
    if config.model.moe is not None:
        _fit_balance_loss(config.model.moe, given)
    if hasattr(loss, "pool") and "loss.pool" not in given:
        usual = loss.pool if loss.global_in_batch_negatives else "micro_batch"
        loss.pool = record["loss"]["pool"] if record else usual
    if record and record["format"] < 4:
        for key, value in _former_defaults(config, record).items():
            *groups, name = key.split(".")
            if key not in given:
                setattr(reduce(getattr, groups, config), name, value)
    else:
        _fit_what_is_held_out(config, given)
        _fit_length_of_run(config, given)
    if config.trainer.epochs is not None and "trainer.max_steps" not in given:
        config.trainer.max_steps = None
    if config.data.validation_path is not None and "data.validation_fraction" not in given:
        config.data.validation_fraction = 0.0
