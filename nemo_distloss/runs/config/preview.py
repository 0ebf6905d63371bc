"""A run's data as ``show`` reads them: from a config or from a run's folder. It imports no NeMo."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nemo_distloss.data.samples.base import Samples
from nemo_distloss.data.samples.corpus import BertSamples, TextSamples
from nemo_distloss.data.samples.preference import PreferenceSamples, RewardSamples
from nemo_distloss.data.samples.supervised import SupervisedSamples
from nemo_distloss.data.samples.triplets import TripletSamples
from nemo_distloss.data.tokens.tokenizer import TextTokenizer
from nemo_distloss.models.checkpoint.context import Call, context_file, described_settings, read_context
from nemo_distloss.models.hub.embedder import Embedder
from nemo_distloss.models.hub.tokenizer_files import open_saved_tokenizer
from nemo_distloss.runs.config.data_arguments import beginning_of, data_arguments, tokenizer_arguments
from nemo_distloss.runs.config.evaluation import data_found_again
from nemo_distloss.runs.config.recipe import Recipe, Recipes
from nemo_distloss.runs.config.schema import Config
from nemo_distloss.runs.config.source import chosen_embedder, fit_to_checkpoint, fit_to_teacher, hub_source
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint, run_and_checkpoint

_KINDS: tuple[type[Samples], ...] = (
    BertSamples,
    PreferenceSamples,
    RewardSamples,
    SupervisedSamples,
    TextSamples,
    TripletSamples,
)


class Preview(NamedTuple):
    recipe: Recipe
    tokenizer: TextTokenizer
    arguments: Mapping[str, Any]  # of the data module
    record: dict[str, Any] | None  # of the run that has begun

    def samples(self) -> Samples:
        kind = next(kind for kind in _KINDS if kind.module_name == self.recipe.data)
        samples = kind(self.tokenizer, **self.arguments)
        samples.tokenise_and_split()
        return samples


def _model_settings(config: Config, recipe: Recipe) -> dict[str, Any]:
    """Those that the data depend on. Reading a source also settles ``data.seq_length``."""
    fit_to_teacher(config)
    if source := hub_source(config):
        return source.settings | {"vocab_size": source.vocabulary}
    settings: dict[str, Any] = {"seq_length": config.data.seq_length}
    if config.model.source and (checkpoint := nemo_checkpoint(Path(config.model.source))):
        settings = described_settings(checkpoint)
        fit_to_checkpoint(config, checkpoint, settings)
    if not recipe.embeds:
        return settings
    embedder = chosen_embedder(config, lambda: Embedder.of(settings.get("embedder")), settings["seq_length"])
    return settings | {"embedder": embedder}


def model_and_tokenizer(config: Config) -> tuple[dict[str, Any], TextTokenizer]:
    settings = _model_settings(config, config.definition)
    return settings, TextTokenizer(**tokenizer_arguments(config, config.definition, settings.get("vocab_size")))


def of_config(config: Config) -> Preview:
    recipe = config.definition
    settings, tokenizer = model_and_tokenizer(config)
    beginning = beginning_of(files.started_run(Path(config.out_dir)) or {})
    return Preview(recipe, tokenizer, data_arguments(config, recipe, beginning, settings.get("embedder")), None)


def _described_arguments(run: Path) -> dict[str, Any]:
    _, checkpoint = run_and_checkpoint(run, None)
    if not isinstance(data := read_context(checkpoint)["data"], Call):
        raise ValueError(f"{context_file(checkpoint)} describes no data")
    return {str(name): value for name, value in data.arguments.items() if name != "tokenizer"}


def _found_again(paths: Any, record: Mapping[str, Any]) -> Any:
    if isinstance(paths, dict):
        return {split: _found_again(each, record) for split, each in paths.items()}
    return (
        [_found_again(each, record) for each in paths] if isinstance(paths, list) else data_found_again(paths, record)
    )


def of_run(recipes: Recipes, path: Path) -> Preview:
    """``path`` is a run's ``out_dir``, or a checkpoint inside one."""
    run = path if (path / files.RECORD).exists() else run_and_checkpoint(path, None)[0]
    record = files.read_record(run)
    open_saved_tokenizer(run / "tokenizer", record["tokenizer_files"])
    arguments = (record["data_arguments"] or _described_arguments(run)) | beginning_of(record)
    for key in {"path", "validation_path", "paths"} & arguments.keys():
        arguments[key] = _found_again(arguments[key], record)
    return Preview(recipes[record["recipe"]], TextTokenizer(str(run / "tokenizer")), arguments, record)
