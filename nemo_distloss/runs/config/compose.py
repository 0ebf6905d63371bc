"""Composes a run's config from the Hydra groups, a user's file and overrides. It imports no NeMo."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_distloss import configs
from nemo_distloss.runs.config.defaults import fit_defaults, runs_on_gpu
from nemo_distloss.runs.config.keys import check_key, keys_of
from nemo_distloss.runs.config.layout import check_pipeline_can_train, fit_to_own_model
from nemo_distloss.runs.config.recipe import Recipes
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.runs.config.settings import GROUPS, PROMPTS, Setting, read_settings
from nemo_distloss.runs.config.validate import NEEDED_SIZES, validate

_FOLDER = Path(configs.__file__).parent


def _choices(group: str, recipes: Recipes) -> list[str]:
    if group == "recipe":
        return sorted(recipes)
    if group == "loss":
        return sorted({name for recipe in recipes.values() for name in recipe.losses})
    return sorted(file.stem for file in (_FOLDER / group).glob("*.yaml"))


def _compose(settings: list[Setting], recipes: Recipes) -> DictConfig:
    choices = {}
    if any(setting.key == "model.source" and setting.value for setting in settings):
        choices["model"] = "pretrained"
    for setting in settings:
        group = setting.key.removesuffix(".name")
        if group in GROUPS and setting.value is not None:
            known = _choices(group, recipes)
            if (choice := str(setting.value).strip().lower()) not in known:
                raise setting.error(f"there is no {group}={setting.value}; the choices are {', '.join(known)}")
            choices[group] = choice
    presets = [
        f"{group}={choice}" for group, choice in choices.items() if (_FOLDER / group / f"{choice}.yaml").exists()
    ]
    outer = GlobalHydra.instance().hydra  # the caller may be a Hydra program
    GlobalHydra.instance().hydra = None
    try:
        with hydra.initialize_config_dir(str(_FOLDER), version_base=None):
            config = hydra.compose("config", presets)
    finally:
        GlobalHydra.instance().hydra = outer
    config.recipe = choices.get("recipe", config.recipe)  # a recipe or a loss needs no preset
    losses = list(recipes[config.recipe].losses)
    config.loss.name = choices.get("loss", config.loss.name if config.loss.name in losses else losses[0])
    return config


def schema_of(recipes: Recipes, recipe: str, loss: str) -> type:
    record = recipes[recipe]
    if loss not in record.losses:
        raise ValueError(f"recipe={recipe} takes loss={' or loss='.join(record.losses)}, got loss={loss}")
    fields = {field.name: field.type for field in dataclasses.fields(Config)}
    fields |= {"loss": record.losses[loss].key_schema(), "data": record.data_keys}
    return dataclasses.make_dataclass("Config", list(fields.items()), bases=(Config,), namespace={"definition": record})


def _is_left_as_it_is(setting: Setting, kinds: tuple[object, ...], config: Any) -> bool:
    """YAML reads what is left empty as null. That must not remove a group or a size, nor bring a group into being."""
    if setting.value is not None or setting.text != "":
        return False
    is_group = any(map(dataclasses.is_dataclass, kinds))
    is_needed = types.NoneType not in kinds or setting.key.removeprefix("model.") in ("family", *NEEDED_SIZES)
    is_needed |= setting.key in ("data.seq_length", "data.max_validation_samples", "trainer.max_steps")
    return is_group or is_needed or OmegaConf.select(config, setting.key.rpartition(".")[0]) is None


def _value(setting: Setting, kinds: tuple[object, ...]) -> Any:
    value = setting.value
    if value is None and types.NoneType not in kinds:
        raise setting.error(f"{setting.key} needs a value, got null")
    if str in kinds and type(value) not in kinds and setting.text is not None:  # 1.10 is not 1.1
        return setting.text
    if isinstance(value, float) and math.isnan(value):
        raise setting.error(f"{setting.key} cannot be NaN")
    return value.split(",") if setting.key == "model.lora.targets" and isinstance(value, str) else value


def _prompt(setting: Setting) -> str | None:
    if isinstance(setting.value, str | None):
        return setting.value
    if setting.text is None:
        raise setting.error(f"{setting.key} must be a text, got {setting.value!r}: put it in quotes")
    return setting.text


def resolve(recipes: Recipes, settings: list[Setting]) -> Config:
    """The presets that the settings choose, then the settings in their order. Nothing is validated."""
    composed = _compose(settings, recipes)
    schema = schema_of(recipes, composed.recipe, composed.loss.name)
    keys = keys_of(schema)
    given = set()
    prompts = {}  # which are text, so OmegaConf must not find an interpolation in them
    setting = Setting("the chosen groups", composed.recipe)
    try:
        config = OmegaConf.merge(OmegaConf.structured(schema), composed)
        for setting in settings:
            check_key(setting, keys)
            kinds = keys[setting.key]
            if setting.key in PROMPTS:
                prompts[setting.key.removeprefix("model.")] = _prompt(setting)
            elif setting.key.removesuffix(".name") not in GROUPS and not _is_left_as_it_is(setting, kinds, config):
                given.add(setting.key)
                nested = OmegaConf.create()
                OmegaConf.update(nested, setting.key, _value(setting, kinds))
                config = OmegaConf.merge(config, nested)
        setting = Setting("the config", "incomplete")
        result = typing.cast(Config, OmegaConf.to_object(config))
    except OmegaConfBaseException as error:
        raise setting.error(f"{error.full_key or setting.key}: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise setting.error(f"the value of {setting.key} is nested too deeply") from None
    vars(result.model).update(prompts)
    data_paths = [(result.data, key) for key in ("path", "validation_path", "cache_dir", "chat_template")]
    for owner, key in [(result, "out_dir"), (result.model, "source"), (result.model, "teacher"), *data_paths]:
        if path := getattr(owner, key, None):  # no shell has seen a file's values
            setattr(owner, key, os.path.expanduser(path))
    fit_defaults(result, given)
    return result


def load(recipes: Recipes, overrides: Sequence[str] = (), file: str | Path | None = None) -> Config:
    """Groups first, then the file's values, then the overrides. Whatever is wrong raises a ``ValueError``."""
    config = resolve(recipes, read_settings(overrides, file))
    validate(config, config.definition)
    if config.model.source is None and config.model.teacher is None:  # otherwise once they have been read
        fit_to_own_model(config)
    check_pipeline_can_train(config, runs_on_gpu(config.trainer))
    return config


def as_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)
