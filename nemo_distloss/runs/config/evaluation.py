"""The config with which a run is evaluated: its own, as its checkpoint describes it. It imports no NeMo."""

import dataclasses
import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nemo_distloss.models.checkpoint.context import Call, context_file, read_context
from nemo_distloss.models.checkpoint.vetting import check_index, reading
from nemo_distloss.runs.config.compose import resolve
from nemo_distloss.runs.config.layout import fit_to_source
from nemo_distloss.runs.config.recipe import Recipes
from nemo_distloss.runs.config.schema import Config, Data
from nemo_distloss.runs.config.settings import Setting, from_overrides
from nemo_distloss.runs.config.validate import indexed_prefix, validate
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import run_and_checkpoint
from nemo_distloss.runs.store.reference_file import REFERENCE, read_reference

_OF_ANOTHER_FILE = ("data.format", "data.seq_length", "data.max_validation_samples")
_OPEN_KEYS = (
    "data.path",
    *_OF_ANOTHER_FILE,
    "data.micro_batch_size",
    "data.global_batch_size",
    "data.packed",
    "data.cache_dir",
    "model.trust_checkpoint",
    "trainer.accelerator",
    "trainer.nodes",
    "trainer.precision",
)


class Evaluated(NamedTuple):
    run: Path
    checkpoint: Path
    record: dict[str, Any]
    config: Config
    options: dict[str, Any]  # of the data module, as it was trained with
    is_held_out: bool  # and not another file


def found_again(path: str | None, record: Mapping[str, Any]) -> str | None:
    """A relative path is first looked for where the run was started."""
    if path is None:
        return None
    there = Path(record["working_directory"], path)
    return str(there) if there.exists() else path


def data_found_again(path: str | None, record: Mapping[str, Any]) -> str | None:
    """It may also be a glob, or the common start of Megatron's files."""
    if path is None:
        return None
    folder = record["working_directory"]
    if Path(folder, path).exists() or Path(folder, f"{path}.idx").exists():
        return str(Path(folder, path))
    pattern = str(Path(glob.escape(folder), path))
    return pattern if any(glob.iglob(pattern, recursive=True)) else path


def _indexed_data(data: Mapping[Any, Any], trainer: Mapping[Any, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron's samples depend on how many of them a run asks for."""
    paths = data["paths"]
    if isinstance(paths, dict):
        keys = {"data.path": paths["train"][0], "data.validation_path": paths["validation"][0]}
    else:
        keys = {"data.path": paths[0], "data.validation_fraction": float(data["split"].split(",")[1])}
    if batches := trainer["limit_val_batches"]:
        keys["data.max_validation_samples"] = batches * data["global_batch_size"] if isinstance(batches, int) else None
    return keys | {
        "data.cache_dir": data.get("index_mapping_dir"),
        "trainer.max_steps": record["max_steps"] or trainer["max_steps"],
        "trainer.checkpoint_interval": trainer["val_check_interval"],
    }


def _own_keys(checkpoint: Path, record: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys that it was trained with, as far as they matter here, and its data module's options."""
    context = read_context(checkpoint)
    with reading(context_file(checkpoint)):
        if not isinstance(context["data"], Call):
            raise ValueError("it describes no data")
        data = context["data"].arguments
        options = data.get("options") or {}
        keys = {f"data.{each.name}": data[each.name] for each in dataclasses.fields(Data) if each.name in data}
        keys |= {"data.tokenizer": None, "trainer.seed": data["seed"]}
        keys |= {"data.packed": options["packed"]} if "packed" in options else {}
        keys |= _indexed_data(data, context["trainer"].arguments, record) if "paths" in data else {}
    for key in ("data.path", "data.validation_path"):
        keys[key] = data_found_again(keys.get(key), record)
    if keys["data.validation_path"]:
        keys["data.validation_fraction"] = 0
    keys["model.teacher"] = found_again(record["model"]["teacher"], record)
    keys |= {f"model.lora.{name}": value for name, value in (record["model"]["lora"] or {}).items()}
    return keys | {"trainer.precision": "bf16" if record["trainer"].get("bf16") else "fp32"}, options


def _check_open(given: Sequence[Setting]) -> None:
    for key, *_ in given:
        if key not in _OPEN_KEYS and key.partition(".")[0] != "parallel":
            raise ValueError(f"eval takes {', '.join(_OPEN_KEYS)} and the keys of parallel, got {key}")
        if key in _OF_ANOTHER_FILE and not any(setting.key == "data.path" for setting in given):
            raise ValueError(f"{key} would change what the run has held out, so it needs a data.path")


def _all_of(path: str) -> dict[str, Any]:
    keys = {"data.format": None, "data.validation_path": None, "data.max_validation_samples": None}
    if indexed_prefix(path):
        return keys | {"data.validation_path": path, "data.validation_fraction": 0}
    return keys | {"data.validation_fraction": 1}


def _fit_global_batch(config: Config) -> None:
    """The smallest that the layout allows, if the run's own does not fit. It changes no result."""
    data = config.data
    parallel = config.parallel
    smallest = max(1, data.micro_batch_size * parallel.dp * (parallel.pp if parallel.vp > 1 else 1))
    if data.global_batch_size % smallest or _ends_in_a_partial_batch(data):
        data.global_batch_size = smallest


def _ends_in_a_partial_batch(data: Data) -> bool:
    """Of Megatron's files, which NeMo's module would leave out."""
    return bool(indexed_prefix(data.path) and (data.max_validation_samples or 0) % data.global_batch_size)


def evaluated(recipes: Recipes, path: str, which: str | None, overrides: Sequence[str]) -> Evaluated:
    run, checkpoint = run_and_checkpoint(Path(path), which)
    record = files.read_record(run)
    given = list(from_overrides(overrides))
    _check_open(given)
    named = {setting.key: setting for setting in given}
    keys, options = _own_keys(checkpoint, record)
    keys |= {"recipe": record["recipe"], "model.source": str(checkpoint), "out_dir": str(run)}
    if "data.path" in named:
        keys |= _all_of(str(named["data.path"].value))
    config = resolve(recipes, [*(Setting(key, value) for key, value in keys.items()), *given])
    data = config.data
    if "data.global_batch_size" not in named and record["loss"]["pool"] != "step":  # whose pool that is
        _fit_global_batch(config)
    if not (data.validation_fraction or data.validation_path):
        raise ValueError(f"the run in {run} has held no data out: give data.path=FILE")
    validate(config, dataclasses.replace(config.definition, takes_source=True, needs_experts=False))
    if _ends_in_a_partial_batch(data):
        raise ValueError(
            f"Megatron's .bin data are scored in whole batches, and the {data.max_validation_samples} samples to score "
            f"are no multiple of {data.global_batch_size}: change the layout or the batch sizes"
        )
    if config.model.teacher is not None:
        from nemo_distloss.runs.config.source import fit_to_teacher  # which imports transformers

        fit_to_teacher(config)
    fit_to_source(config, record["model"])
    check_index(checkpoint / "weights", config.model.trust_checkpoint)
    read_reference(run / REFERENCE)
    return Evaluated(run, checkpoint, record, config, options, "data.path" not in named)
