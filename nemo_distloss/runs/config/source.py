"""Reads ``model.source`` as far as that needs no NeMo, so that what cannot run is refused before any rank starts."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nemo_distloss._console import say
from nemo_distloss._errors import explaining
from nemo_distloss.models.checkpoint.context import described_settings, describes_reward_model, read_context
from nemo_distloss.models.export.model import Origin
from nemo_distloss.models.family import Family
from nemo_distloss.models.hub import config as hub
from nemo_distloss.models.hub.embedder import POOLINGS, Embedder, read_embedder
from nemo_distloss.models.hub.json_files import Json
from nemo_distloss.runs.config.layout import DECODER_POSITIONS, check_layout, fit_to_own_model, fit_to_source, sizes_of
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint, run_of
from nemo_distloss.upgrade import rules_of


class HubSource(NamedTuple):
    family: Family
    settings: dict[str, Any]
    vocabulary: int


def _files(name: str, run_format: int) -> dict[str, Json]:
    """The source's settings files, as a run of this format reads them."""
    found = hub.source_files(name)
    if not rules_of(run_format).reads_rope_parameters and found[hub.CONFIG].pop("rope_parameters", None):
        say(f"This run was started without the rope_parameters of {name}, and keeps the rotary settings that it had.")
    return found


def chosen_embedder(config: Config, of_source: Callable[[], Embedder], positions: int) -> Json | None:
    """The source's, but for the keys that are given. A run that began without reading its source's goes on so."""
    model = config.model
    record = files.started_run(Path(config.out_dir))
    embedder = Embedder() if record and record["model"]["embedder"] is None else of_source()
    embedder = dataclasses.replace(
        embedder,
        pooling=model.pooling or embedder.pooling,
        max_seq_length=model.max_seq_length or embedder.max_seq_length,
    )
    for role, prompt in {"query": model.query_prompt, "document": model.document_prompt}.items():
        embedder = embedder if prompt is None else embedder.with_prompt(role, prompt)
    if embedder.pooling not in POOLINGS:
        raise ValueError(
            f"{model.source} pools by {embedder.pooling}, which is not implemented. "
            f"To train it with another pooling, set model.pooling to one of {', '.join(POOLINGS)}."
        )
    if (embedder.max_seq_length or 0) > positions:
        raise ValueError(f"model.max_seq_length = {embedder.max_seq_length}, but the model has {positions} positions")
    return embedder.stored()


def hub_source(config: Config) -> HubSource | None:
    """``None`` if the run starts from scratch or from a NeMo checkpoint."""
    name = config.model.source
    if name is None or nemo_checkpoint(Path(name)):
        return None
    run_format = files.format_in(Path(config.out_dir))
    values = _files(name, run_format)[hub.CONFIG]
    family, settings = hub.read_model(name, values, rules_of(run_format).refuses_unknown_settings)
    if family.encoder != config.definition.encoder:
        raise ValueError(f"recipe={config.recipe} cannot start from {name}, which is a {family.model_type} model")
    if family.is_reward_model and not config.definition.scores:
        raise ValueError(f"recipe={config.recipe} cannot start from {name}, which is a reward model")
    if config.definition.embeds:
        settings["embedder"] = chosen_embedder(config, lambda: read_embedder(name), settings["seq_length"])
    fit_to_source(config, {**family.fixed, **settings})
    return HubSource(family, settings, hub.parsed(values).vocab_size)


def _teacher_settings(name: str) -> Mapping[str, Any] | None:
    """``None`` if it predicts no next token."""
    if checkpoint := nemo_checkpoint(Path(name)):
        settings = described_settings(checkpoint)
        return None if "pooled" in settings or describes_reward_model(read_context(checkpoint)["model"]) else settings
    family, settings = hub.read_model(name, hub.source_files(name)[hub.CONFIG])
    return None if family.encoder or family.is_reward_model else {**family.fixed, **settings}


def fit_to_teacher(config: Config) -> None:
    """The teacher runs at the student's layout, and on its batches. So it is read before the student's source."""
    if (name := config.model.teacher) is None:
        return
    if (settings := _teacher_settings(name)) is None:
        raise ValueError(f"model.teacher={name} predicts no next token")
    parallel = config.parallel
    model = sizes_of(settings)
    if model.moe is not None and parallel.tp > 1:
        if parallel.sequence_parallel is False:
            raise ValueError("the teacher's experts under parallel.tp need parallel.sequence_parallel=true")
        parallel.sequence_parallel = True
    with explaining(f"for model.teacher={name},"):
        check_layout(parallel, dataclasses.replace(model, num_attention_heads=None, num_query_groups=None))  # padded
    if settings["position_embedding_type"] == "learned_absolute":
        positions = settings["seq_length"]
        config.data.seq_length = config.data.seq_length or positions
        if config.data.seq_length > positions:
            raise ValueError(f"data.seq_length = {config.data.seq_length}, but {name} has {positions} positions")
    if config.model.source is None:
        fit_to_own_model(config)


def origin_of_source(source: str, run_format: int) -> Origin:
    """That of a Hugging Face model, or of the run that a checkpoint belongs to."""
    if (checkpoint := nemo_checkpoint(Path(source))) is None:
        return Origin(_files(source, run_format))
    run = run_of(checkpoint)
    return Origin() if run is None else origin_of_run(files.read_record(run))


def fit_to_checkpoint(config: Config, checkpoint: Path, settings: Mapping[str, Any]) -> None:
    """``fit_to_source`` for a NeMo checkpoint, whose length may be no limit, but only its former window."""
    if config.data.seq_length is None and settings["position_embedding_type"] == "rope":
        has_a_limit = origin_of_source(str(checkpoint), files.FORMAT).files
        config.data.seq_length = max(settings["seq_length"], 0 if has_a_limit else DECODER_POSITIONS)
    fit_to_source(config, settings)


def origin_of_run(record: dict[str, Any]) -> Origin:
    """A record that has no origin has only the name of its source, which is then read again."""
    if record["origin"] is not None:
        return Origin(**record["origin"])
    if (source := record["model"]["source"]) is None:
        return Origin()
    try:
        return origin_of_source(source, record["format"])
    except (OSError, ValueError, RecursionError):
        say(f"The source {source} can no longer be read, so its config and generation settings are not carried on.")
        return Origin()
