"""Writes a Megatron distributed checkpoint, of any layout, as a folder for transformers."""

import json
from pathlib import Path

import transformers
from torch import Tensor

from nemo_distloss.models.checkpoint import read_checkpoint
from nemo_distloss.models.family import ROPE_SCALING, Family, Settings, families

_BY_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight", "output_layer.bias")
_NO_COUNTERPART = ("window_size", "rotary_interleaved", "seq_len_interpolation_factor")
_CONFIG_KEYS = {"bert_binary_head": "loss.add_sop_loss"}  # where Megatron's name would tell a user nothing


def _differences(family: Family, settings: Settings) -> list[str]:
    needed = {**family.fixed, **family.exported_if}
    differing = [name for name, value in needed.items() if settings.get(name) != value]
    return [f"{_CONFIG_KEYS.get(name, name)}={settings.get(name)}" for name in differing]


def _family(settings: Settings) -> Family:
    """Of the families that the run's model fits, the one that says most about it."""
    if unsupported := [name for name in _NO_COUNTERPART if settings.get(name)]:
        raise ValueError(f"a model with {unsupported[0]} cannot be exported")
    kind = ("pooled" in settings, bool(settings.get("num_moe_experts")))
    candidates = [family for family in families() if (family.encoder, bool(family.expert_weights)) == kind]
    # NeMo's other configs change the arithmetic in code.
    if not (candidates and settings["class"].startswith(("GPTConfig", "Llama", "EncoderConfig"))):
        raise ValueError(f"this {settings['class']} is none of {', '.join(each.model_class for each in families())}")
    family = min(
        candidates, key=lambda each: (len(_differences(each, settings)), -len({**each.fixed, **each.exported_if}))
    )
    if differences := _differences(family, settings):
        raise ValueError(f"the nearest model in transformers, {family.model_class}, has no {', '.join(differences)}")
    return family


def export(
    weights: Path, settings: Settings, tokenizer: transformers.PreTrainedTokenizerBase, max_length: int, folder: Path
) -> None:
    family = _family(settings)
    tensors = read_checkpoint(weights)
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
    dtype = tensors[_BY_VOCABULARY[0]].dtype
    model = getattr(transformers, family.model_class).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family.extra_files is not None:
        for name, content in family.extra_files(settings, max_length).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2))
