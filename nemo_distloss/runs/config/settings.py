"""Reads the settings that a person gave, as overrides or in a YAML file."""

import itertools
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from nemo_distloss.data.files.text import blocks, existing_file

PROMPTS = ("model.query_prompt", "model.document_prompt")
GROUPS = ("recipe", "model", "loss", "data", "parallel", "trainer")
_DATE = "tag:yaml.org,2002:timestamp"  # which no key takes
_MAX_VALUES = 10_000  # in a file, once its aliases are written out


class Setting(typing.NamedTuple):
    key: str
    value: Any
    origin: str = ""  # the file and line, if it comes from one
    text: str | None = None  # a single value as it was typed

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.origin}: {problem}" if self.origin else problem)


def from_overrides(overrides: Sequence[str]) -> Iterator[Setting]:
    for text in overrides:
        key, equals, raw = text.partition("=")
        if not equals:
            raise ValueError(f"an override must look like key=value, got {text!r}")
        name = key.lstrip("+").strip().lower()
        if name in PROMPTS and raw != "null" and not re.fullmatch(r"""(['"]).*\1""", raw, re.DOTALL):
            yield Setting(name, raw, text=raw)  # the parser would take its last space away
            continue
        try:
            (override,) = OverridesParser.create().parse_overrides([f"key={raw}"])
            value = raw if override.is_sweep_override() else override.value()
        except HydraException:  # a path with accents or brackets, say
            value = raw
        except RecursionError:
            raise ValueError(f"the value of {key} is nested too deeply") from None
        for setting in _flattened(key.lstrip("+"), value, ""):
            yield setting if isinstance(value, dict) else setting._replace(text=raw)


def _flattened(key: str, value: Any, origin: str) -> Iterator[Setting]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}", inner, origin)
    else:
        yield Setting(key.strip().lower(), value, origin)


def _from_node(node: yaml.Node, key: str, path: Path) -> Iterator[Setting]:
    origin = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            yield from _from_node(child, f"{key}.{name.value}" if key else str(name.value), path)
    elif key.lower() == "defaults" and isinstance(node, yaml.SequenceNode):  # Hydra's way to choose from the groups
        for entry in node.value:
            if isinstance(entry, yaml.MappingNode):
                for choice in _from_node(entry, "", path):
                    yield choice._replace(key=choice.key.removeprefix("override").strip(" /"))
            elif entry.value not in ("_self_", "config", "/config"):
                raise ValueError(f"{origin}: defaults can only choose from {', '.join(GROUPS)}, got {entry.value!r}")
    elif key:
        text = node.value if isinstance(node, yaml.ScalarNode) else None
        value = yaml.constructor.SafeConstructor().construct_document(node) if node.tag != _DATE else text
        if key.lower() != "defaults" or value is not None:
            yield Setting(key.strip().lower(), value, origin, text)
    else:
        raise ValueError(f"{origin}: a config must be a mapping of keys to values")


def _check_size(root: yaml.Node, path: Path) -> None:
    """A few lines of aliases of aliases can stand for billions of values."""
    counter = itertools.count()

    def visit(node: yaml.Node) -> None:
        if next(counter) > _MAX_VALUES:
            raise ValueError(f"{path} has more than the limit of {_MAX_VALUES:,} values, with its aliases written out")
        if isinstance(node, yaml.MappingNode):
            for child in itertools.chain.from_iterable(node.value):
                visit(child)
        elif isinstance(node, yaml.SequenceNode):
            for child in node.value:
                visit(child)

    visit(root)


def _from_file(file: str | Path) -> list[Setting]:
    path = existing_file(file)
    try:
        root = yaml.compose("".join(blocks(path)), yaml.SafeLoader)
        if root is None:
            raise ValueError(f"{path} is empty")
        _check_size(root, path)
        settings = list(_from_node(root, "", path))
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply, or contains itself") from None
    seen: dict[str, Any] = {}
    for setting in settings:
        if setting.key in seen and seen[setting.key] != setting.value:
            raise setting.error(f"{setting.key} is given twice, with different values")
        seen[setting.key] = setting.value
    return settings


def read_settings(overrides: Sequence[str], file: str | Path | None) -> list[Setting]:
    return [*(_from_file(file) if file else []), *from_overrides(overrides)]
