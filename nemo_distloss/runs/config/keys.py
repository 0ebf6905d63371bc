"""The keys that a config has, and what to say of one that it lacks. It imports no torch."""

import dataclasses
import types
import typing
from collections.abc import Collection, Sequence

from nemo_distloss._names import nearest
from nemo_distloss.runs.config.recipe import Recipe, Recipes
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.runs.config.settings import Setting


def keys_of(schema: type, prefix: str = "") -> dict[str, tuple[object, ...]]:
    """Each with the types that it takes."""
    keys: dict[str, tuple[object, ...]] = {}
    for field in dataclasses.fields(schema):
        is_union = typing.get_origin(field.type) in (typing.Union, types.UnionType)
        kinds = keys[prefix + field.name] = typing.get_args(field.type) if is_union else (field.type,)
        for inner in filter(dataclasses.is_dataclass, kinds):
            keys |= keys_of(typing.cast(type, inner), f"{prefix}{field.name}.")
    return keys


def _meant(key: str, known: Collection[str]) -> str:
    """It may be in the wrong group, or written out where ours is short, as ``tensor_parallel_size`` is ``tp``."""
    name = key.rpartition(".")[2].replace("learning_rate", "lr")
    initials = "".join(word[:1] for word in name.split("_") if word not in ("model", "size"))
    same = [each for each in known if "." in each and each.rpartition(".")[2] in (name, initials)]
    return nearest(key, same or known)


def check_key(setting: Setting, known: Collection[str]) -> None:
    if setting.key not in known:
        raise setting.error(f"there is no key {setting.key}; the nearest is {_meant(setting.key, known)}")


def _keys_of_recipe(recipe: Recipe) -> set[str]:
    of_losses = {f"loss.{key}" for choice in recipe.losses.values() for key in choice.key_names()}
    return {*keys_of(Config), *keys_of(recipe.data_keys, "data."), *of_losses}


def check_keys_exist(recipes: Recipes, settings: Sequence[Setting]) -> None:
    """A quick first look, for keys that no recipe has. ``compose`` checks them against the chosen recipe and loss."""
    by_recipe = {name: _keys_of_recipe(recipe) for name, recipe in recipes.items()}
    of_any = set().union(*by_recipe.values())
    chosen = [str(setting.value).lower() for setting in settings if setting.key == "recipe"]
    if chosen and chosen[-1] not in recipes:  # which is the greater fault, unless it is one of NeMo's for plan
        return
    for setting in settings:
        if setting.key not in of_any:
            check_key(setting, by_recipe[chosen[-1]] if chosen else of_any)
