"""One record of a user's file, whatever the file's format. It names its line in whatever is wrong with it."""

import ast
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from nemo_distloss.data.files.text import normalised

_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\"""")
_MAX_NESTING = 100  # of lists and objects. Templates and comparisons recurse.


class _Ambiguous:
    """Stands for a key that an object has twice, with different values. It is an error only if it is read."""

    def __repr__(self) -> str:
        raise ValueError("a key is given twice, with different values")


_AMBIGUOUS = _Ambiguous()


def fields_of(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        fields[key] = value if key not in fields or fields[key] == value else _AMBIGUOUS
    return fields


def folded(key: str) -> str:
    return key.strip().lower()


def folded_fields(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return fields_of((folded(key), value) for key, value in pairs)


def _json_value(text: str) -> Any:
    return json.loads(text, object_pairs_hook=fields_of, strict=False)


def _python_literal(code: str) -> Any:
    """NumPy prints a list without commas, which is refused: Python would read ``['a' 'b']`` as ``['ab']``."""
    tree = ast.parse(code.strip(), mode="eval")
    strings = sum(isinstance(node, ast.Constant) and isinstance(node.value, str) for node in ast.walk(tree))
    if strings != len(_QUOTED.findall(code)):
        raise ValueError("strings without commas")
    return ast.literal_eval(tree)


@dataclass(frozen=True)
class Record:
    """Its own keys are in lower case. Those of the objects inside it are as they were written."""

    fields: dict[str, Any]
    source: str
    line: int
    unit: str = "line"  # or "row"
    cells: bool = False  # every value is a cell of a CSV file, and so a string

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.source}, {self.unit} {self.line}: {problem}")

    def too_deep(self, name: str) -> ValueError:
        return self.error(f"{name} is nested too deeply: the limit is {_MAX_NESTING} levels")

    def part(self, fields: dict[str, Any]) -> "Record":
        """An object inside this record, such as a message."""
        return replace(self, fields=folded_fields(fields.items()), cells=False)

    def _shallow(self, value: Any, name: str) -> Any:
        level = [value]
        for _ in range(_MAX_NESTING + 1):
            containers = [each for each in level if isinstance(each, dict | list | tuple)]
            if not containers:
                return value
            level = [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
        raise self.too_deep(name)

    def get(self, *keys: str) -> Any:
        """The value of whichever of these keys, all names for one thing, the record has. An empty cell is none."""
        absent = (None, "") if self.cells else (None,)
        found = {key: self.fields[key] for key in keys if self.fields.get(key) not in absent}
        values = [self._shallow(value, repr(key)) for key, value in found.items()]
        if any(value is _AMBIGUOUS or (value is not values[0] and value != values[0]) for value in values):
            raise self.error(f"{' and '.join(map(repr, found))} is given twice, with different values")
        return values[0] if values else None

    def require(self, *keys: str) -> Any:
        if (value := self.get(*keys)) is not None:
            return value
        if present := [key for key in keys if key in self.fields]:
            if self.cells:
                return ""
            raise self.error(f"{present[0]!r} is null")
        raise self.error(f"there is no {' or '.join(map(repr, keys))}; the keys are {sorted(self.fields)}")

    def text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"{name} must be a string, got {shown(value)}")
        if _SURROGATE.search(value):
            raise self.error(f"{name} holds half of a surrogate pair, which is no character")
        return normalised(value)

    def unpacked(self, value: Any, name: str) -> Any:
        """The list or object that a string spells, in JSON or as pandas writes it. Any other value as it is."""
        if not isinstance(value, str):
            return value
        for parse in (_json_value, _python_literal):
            try:
                parsed = parse(value)
            except RecursionError:
                raise self.too_deep(name) from None
            except (ValueError, TypeError, SyntaxError, MemoryError):
                continue
            return self._shallow(parsed, name)
        raise self.error(f"{name} must be a list, or a string that spells one in JSON, got {shown(value)}")


def shown(value: Any) -> str:
    """The start of a value, for an error."""
    return json.dumps(value, ensure_ascii=False, default=lambda _: "...")[:60].encode(errors="replace").decode()
