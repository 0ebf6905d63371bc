"""Reads the rows of CSV, TSV and parquet files as records."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from nemo_distloss._console import progress
from nemo_distloss.data.files.json_records import MAX_RECORD
from nemo_distloss.data.files.record import Record, folded, folded_fields
from nemo_distloss.data.files.text import BLOCK, blocks

SEPARATORS = ",;\t|"
_TITLE_LINES = 20  # which may stand above the header


def _lines(path: Path) -> Iterator[str]:
    pending = ""
    for block in blocks(path):
        *whole, pending = (pending + block).split("\n")
        yield from (f"{line}\n" for line in whole)
        if len(pending) > MAX_RECORD:
            raise ValueError(f"{path} has a line that is longer than the limit of {MAX_RECORD:,} characters")
    yield pending


def header_separator(line: str, columns: Collection[str], usual: str = ",") -> str | None:
    """The separator that makes this line a header, with the most of these columns. ``None`` if none does."""

    def known(separator: str) -> int:
        return sum(folded(cell).strip('"') in columns for cell in line.split(separator))

    best = max(usual + SEPARATORS, key=known)
    return best if known(best) else None


def csv_records(path: Path, columns: Collection[str], usual_separator: str) -> Iterator[Record]:
    """The header is the first line that names one of ``columns``, and it shows the separator."""
    lines = _lines(path)
    for above, line in enumerate(islice(lines, _TITLE_LINES + 1)):  # noqa: B007
        if separator := header_separator(line, columns, usual_separator):
            break
    else:
        raise ValueError(f"{path} has no header: none of its first lines has a column {' or '.join(columns)}")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    is_spaced = 0 < line.count(separator) == line.count(f"{separator} ")
    rows = csv.reader(chain([line], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    place = Record({}, str(path), above + 1)
    header = None
    try:
        for row in rows:
            names = [folded(cell.lstrip("\ufeff")) for cell in row[:1]] + [folded(cell[:99]) for cell in row[1:]]
            header = header or names
            is_empty = not any(map(str.strip, row))
            if not is_empty and (any(map(str.strip, row[len(header) :])) or any(header[len(row) :])):
                raise place.error(
                    f"the row has {len(row)} cells, and the header {len(header)}; "
                    f"a cell that holds {separator!r} or a line end needs quotes"
                )
            is_header = names == header and (len(header) > 1 or place.line == above + 1)  # cat repeats it
            if not (is_empty or is_header):
                yield Record(folded_fields(zip(header, row, strict=False)), str(path), place.line, cells=True)
            place = Record({}, str(path), above + rows.line_num + 1)
    except csv.Error as error:
        raise place.error(f"the row cannot be read: {error}. In quotes, a quote is written twice.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK)
        with file, progress(None, f"Tokenising {path.name}", total=file.metadata.num_rows, disable=False) as bar:
            for group in range(file.num_row_groups):  # one reader would keep the buffers of them all
                for batch in file.iter_batches(32, [group], use_threads=False):
                    yield from batch.to_pylist(maps_as_pydicts="strict")
                    bar.update(len(batch))
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read as parquet: {error}") from None


def parquet_records(path: Path) -> Iterator[Record]:
    for number, row in enumerate(_parquet_rows(path), start=1):
        yield Record(folded_fields(_without_nulls(row).items()), str(path), number, "row")
