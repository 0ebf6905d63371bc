"""Saves a tokenizer so that transformers 4 and 5 both give the ids that the model was trained on.

Under the name of a model's own class, transformers 5 rebuilds that class's usual rules from the vocabulary, and passes
over those in ``tokenizer.json``. So the export names the plain class, which takes the file as it is.
"""

import json
from pathlib import Path
from typing import Any

from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from nemo_distloss.models.family import Family
from nemo_distloss.models.hub.json_files import write_json

_CODE_FILE = "tokenization_plain"
_CODE = """from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    \"\"\"Adds nothing. Its entry in auto_map keeps transformers 5 from putting Qwen2Tokenizer in its place.\"\"\"
"""
# These would make transformers 5 replace the markers that tokenizer.json puts around a text.
_OF_OTHER_CLASSES = ("add_bos_token", "add_eos_token", "backend")


def _has_rules_of_qwen2(tokenizer: Any) -> bool:
    if not tokenizer.is_fast:
        return type(tokenizer).__name__ == "Qwen2Tokenizer"
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = (rules["pre_tokenizer"] or {}).get("pretokenizers", ())
    splits = [(step["type"], step.get("pattern"), step.get("add_prefix_space")) for step in steps]
    return (
        (rules["model"]["type"], rules["model"].get("ignore_merges", False)) == ("BPE", False)
        and rules["normalizer"] == {"type": "NFC"}
        and splits == [("Split", {"Regex": PRETOKENIZE_REGEX}, None), ("ByteLevel", None, False)]
    )


def save_tokenizer(tokenizer: Any, family: Family, folder: Path) -> None:
    """For a ``qwen2`` model, transformers 5 takes ``Qwen2Tokenizer`` whatever is named, unless there is an auto_map."""
    would_be_replaced = family.model_type == "qwen2" and not _has_rules_of_qwen2(tokenizer)
    if would_be_replaced and not tokenizer.is_fast:
        raise ValueError(
            f"transformers 5 would give a qwen2 model other ids than its {type(tokenizer).__name__}, "
            "which has no tokenizer.json"
        )
    tokenizer.save_pretrained(folder)
    if not tokenizer.is_fast:
        return
    path = folder / "tokenizer_config.json"
    settings = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _OF_OTHER_CLASSES}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["model_input_names"] = ["input_ids", *["token_type_ids"] * family.encoder, "attention_mask"]
    settings["padding_side"] = tokenizer.padding_side
    if would_be_replaced:
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_CODE_FILE}.PlainTokenizer"]}
        (folder / f"{_CODE_FILE}.py").write_text(_CODE)
    write_json(path, settings)
