"""Finds what a person has named."""

import difflib
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Any


def nearest(word: str, known: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def imported(path: str) -> Any:
    """What ``package.module.Name`` or ``package.module:Name`` names. The module may be in the current folder."""
    module, _, name = path.replace(":", ".").rpartition(".")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError(f"an import path must look like package.module.Name, got {path!r}")
    if os.getcwd() not in sys.path:  # a console script does not look there
        sys.path.insert(0, os.getcwd())
    owner = importlib.import_module(module)
    if not hasattr(owner, name):
        raise ValueError(f"{module} has no {name}; the nearest is {nearest(name, dir(owner))}")
    return getattr(owner, name)
