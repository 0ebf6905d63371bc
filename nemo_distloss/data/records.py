"""Reads JSON and JSONL files one record at a time, and names the line of whatever is wrong."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_distloss.data.text import blocks, normalised

MAX_RECORD = 16 * 2**20  # characters
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined with cat have byte-order marks inside


class _Ambiguous:
    """Stands for a key that a record has twice, with different values. It is an error only if it is read."""


def _fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in pairs:
        key = key.strip().lower()
        folded[key] = value if folded.get(key, value) == value else _Ambiguous
    return folded


@dataclass(frozen=True)
class Record:
    """A JSON object with its keys in lower case."""

    fields: dict[str, Any]
    source: str
    line: int

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.source}, line {self.line}: {problem}")

    def get(self, *keys: str) -> Any:
        """The value of whichever of these keys, all names for one thing, the record has."""
        found = {key: self.fields[key] for key in keys if self.fields.get(key) is not None}
        values = list(found.values())
        if any(value is _Ambiguous or value != values[0] for value in values):
            raise self.error(f"{' and '.join(map(repr, found))} is given twice, with different values")
        return values[0] if values else None

    def require(self, *keys: str) -> Any:
        if (value := self.get(*keys)) is None:
            raise self.error(f"there is no {' or '.join(map(repr, keys))}; the keys are {sorted(self.fields)}")
        return value

    def text(self, value: Any, name: str) -> str:
        if not isinstance(value, str):
            raise self.error(f"{name} must be a string, got {str(value)[:60]}")
        if re.search("[\ud800-\udfff]", value):
            raise self.error(f"{name} holds half of a surrogate pair, which is no character")
        return normalised(value)


class _Cursor:
    def __init__(self, path: Path) -> None:
        self.path, self.blocks = path, blocks(path)
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=_fold_keys)

    def error(self, problem: str, lines_on: int = 0) -> ValueError:
        return ValueError(f"{self.path}, line {self.line + lines_on}: {problem}")

    def read_more(self) -> bool:
        block = next(self.blocks, "")
        if block:
            self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self.move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def record(self) -> Record:
        if self.peek() != "{":
            raise self.error(f"a record must be a JSON object, got {self.text[self.at : self.at + 40]!r}")
        too_large = self.error(f"the record is longer than the limit of {MAX_RECORD:,} characters")
        while True:
            try:
                fields, end = self.decoder.raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise self.error("the record is nested too deeply") from None
            except json.JSONDecodeError as error:
                cut_short = "\n" not in self.text[error.pos :].rstrip()  # it may go on in the next block
                if cut_short and len(self.text) - self.at > MAX_RECORD:
                    raise too_large from None
                if not (cut_short and self.read_more()):
                    later = self.text.count("\n", self.at, error.pos)
                    where = f" on line {self.line + later}" if later else ""
                    raise self.error(f"the record is not valid JSON: {error.msg.removesuffix(' at')}{where}") from None
        if end - self.at > MAX_RECORD:
            raise too_large
        record = Record(fields, str(self.path), self.line)
        self.move(end)
        return record


def records(path: Path) -> Iterator[Record]:
    """The objects of a JSON array, or of a file that has them one after another, as JSONL does."""
    cursor = _Cursor(path)
    if not cursor.take("["):
        while cursor.peek():
            yield cursor.record()
        return
    while not cursor.take("]"):
        yield cursor.record()
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("the array goes on with neither ',' nor ']'; is the file cut off?")
    if cursor.peek():
        raise cursor.error("there is more after the end of the array")
