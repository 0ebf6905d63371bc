"""The files that ``data.path`` names, and the format of each."""

import glob
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from nemo_distloss.data.files.json_records import records
from nemo_distloss.data.files.record import Record
from nemo_distloss.data.files.splits import names_a_training_split, splits_of
from nemo_distloss.data.files.tables import csv_records, header_separator, parquet_records
from nemo_distloss.data.files.text import CODECS, blocks
from nemo_distloss.upgrade import rules_of

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
FORMATS = ("json", "jsonl", "parquet", "csv", "tsv", "text")
_NOT_DATA = re.compile(r"[._].*|(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_JSON_START = re.compile(r'[\s\ufeff]*\[?\s*\{\s*"')


class DataFile(NamedTuple):
    path: Path
    format: str
    note: str | None = None  # why the format may not be what the person meant

    def records(self, columns: Collection[str]) -> Iterator[Record]:
        """``columns`` are keys that the recipe reads, by which a CSV file's header is found."""
        if self.format == "parquet":
            return parquet_records(self.path)
        if self.format in ("csv", "tsv"):
            return csv_records(self.path, columns, "," if self.format == "csv" else "\t")
        return records(self.path)


def _in_order(path: Path) -> tuple[list[str | int], Path]:
    """So that part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(path)))], path


def _inside(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if not path.is_dir())
    return [path for path in found if not any(map(_NOT_DATA.fullmatch, path.relative_to(folder).parts))]


def paths_of(pattern: str) -> list[Path]:
    """A file, the files in a folder and below it, or those that a glob matches."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    paths = {file for match in matches for file in (_inside(match) if match.is_dir() else [match])}
    if not paths:
        problem = "holds no files" if path.is_dir() else "matches no file" if glob.has_magic(pattern) else None
        raise ValueError(f"{path} {problem or 'does not exist'}")
    return sorted(paths, key=_in_order)


def _named_format(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in CODECS else path
    return _FORMAT_OF_SUFFIX.get(name.suffix.lower())


def _may_hold_records(path: Path) -> bool:
    """By an earlier part of its name, as in ``part.jsonl.00``, or by its first line."""
    if any(_FORMAT_OF_SUFFIX.get(suffix.lower(), "text") != "text" for suffix in path.suffixes):
        return True
    start = next(blocks(path), "")
    return bool(_JSON_START.match(start) or header_separator(start.lstrip().partition("\n")[0], ["text"]))


def _without_a_given_format(path: Path, reads_prose: bool) -> DataFile:
    named = _named_format(path)
    if named not in (None, "text"):
        return DataFile(path, named)
    if not reads_prose:
        return DataFile(path, "json")
    choose = "set data.format to jsonl, csv, tsv, parquet or text"
    try:
        may_hold_records = _may_hold_records(path)
    except ValueError as error:
        raise ValueError(str(error) if named else f"{error}. If it is no plain text, {choose}.") from None
    if named and may_hold_records:
        return DataFile(path, "text", f"{path} starts like records, and is read as plain text by its name: {choose}.")
    if may_hold_records:
        raise ValueError(f"{path} seems to hold records, and its name does not end in their format: {choose}")
    return DataFile(path, "text", None if named else f"{path} is read as plain text. If it holds records, {choose}.")


def reads_by_split(run_format: int, validation_fraction: float) -> bool:
    """Runs of earlier formats read every split of a dataset, and so does scoring a whole ``path``."""
    return rules_of(run_format).reads_by_split and validation_fraction < 1


def _validation_split(pattern: str, paths: list[Path]) -> list[Path]:
    """Empty unless there is something to train on beside it."""
    splits = splits_of(pattern, paths)
    return splits.get("validation", []) if "train" in splits else []


def has_validation_split(pattern: str) -> bool:
    return bool(_validation_split(pattern, paths_of(pattern)))


def held_out_paths(pattern: str, training: str | None, by_split: bool) -> list[Path]:
    """All that ``pattern`` names, unless it is a dataset with a training split too: then its validation split."""
    paths = paths_of(pattern)
    is_dataset = by_split and (pattern == training or names_a_training_split(pattern, paths))
    return (_validation_split(pattern, paths) if is_dataset else []) or paths


def training_paths(pattern: str, held_out: str | None, by_split: bool) -> list[Path]:
    """Without those that are held out, and with ``by_split`` without a dataset's other splits."""
    paths = paths_of(pattern)
    if by_split:
        splits = splits_of(pattern, paths)
        if "train" not in splits:
            raise ValueError(
                f"{pattern} holds no training split, but only {' and '.join(splits)}. "
                "To train on those files, choose them with a glob."
            )
        paths = splits["train"]
    excluded = {path.resolve() for path in held_out_paths(held_out, pattern, by_split)} if held_out else set()
    if not (paths := [path for path in paths if path.resolve() not in excluded]):
        raise ValueError(f"data.validation_path holds out all of {pattern}, which leaves nothing to train on")
    return paths


def data_files(
    pattern: str, given_format: str | None, reads_prose: bool, paths: list[Path] | None = None
) -> list[DataFile]:
    """The files of ``pattern`` with their formats: all of them, or those in ``paths``."""
    paths = paths or paths_of(pattern)
    if given_format is not None:
        return [DataFile(path, given_format) for path in paths]
    files = [_without_a_given_format(path, reads_prose) for path in paths]
    kinds = {file.format == "text": file.path.name for file in files}
    if len(kinds) > 1:
        raise ValueError(
            f"{pattern} holds records, as in {kinds[False]}, and plain text, as in {kinds[True]}; "
            "choose the files with a glob"
        )
    return files
