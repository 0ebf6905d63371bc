"""Tells a run whose data have changed from one whose data are tokenised by other rules than it began with."""

from pathlib import Path
from typing import Any

from nemo_distloss.models.context import Call, read_context
from nemo_distloss.runs.checkpoints import last_checkpoint

# For records with no digest of their inputs: the last format in which each data module tokenised by other rules.
_OTHER_RULES_UNTIL = {"TextData": 1, "BertData": 1, "TripletData": 2, "PreferenceData": 3, "SupervisedData": 3}
_SAMPLES_FOLLOW_TOKENS = ("TextData", "BertData")


def _has_the_same_name(run: Path, path: str | None) -> bool:
    """Data may have been moved since, so only the last part of the path counts."""
    checkpoint = last_checkpoint(run)
    data = checkpoint and read_context(checkpoint)["data"]
    return not isinstance(data, Call) or Path(data.arguments.get("path") or "").name == Path(path or "").name


def first_tokens(record: dict[str, Any]) -> str:
    """The digest of the tokens that a run began with."""
    return record.get("first_tokens", record["data"].get("content"))


def has_other_rules(run: Path, record: dict[str, Any], identity: dict[str, Any], path: str | None) -> bool:
    """Whether the data of this identity give other tokens than the run has had, and seem to be the run's own."""
    before = record["data"]
    if identity["class"] != before["class"] or identity["content"] == before.get("content"):
        return False
    if "inputs" in before:
        return identity["inputs"] == before["inputs"] or identity["content"] == first_tokens(record)
    if record["format"] > _OTHER_RULES_UNTIL.get(identity["class"], 0):
        return False
    has_as_many_records = identity["class"] in _SAMPLES_FOLLOW_TOKENS or identity["samples"] == before.get("samples")
    return has_as_many_records and _has_the_same_name(run, path)
