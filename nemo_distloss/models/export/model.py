"""Writes a Megatron distributed checkpoint, of any layout, as a folder for transformers."""

from dataclasses import dataclass, field
from pathlib import Path

import transformers
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nemo_distloss.models.checkpoint.weights import read_checkpoint
from nemo_distloss.models.export.target import Target, target_of
from nemo_distloss.models.export.tokenizer import save_tokenizer
from nemo_distloss.models.family import EMBEDDING, HEAD, Family
from nemo_distloss.models.hub.config import CONFIG, GENERATION, parsed, source_family
from nemo_distloss.models.hub.embedder import SENTENCE_CONFIG
from nemo_distloss.models.hub.json_files import Json, write_json
from nemo_distloss.models.hub.load import plain_model
from nemo_distloss.models.translations import Settings

_BY_VOCABULARY = (EMBEDDING, HEAD, "output_layer.bias")


@dataclass
class Origin:
    """What a model carries besides its weights and its tokenizer, from run to run and into its export."""

    files: dict[str, Json] = field(default_factory=dict)  # the settings of its Hugging Face source, by file
    model_type: str | None = None  # the family that it was drawn as, if it has no source
    chat_template: str | None = None  # the one that it was trained with, if the tokenizer has none
    stop_tokens: list[int] = field(default_factory=list)  # at which training taught it to stop

    def target(self, settings: Settings) -> Target:
        return target_of(settings, self.files.get(CONFIG), self.model_type)


def _state(tensors: dict[str, Tensor], family: Family, settings: Settings) -> dict[str, Tensor]:
    links = list(family.links(settings))
    if unmapped := sorted(set(tensors) ^ {key for key, *_ in links}):
        raise ValueError(f"these weights have no counterpart between the run and {family.model_class}: {unmapped}")
    state: dict[str, Tensor] = {}
    for key, index, link in links:
        whole = tensors[key][index][: settings["vocab_size"] if key in _BY_VOCABULARY else None]
        state |= {name: part.contiguous() for name, part in zip(link.names, link.split(whole, settings), strict=True)}
    return state


def _with_stop_tokens(generation: Json, config: Json, taught: list[int]) -> Json:
    stops = generation.get("eos_token_id", config.get("eos_token_id"))
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    new = [token for token in taught if token not in (None, *stops)]
    return generation | {"eos_token_id": stops + new} if new else generation


def _length_in_use(origin: Origin, settings: Settings, tokenizer: PreTrainedTokenizerBase | None) -> int:
    """As sentence-transformers would find it for the source."""
    length = origin.files.get(SENTENCE_CONFIG, {}).get("max_seq_length")
    positions = settings["seq_length"]
    return length or (positions if tokenizer is None else min(positions, tokenizer.model_max_length))


def _padding_of_reward_model(origin: Origin, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """transformers scores a text at its last token that is not padding, so no token that ends a text may be that."""
    ends = (None, tokenizer.eos_token_id, *origin.stop_tokens)
    specials = (tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.all_special_ids)
    return next((token for token in specials if token not in ends), None)


def _target(origin: Origin, settings: Settings, tokenizer: PreTrainedTokenizerBase | None) -> Target:
    family, values = origin.target(settings)
    if tokenizer is None:
        return Target(family, values)
    source = origin.files.get(CONFIG)
    if source is None:
        values |= {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    if family.is_reward_model and (origin.stop_tokens or source is None or not source_family(source).is_reward_model):
        values["pad_token_id"] = _padding_of_reward_model(origin, tokenizer)
    return Target(family, values)


def write_tokenizer_and_generation(
    settings: Settings, origin: Origin, tokenizer: PreTrainedTokenizerBase | None, folder: Path
) -> None:
    family, values = _target(origin, settings, tokenizer)
    if tokenizer is not None:
        tokenizer.chat_template = tokenizer.chat_template or origin.chat_template
        if family.is_reward_model and values.get("pad_token_id") is not None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(values["pad_token_id"])
        save_tokenizer(tokenizer, family, folder)
    if family.encoder or family.is_reward_model:
        return
    generation = origin.files.get(GENERATION)
    if generation is None:
        generation = transformers.GenerationConfig.from_model_config(parsed(values)).to_diff_dict()
    write_json(folder / GENERATION, _with_stop_tokens(generation, values, origin.stop_tokens))


def write_model(
    tensors: dict[str, Tensor],
    settings: Settings,
    origin: Origin,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
) -> None:
    """``tensors`` are whole, under Megatron's names."""
    family, values = _target(origin, settings, tokenizer)
    state = _state(tensors, family, settings)
    dtype = next(iter(state.values())).dtype
    bare = {key: value for key, value in values.items() if key not in vars(transformers.GenerationConfig())}
    model = plain_model(family, None, parsed(bare), state_dict=state, dtype=dtype)
    trained = {key: value for key, value in model.state_dict().items() if not key.startswith(family.unused)}
    model.save_pretrained(folder, state_dict=trained)  # without the generation settings: it refuses some that load
    write_tokenizer_and_generation(settings, origin, tokenizer, folder)

    dtypes = {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in {"dtype", *values}}
    files: dict[str, object] = {CONFIG: values | dtypes | {"architectures": [family.model_class]}}
    if family.extra_files is not None:
        files |= family.extra_files(settings, _length_in_use(origin, settings, tokenizer))
    for name, content in files.items():
        write_json(folder / name, content)


def export(weights: Path, settings: Settings, origin: Origin, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """LoRA's adapters are merged into the weights."""
    lora = settings.get("lora")
    write_model(
        read_checkpoint(weights, lora["alpha"] / lora["rank"] if lora else None), settings, origin, tokenizer, folder
    )
