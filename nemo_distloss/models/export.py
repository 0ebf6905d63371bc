"""Writes a Megatron distributed checkpoint, of any layout, as a folder for transformers."""

import json
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from nemo_distloss.models.checkpoint import read_checkpoint
from nemo_distloss.models.families import BERT, BERT_WITH_HEADS, GPT2, LLAMA, MIXTRAL, ROPE_SCALING, Family, Settings

_BY_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight", "output_layer.bias")
_NO_COUNTERPART = ("window_size", "rotary_interleaved", "seq_len_interpolation_factor")


def _family(settings: Settings) -> Family:
    if unsupported := [name for name in _NO_COUNTERPART if settings.get(name)]:
        raise ValueError(f"a model with {unsupported[0]} cannot be exported")
    if "pooled" in settings:
        if not (settings["pooled"] or settings["bert_binary_head"]):
            raise ValueError("a BERT that was trained without the sentence-order head cannot be exported")
        return BERT if settings["pooled"] else BERT_WITH_HEADS
    if settings["class"].startswith(("GPTConfig", "Llama")):  # others change the arithmetic in code
        for family in (MIXTRAL,) if settings.get("num_moe_experts") else (LLAMA, GPT2):
            differing = [f"{name}={settings.get(name)}" for name, x in family.fixed.items() if settings.get(name) != x]
            if not differing:
                return family
            if family is MIXTRAL:
                raise ValueError(f"a model with experts is exported as Mixtral, which has no {', '.join(differing)}")
    raise ValueError(f"only models of the GPT-2, Llama, Mixtral and BERT families export, not this {settings['class']}")


def _sentence_transformer_files(settings: Settings, max_length: int) -> dict[str, Any]:
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    return {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": max_length},
        "1_Pooling/config.json": {
            "word_embedding_dimension": settings["hidden_size"],
            "pooling_mode_mean_tokens": True,
        },
    }


def export(weights: Path, settings: Settings, tokenizer: Any, max_length: int, folder: Path) -> None:
    family, tensors = _family(settings), read_checkpoint(weights)
    links = list(family.links(settings))
    if unmapped := sorted(set(tensors) ^ {key for key, *_ in links}):
        raise ValueError(f"these weights have no counterpart between the run and {family.model_class}: {unmapped}")
    state: dict[str, Tensor] = {}
    for key, index, link in links:
        whole = tensors[key][index][: settings["vocab_size"] if key in _BY_VOCABULARY else None]
        state |= dict(zip(link.names, link.split(whole, settings), strict=True))

    options = {theirs: settings[ours] for ours, theirs in family.settings.items()} | dict(family.required)
    options |= {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    if "scale_factor" in settings:
        options["rope_scaling"] = {"rope_type": "llama3"} | {
            theirs: settings[ours] for ours, theirs in ROPE_SCALING.items()
        }
    config = transformers.AutoConfig.for_model(family.model_type, vocab_size=settings["vocab_size"], **options)
    model_class, dtype = getattr(transformers, family.model_class), tensors[_BY_VOCABULARY[0]].dtype
    model = model_class.from_pretrained(None, config=config, state_dict=state, dtype=dtype)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family is BERT:
        for name, content in _sentence_transformer_files(settings, max_length).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2))
