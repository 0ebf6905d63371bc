"""``nemo-distloss export``: a run's last checkpoint as a folder for transformers."""

import warnings
from argparse import Namespace
from pathlib import Path

from nemo_distloss._environment import import_megatron, require_nemo
from nemo_distloss.runs import files


def run(options: Namespace) -> int:
    source, folder = Path(options.run), Path(options.folder)
    record, checkpoint = files.read_record(source), files.required_checkpoint(source)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty")
    require_nemo()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of Transformer Engine and Apex
        import_megatron()  # the checkpoint's index names its classes
    from transformers import AutoTokenizer

    from nemo_distloss.models.checkpoint import described_settings
    from nemo_distloss.models.export import export
    from nemo_distloss.runs.source import origin_of_run

    tokenizer = AutoTokenizer.from_pretrained(source / "tokenizer")
    settings = record["model"]
    if "origin" not in record:  # release 0.1.0 recorded only some of what changes a model's arithmetic
        settings = described_settings(checkpoint) | settings
    export(checkpoint / "weights", settings, origin_of_run(record), tokenizer, folder)
    print(f"Wrote the model after {files.step_of(checkpoint) + 1} steps to {folder}.")
    if record["model"].get("moe_expert_capacity_factor"):
        print("transformers has no expert capacity: its logits are those of the run's model with no choice dropped.")
    return 0
