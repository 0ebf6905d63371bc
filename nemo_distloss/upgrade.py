"""Opens the runs of earlier formats. No other module compares format numbers.

A run keeps the format that it was started in. ``upgrade`` gives its ``run.json`` every key that today's has, and
``rules_of`` says in which ways the run must go on as it began. The names in its checkpoints are in ``stored``.
"""

from typing import Any, NamedTuple

FORMAT = 4  # of a new run


class Rules(NamedTuple):
    """The defaults are the rules of a new run."""

    reads_rope_parameters: bool = True  # of a source's config
    refuses_unknown_settings: bool = True  # of a source's config
    fits_defaults_to_data: bool = True  # one epoch, a dataset's validation split, and the model's own length
    reads_by_split: bool = True  # otherwise all splits of a dataset are trained on
    refuses_records: bool = True  # otherwise a record that today's checks refuse is counted, and teaches nothing
    routes_no_padding: bool = True  # otherwise a checkpoint's experts stay in Megatron's MoE layer, which routes it
    tokenised_otherwise: tuple[str, ...] = ()  # the data modules whose rules for tokens have changed since


_FORMAT_3 = Rules(
    fits_defaults_to_data=False,
    reads_by_split=False,
    refuses_records=False,
    routes_no_padding=False,
    tokenised_otherwise=("PreferenceData", "SupervisedData"),
)
_FORMAT_2 = _FORMAT_3._replace(tokenised_otherwise=(*_FORMAT_3.tokenised_otherwise, "TripletData"))
_FORMAT_1 = _FORMAT_2._replace(
    reads_rope_parameters=False,
    refuses_unknown_settings=False,
    tokenised_otherwise=(*_FORMAT_2.tokenised_otherwise, "TextData", "BertData"),
)


def rules_of(run_format: int) -> Rules:
    return {1: _FORMAT_1, 2: _FORMAT_2, 3: _FORMAT_3}.get(run_format, Rules())


def _kept_defaults(record: dict[str, Any]) -> dict[str, Any]:
    """The run's values of the config keys whose defaults have changed since it began."""
    if rules_of(record["format"]).fits_defaults_to_data:
        return {}
    values = {"data.seq_length": record["data"].get("seq_length")}
    if (weights := record["model"].get("moe_aux_loss_coeff")) is not None:
        names = "model.moe.aux_loss", "model.moe.seq_aux_loss"
        values |= dict(zip(names, weights if isinstance(weights, list) else [weights, 0.0], strict=False))
        values["model.moe.capacity_factor"] = record["model"].get("moe_expert_capacity_factor")
    return values


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """A ``run.json`` with the keys that its format lacked. ``None`` stands for a value that it did not record."""
    added = {
        **dict.fromkeys(("id", "started", "max_steps", "source_checkpoint", "data_arguments", "origin")),
        "working_directory": "",
        "keep_checkpoints": 0,
        "fills_epochs": False,
        "tokenizer_files": [],
        "first_tokens": record["data"].get("content"),
    }
    of_model = dict.fromkeys(("lora", "embedder", "teacher")) | {"shared_expert_gate": False, "reward": False}
    changed = {
        "model": of_model | record["model"],
        "loss": {"pool": "micro_batch"} | record["loss"],
        "kept_defaults": _kept_defaults(record),
    }
    return added | record | changed
