"""A NeMo checkpoint's ``io.json`` as plain data: the calls that made its run. Reading it imports nothing."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nemo_distloss.models.checkpoint.vetting import reading

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class Name:
    """A class, a function or a constant."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(frozen=True)
class Call:
    target: Name
    arguments: Mapping[str | int, Any]
    is_partial: bool = False

    def is_ours(self, name: str) -> bool:
        return self.target.module.startswith("nemo_distloss.") and self.target.name == name


@dataclass(frozen=True)
class Opaque:
    """What only its own code could rebuild, such as an object that NeMo has pickled."""

    kind: Name


def _value(node: Any, objects: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_value(inner, objects) for inner in node]
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "leaf":
            return node["value"]
        case "ref":
            return _value(objects[node["key"]], objects)
        case "pyref":
            return Name(node["module"], node["name"])
    kind = _value(node["type"], objects)
    items = [_value(item, objects) for _, item in node["items"]]
    metadata = _value(node["metadata"], objects)
    if isinstance(metadata, Call):
        return Call(metadata.target, dict(zip(metadata.arguments, items, strict=True)), kind.name.endswith("Partial"))
    if kind.name == "BuildableTraverserMetadata":
        return Call(items[0], dict.fromkeys(items[1]))
    if kind.module == "builtins" and kind.name == "dict":
        return dict(zip(metadata, items, strict=True))
    if kind.module == "builtins" and kind.name in _SEQUENCES:
        return _SEQUENCES[kind.name](items)
    return Path(*items) if kind.module.startswith("pathlib") else Opaque(kind)


def context_file(checkpoint: Path) -> Path:
    return checkpoint / "context" / "io.json"


def read_context(checkpoint: Path) -> dict[str, Any]:
    """Its ``model`` and ``trainer``, and its ``data`` if it has any."""
    with reading(context_file(checkpoint)):
        graph = json.loads(context_file(checkpoint).read_bytes())
        root = _value(graph["root"], graph["objects"])
        if isinstance(root, Opaque):
            return dict.fromkeys(("model", "trainer", "data"), root)
        parts = root.arguments
        return {"model": parts["model"], "trainer": parts["trainer"], "data": parts.get("extra", {}).get("datamodule")}


def described_settings(checkpoint: Path) -> dict[str, Any]:
    """The fields of the model's config, from the description that NeMo writes for people."""
    with reading(path := checkpoint / "context" / "model.yaml"):
        return dict(yaml.safe_load(path.read_bytes())["config"])


def our_tokenizer(model: object) -> dict[str, Any] | None:
    """Its arguments, if the model that a checkpoint describes has our ``Tokenizer``."""
    tokenizer = model.arguments.get("tokenizer") if isinstance(model, Call) else None
    if isinstance(tokenizer, Call) and tokenizer.is_ours("Tokenizer"):
        return {str(name): value for name, value in tokenizer.arguments.items()}
    return None


def describes_reward_model(model: object) -> bool:
    return isinstance(model, Call) and (model.is_ours("RewardModel") or model.is_ours("LoraRewardModel"))


def adapter_scale(model: object) -> float | None:
    """Alpha over the rank, if the model that a checkpoint describes has LoRA's adapters."""
    if isinstance(model, Call) and (model.is_ours("LoraModel") or model.is_ours("LoraRewardModel")):
        return model.arguments["alpha"] / model.arguments["rank"]
    return None
