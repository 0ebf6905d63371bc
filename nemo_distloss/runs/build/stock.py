"""Finds one of NeMo's own recipes by its name."""

import inspect
from collections.abc import Callable

import nemo_run as run
from nemo.collections import llm

from nemo_distloss._names import nearest

#: Those of GPT-2 and BERT, whose tokenizers the mock data take if they are given none.
MOCK_VOCABULARIES = {llm.MockDataModule: 50257, llm.BERTMockDataModule: 30522}


def stock_recipes(task: str) -> dict[str, Callable[..., run.Partial]]:
    """The factories for ``"pretrain"`` or ``"finetune"``."""
    modules = inspect.getmembers(llm.recipes, inspect.ismodule)
    return {name: getattr(module, f"{task}_recipe") for name, module in modules if hasattr(module, f"{task}_recipe")}


def stock_recipe(name: str, task: str, **options: object) -> run.Partial:
    known = stock_recipes(task)
    if name not in known:
        raise ValueError(f"NeMo has no {task} recipe named {name!r}; the nearest is {nearest(name, known)}")
    return known[name](**options)
