"""Writes a LoRA run's adapters in the format of ``peft``."""

from pathlib import Path

import safetensors.torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nemo_distloss.models.checkpoint.weights import ADAPTER_IN, ADAPTER_OUT, read_checkpoint
from nemo_distloss.models.export.model import Origin, write_model, write_tokenizer_and_generation
from nemo_distloss.models.family import SCORE, Family
from nemo_distloss.models.hub.config import CONFIG, read_settings
from nemo_distloss.models.hub.json_files import write_json
from nemo_distloss.models.translations import Settings

BASE = "base"  # the subfolder for frozen weights that no Hugging Face model has


def is_as_its_source(settings: Settings, origin: Origin) -> bool:
    """Whether transformers builds the run's model from the source's config. It does not if it would tie the head."""
    source = None if settings.get("reward") else origin.files.get(CONFIG)  # whose padding token may be another
    family, values = origin.target(settings)
    return source is not None and read_settings(family, source) == read_settings(family, values)


def _by_module(adapters: dict[str, Tensor], family: Family, settings: Settings) -> dict[str, tuple[Tensor, Tensor]]:
    """Megatron fuses layers that transformers keeps apart. Those share the matrix A, and each has its rows of B."""
    found = {}
    for key, index, link in family.links(settings):
        layer = key.removesuffix(".weight")
        if layer + ADAPTER_IN in adapters:
            ups = link._replace(transposed=False).split(adapters[layer + ADAPTER_OUT][index], settings)
            for name, up in zip(link.names, ups, strict=True):
                found[name.removesuffix(".weight")] = adapters[layer + ADAPTER_IN][index], up
    return found


def export_adapter(
    weights: Path,
    settings: Settings,
    origin: Origin,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    base: str,
    writes_base: bool,
) -> None:
    """``base`` is the name under which ``peft`` will find the frozen model."""
    family = origin.target(settings).family
    tensors = read_checkpoint(weights)
    adapters = {key: tensors.pop(key) for key in list(tensors) if key.endswith((ADAPTER_IN, ADAPTER_OUT))}
    modules = _by_module(adapters, family, settings)
    state = {
        f"base_model.model.{module}.lora_{letter}.weight": matrix.contiguous().clone()
        for module, matrices in modules.items()
        for letter, matrix in zip("AB", matrices, strict=True)
    }
    if family.is_reward_model:
        state[f"base_model.model.{SCORE}"] = tensors[SCORE]
    safetensors.torch.save_file(state, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if family.is_reward_model else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": settings["lora"]["rank"],
        "lora_alpha": settings["lora"]["alpha"],
        "target_modules": sorted({".".join(module.split(".")[-2:]) for module in modules}),
        "fan_in_fan_out": any(link.transposed for link in family.layer_weights.values()),
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)
    write_tokenizer_and_generation(settings, origin, tokenizer, folder)
    if writes_base:
        write_model(tensors, settings, origin, tokenizer, folder / BASE)
