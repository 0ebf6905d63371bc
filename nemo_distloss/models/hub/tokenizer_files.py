"""Opens a Hugging Face tokenizer as data: none of its own code runs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from nemo_distloss.models.hub.json_files import read_json


def _own_code(source: str) -> object:
    settings = Path(source) / "tokenizer_config.json"
    try:
        return json.loads(settings.read_bytes()).get("auto_map")
    except (OSError, ValueError, AttributeError):
        return None


def _loaded(source: str) -> Any:
    """transformers 5 saves classes and settings that 4 does not know, beside a ``tokenizer.json`` that says it all."""
    settings = read_json(source, "tokenizer_config.json") or {}
    extra = settings.get("extra_special_tokens")
    options = {"extra_special_tokens": {}, "additional_special_tokens": extra} if isinstance(extra, list) else {}
    if settings.get("backend") != "tokenizers" and settings.get("tokenizer_class") != "TokenizersBackend":
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, **options)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would warn that the file names another class
    try:
        return transformers.PreTrainedTokenizerFast.from_pretrained(source, **options)
    finally:
        transformers.logging.set_verbosity(verbosity)


def has_tokenizer(source: str) -> bool:
    names = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
    return any(cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in names)


def open_tokenizer(source: str) -> Any:
    try:
        tokenizer = _loaded(source)
    except Exception as error:  # the tokenizers library raises nothing narrower
        if _own_code(source) or "trust_remote_code" in str(error):
            raise ValueError(f"the tokenizer {source} needs remote code, in its auto_map, which is not run") from None
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"the tokenizer {source} is missing or damaged: {type(error).__name__}: {cause}") from None
    tokenizer.init_kwargs.pop("auto_map", None)  # it has opened without that code, and is saved without it
    return tokenizer


def open_saved_tokenizer(folder: Path, names: Iterable[str]) -> Any:
    """A run's own, which we have saved as the files ``names``, and without code."""
    for name in ("tokenizer_config.json", *names):
        if not (folder / name).is_file():
            raise ValueError(f"the tokenizer {folder} is missing or damaged: it has no {name}")
    if code := _own_code(str(folder)):
        raise ValueError(f"the tokenizer {folder} names remote code, which is not run: its auto_map is {code}")
    return open_tokenizer(str(folder))
