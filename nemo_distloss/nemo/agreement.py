"""Refuses a loss whose settings contradict those of the model or the data module."""

from collections.abc import Collection, Iterator
from typing import Any

from nemo_distloss.losses import Loss, RankingLoss

#: Each setting of a ranking loss, by the name that NeMo's embedding models and their data have for it.
_RANKING_SETTINGS = {
    "num_hard_negatives": "num_hard_negatives",
    "ce_loss_scale": "scale",
    "label_smoothing": "label_smoothing",
}


def _settings_around(trainer: Any, config: object) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "model.config", vars(config)
    yield "data", getattr(trainer.datamodule, "__dict__", {})
    for name in ("dataset_kwargs", "options"):  # NeMo's data modules, and ours
        if isinstance(options := getattr(trainer.datamodule, name, None), dict):
            yield f"data.{name}", options
    for name in ("train_dataloader", "val_dataloaders"):  # once they are built, their datasets show the defaults too
        holder = getattr(trainer, name, None)
        while (holder := getattr(holder, "__dict__", {}).get("dataset")) is not None:
            yield "the dataset", getattr(holder, "__dict__", {})


def check_settings_agree(loss: Loss, trainer: Any, config: object, options: Collection[str] = ()) -> None:
    """``options`` were given to ``DistLoss`` by name. They overrule the model's config, but not the data."""
    if not isinstance(loss, RankingLoss):
        return
    ours = {name: getattr(loss, option) for name, option in _RANKING_SETTINGS.items()}
    if loss.in_batch and loss.pool == "micro_batch":
        ours["global_in_batch_negatives"] = loss.gather
    conflicts = [
        f"the loss has {_RANKING_SETTINGS.get(name, name)}={value}, but {owner} has {name}={settings[name]}"
        for owner, settings in _settings_around(trainer, config)
        for name, value in ours.items()
        if settings.get(name, value) != value
        and not (owner == "model.config" and _RANKING_SETTINGS.get(name, name) in options)
    ]
    if conflicts:
        raise ValueError(f"{'; '.join(conflicts)}. Make them agree. DistLoss() with no loss takes the model's values.")
