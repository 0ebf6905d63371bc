"""``nemo-distloss export``: a run's checkpoint as a folder for transformers, or its adapters for peft."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from nemo_distloss import _console
from nemo_distloss._environment import import_megatron, require_nemo
from nemo_distloss._files import check_unused, whole_folder
from nemo_distloss.models.checkpoint.vetting import check_model_weights
from nemo_distloss.runs.store import files
from nemo_distloss.runs.store.checkpoints import nemo_checkpoint, run_and_checkpoint


def _hub_source(record: dict[str, Any]) -> str | None:
    """The run's source, if that is a Hugging Face model, by a name that holds in any working directory."""
    from nemo_distloss.runs.config.evaluation import found_again

    source = found_again(record["model"]["source"], record)
    if source is None or record["source_checkpoint"] or nemo_checkpoint(Path(source)):
        return None
    return str(Path(source).resolve()) if Path(source).is_dir() else source


def run(options: Namespace) -> int:
    source, checkpoint = run_and_checkpoint(Path(options.run), options.checkpoint)
    record = files.read_record(source)
    if options.adapter and not record["model"]["lora"]:
        raise ValueError(f"--adapter is for a run with model.lora, and {source} has trained all its weights")
    folder = Path(options.folder)
    check_unused(folder)
    require_nemo()
    check_model_weights(checkpoint / "weights", options.trust_checkpoint)
    with _console.diverted(Path(os.devnull)):
        import_megatron()  # the checkpoint's index names its classes
    from nemo_distloss.models.checkpoint.context import described_settings
    from nemo_distloss.models.export.adapter import BASE, export_adapter, is_as_its_source
    from nemo_distloss.models.export.model import export
    from nemo_distloss.models.hub.tokenizer_files import open_saved_tokenizer
    from nemo_distloss.runs.config.source import origin_of_run

    tokenizer = open_saved_tokenizer(source / "tokenizer", record["tokenizer_files"])
    settings = record["model"]
    if record["origin"] is None:  # such a record has only some of what changes a model's arithmetic
        settings = described_settings(checkpoint) | settings
    try:
        origin = origin_of_run(record)
        origin.target(settings)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{source / files.RECORD} is damaged: {type(error).__name__}: {error}") from None
    origin.stop_tokens = origin.stop_tokens or [tokenizer.eos_token_id]  # earlier releases did not record the usual end
    if options.adapter:
        named = _hub_source(record) if is_as_its_source(settings, origin) else None
        base = named or str(folder.resolve() / BASE)
        with whole_folder(folder) as partial:
            export_adapter(checkpoint / "weights", settings, origin, tokenizer, partial, base, writes_base=not named)
        print(f"Wrote the adapter of {checkpoint} to {folder}. Its base model is {base}.")
    else:
        with whole_folder(folder) as partial:
            export(checkpoint / "weights", settings, origin, tokenizer, partial)
        print(f"Wrote the model of {checkpoint} to {folder}.")
    if record["model"].get("moe_expert_capacity_factor"):
        print("transformers has no expert capacity: its logits are those of the run's model with no choice dropped.")
    return 0
