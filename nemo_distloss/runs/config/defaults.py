"""The defaults that depend on other keys, or on the run that has begun in ``out_dir``. It imports no NeMo."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from nemo_distloss.data.files.paths import has_validation_split
from nemo_distloss.models.lora_targets import LORA_TARGETS
from nemo_distloss.runs.config.schema import Config, Moe, Trainer
from nemo_distloss.runs.config.validate import indexed_prefix
from nemo_distloss.runs.store.files import started_run


def _fit_learning_rate(config: Config, given: Collection[str], record: dict[str, Any]) -> None:
    """The presets' rates are for random weights, and ruin trained ones. A run that has begun keeps its own."""
    trainer = config.trainer
    recipe = config.definition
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


def _default_precision(accelerator: str, record: dict[str, Any]) -> str:
    if record:
        is_bf16 = record["trainer"].get("bf16")
    elif accelerator != "cpu" and torch.cuda.is_available():
        is_bf16 = torch.cuda.get_device_capability(0)[0] >= 8
    else:  # a run for GPUs may be configured on a machine that has none
        is_bf16 = accelerator == "gpu"
    return "bf16" if is_bf16 else "fp32"


def _keep_defaults(config: Config, given: Collection[str], kept: dict[str, Any]) -> None:
    """For a run that began with other defaults. A length that a preset has set stays."""
    for key, value in kept.items():
        owner = config.data if key == "data.seq_length" else config.model.moe
        name = key.rpartition(".")[2]
        if owner is not None and key not in given and not (key == "data.seq_length" and config.data.seq_length):
            setattr(owner, name, value)


def _spell_one_way(config: Config) -> None:
    for owner, name in ((config.model, "pooling"), (config.data, "format")):
        if (value := getattr(owner, name)) is not None:
            setattr(owner, name, value.strip().lower())
    if (lora := config.model.lora) is not None:
        targets = {target.strip() for target in lora.targets}
        lora.targets = [target for target in LORA_TARGETS if target in targets] + sorted(targets - LORA_TARGETS.keys())


def fit_defaults(config: Config, given: Collection[str]) -> None:
    """Set the keys that are not among those ``given``."""
    record = started_run(Path(config.out_dir)) or {}
    loss: Any = config.loss
    _spell_one_way(config)
    if (lora := config.model.lora) is not None and lora.alpha is None and lora.rank is not None:
        lora.alpha = float(lora.rank)
    if config.model.source is not None and "trainer.lr" not in given:
        _fit_learning_rate(config, given, record)
    if "trainer.precision" not in given and config.trainer.precision == Trainer.precision:  # or a preset has set it
        config.trainer.precision = _default_precision(config.trainer.accelerator, record)
    if "trainer.keep_checkpoints" not in given:  # or a resumed run would remove those that it has kept
        config.trainer.keep_checkpoints = record.get("keep_checkpoints", 0)
    if config.model.moe is not None:
        _fit_balance_loss(config.model.moe, given)
    if hasattr(loss, "pool") and "loss.pool" not in given:
        usual = loss.pool if loss.global_in_batch_negatives else "micro_batch"
        loss.pool = record["loss"]["pool"] if record else usual
    if record and record["kept_defaults"]:
        _keep_defaults(config, given, record["kept_defaults"])
    else:
        _fit_what_is_held_out(config, given)
        _fit_length_of_run(config, given)
    if config.trainer.epochs is not None and "trainer.max_steps" not in given:
        config.trainer.max_steps = None
    if config.data.validation_path is not None and "data.validation_fraction" not in given:
        config.data.validation_fraction = 0.0


def runs_on_gpu(trainer: Trainer) -> bool:
    """``auto`` means a GPU if this machine has one."""
    return trainer.accelerator == "gpu" or (trainer.accelerator == "auto" and torch.cuda.is_available())
