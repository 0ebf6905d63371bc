"""Reads JSON and JSONL files one record at a time.

ijson finds where the records end, and Python's ``json`` then decodes each. ijson's own values would not do: it refuses
the ``NaN`` that Python and pandas write, turns half of a surrogate pair into a question mark, and counts no lines.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import ijson

from nemo_distloss.data.files.record import Record, fields_of, folded_fields
from nemo_distloss.data.files.text import blocks

MAX_RECORD = 16 * 2**20  # characters
_SPACE = r"[\s\ufeff]*"  # files that were joined with cat have byte-order marks inside
_DEPTH = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_DECODER = json.JSONDecoder(object_pairs_hook=fields_of)


def _standard(text: str) -> bytes:
    """JSON of the same shape, without what the standard lacks and files have."""
    text = text.replace("NaN", "0").replace("Infinity", "0").replace("\\ud", "\\u0").replace("\\uD", "\\u0")
    return re.sub(rf"[^\S \n]|\ufeff|,(?={_SPACE}\])", " ", text).encode()


def _record_ends(texts: Iterable[str], in_array: bool) -> Iterator[tuple[str, int, bool]]:
    """Each block of the text, how many records end in it, and whether what follows those can still be JSON."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=not in_array)
    depth = 0
    held = ""  # what follows the last brace, where a word that _standard replaces may be cut in two
    for text in chain(texts, [""]):
        held += text
        end = held.rfind("}") + 1 if text else len(held)
        is_valid = True
        try:
            if end:
                parser.send(_standard(held[:end]))
            if not text:
                parser.close()
        except ijson.JSONError:
            is_valid = False
        held = held[end:]
        count = 0
        for event, _ in events:
            depth += _DEPTH.get(event, 0)
            count += depth == in_array and event != "start_array"
        events.clear()
        yield text, count, is_valid


def _decoded(text: str, start: int, path: Path, line: int) -> tuple[Record, int]:
    """The record that begins at ``start``, and its end."""
    place = Record({}, str(path), line)
    if not text.startswith("{", start):
        raise place.error(f"a record must be a JSON object, got {text[start : start + 40]!r}")
    try:
        fields, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise place.too_deep("the record") from None
    except json.JSONDecodeError as error:
        if len(text) - start <= MAX_RECORD:
            later = text.count("\n", start, error.pos)
            where = f" on line {line + later}" if later else ""
            raise place.error(f"the record is not valid JSON: {error.msg.removesuffix(' at')}{where}") from None
        fields, end = {}, len(text)
    if end - start > MAX_RECORD:
        raise place.error(f"the record is longer than the limit of {MAX_RECORD:,} characters")
    return Record(folded_fields(fields.items()), str(path), line), end


def records(path: Path) -> Iterator[Record]:
    """The objects of a JSON array, or of a file that has them one after another, as JSONL does."""
    texts = blocks(path)
    first = ""
    while re.fullmatch(_SPACE, first):
        if not (block := next(texts, "")):
            return
        first += block
    in_array = re.match(rf"{_SPACE}\[", first) is not None
    next_start = re.compile(rf"{_SPACE}[\[,]?{_SPACE}" if in_array else _SPACE)
    text = ""
    line = 1
    for block, count, is_valid in _record_ends(chain([first], texts), in_array):
        text += block
        end = 0
        is_faulty = not is_valid or (not count and len(text) > MAX_RECORD + len(block))
        for _ in range(count + is_faulty):  # decoding names the fault, if it lies inside a record
            start = next_start.match(text, end).end()  # type: ignore[union-attr]
            line += text.count("\n", end, start)
            if in_array and text[start : start + 1] in ("", "]"):
                break
            record, end = _decoded(text, start, path, line)
            yield record
            line += text.count("\n", start, end)
        if is_faulty:
            raise ValueError(
                f"{path}, line {line}: the array lacks a ',' or its ']', or more follows it; is it cut off?"
            )
        text = text[end:]
