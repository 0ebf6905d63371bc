"""The arguments of a run's tokenizer and data module, as its config and its source decide them. It imports no NeMo."""

import dataclasses
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from nemo_distloss.data.chat.template_file import read_chat_template
from nemo_distloss.models.checkpoint.context import Call, our_tokenizer, read_context
from nemo_distloss.models.hub.embedder import Embedder
from nemo_distloss.models.hub.json_files import Json
from nemo_distloss.runs.config.recipe import Recipe
from nemo_distloss.runs.config.schema import Config, Data
from nemo_distloss.runs.config.validate import indexed_prefix
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint


def _tokenizer_name(tokenizer: object, checkpoint: Path) -> str | None:
    """NeMo copies a folder into the context, and wraps a name on the hub in an artifact."""
    name = tokenizer.arguments.get("pretrained_model_name") if isinstance(tokenizer, Call) else None
    if isinstance(name, Call):
        return name.arguments.get("attr")
    return name and str(checkpoint / "context" / name if (checkpoint / "context" / name).exists() else name)


def stored_tokenizer(checkpoint: Path) -> dict[str, Any]:
    model = read_context(checkpoint)["model"]
    if (ours := our_tokenizer(model)) is not None:
        return ours
    tokenizer = model.arguments.get("tokenizer") if isinstance(model, Call) else None
    if (source := _tokenizer_name(tokenizer, checkpoint)) is None:
        raise ValueError(f"{checkpoint} has no Hugging Face tokenizer: give data.tokenizer")
    return {"source": source}


def tokenizer_arguments(config: Config, recipe: Recipe, vocabulary: int | None) -> dict[str, Any]:
    """``vocabulary`` is the size of the source's, if it says one."""
    source = config.model.source or config.model.teacher
    arguments = {"source": config.data.tokenizer or source or recipe.tokenizer, "size": vocabulary}
    if config.data.tokenizer is None and source and (checkpoint := nemo_checkpoint(Path(source))):
        arguments |= stored_tokenizer(checkpoint)
    if file := getattr(config.data, "chat_template", None):
        arguments["chat_template"] = read_chat_template(file)
    return {"encoder": recipe.encoder} | arguments


def beginning_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """The format and the day that a run began with. An empty record is that of a new run."""
    return {"run_format": record.get("format", files.FORMAT), "started": record.get("started") or str(date.today())}


def _embedder_options(stored: Json | None) -> dict[str, object]:
    if stored is None:
        return {}
    embedder = Embedder.of(stored)
    prompts = {f"{role}_prompt": embedder.prompt(role) for role in ("query", "document")}
    return {**prompts, "lower_case": embedder.lower_case, "pools_prompt": embedder.pools_prompt}


def _indexed_arguments(config: Config) -> dict[str, Any]:
    data = config.data
    training = [indexed_prefix(data.path)]
    held_out = [indexed_prefix(data.validation_path)]
    return {
        "paths": {"train": training, "validation": held_out, "test": held_out} if data.validation_path else training,
        "seq_length": data.seq_length,
        "micro_batch_size": data.micro_batch_size,
        "global_batch_size": data.global_batch_size,
        "split": f"{1 - data.validation_fraction:f},{data.validation_fraction:f},0",
        "index_mapping_dir": data.cache_dir,
    }


def data_arguments(
    config: Config, recipe: Recipe, beginning: Mapping[str, Any], embedder: Json | None = None
) -> dict[str, Any]:
    """All but the tokenizer. Those of Megatron's ``.bin`` files have ``paths``, and are for ``IndexedData``."""
    of_trainer = {"seed": config.trainer.seed, "epochs": config.trainer.epochs}
    if indexed_prefix(config.data.path):
        return _indexed_arguments(config) | of_trainer
    options = dataclasses.asdict(config.data) | recipe.data_options(config) | _embedder_options(embedder)
    common = {field.name: options.pop(field.name) for field in dataclasses.fields(Data)}
    del common["tokenizer"]
    options.pop("chat_template", None)  # which is the tokenizer's
    return {**common, **of_trainer, **beginning, "options": options}
