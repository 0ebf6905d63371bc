"""Tells a run whose data have changed from one whose data are tokenised by other rules than it began with."""

from pathlib import Path
from typing import Any

from nemo_distloss.models.checkpoint.context import Call, read_context
from nemo_distloss.runs.store.checkpoints import last_checkpoint
from nemo_distloss.upgrade import rules_of

_SAMPLES_FOLLOW_TOKENS = ("TextData", "BertData")


def _has_the_same_name(run: Path, path: str | None) -> bool:
    """Data may have been moved since, so only the last part of the path counts."""
    checkpoint = last_checkpoint(run)
    data = checkpoint and read_context(checkpoint)["data"]
    return not isinstance(data, Call) or Path(data.arguments.get("path") or "").name == Path(path or "").name


def has_other_rules(run: Path, record: dict[str, Any], identity: dict[str, Any], path: str | None) -> bool:
    """Whether the data of this identity give other tokens than the run has had, and seem to be the run's own."""
    before = record["data"]
    if identity["class"] != before["class"] or identity["content"] == before.get("content"):
        return False
    if "inputs" in before:
        return identity["inputs"] == before["inputs"] or identity["content"] == record["first_tokens"]
    if identity["class"] not in rules_of(record["format"]).tokenised_otherwise:
        return False
    has_as_many_records = identity["class"] in _SAMPLES_FOLLOW_TOKENS or identity["samples"] == before.get("samples")
    return has_as_many_records and _has_the_same_name(run, path)
