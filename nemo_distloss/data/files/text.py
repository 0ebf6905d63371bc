"""Reads a text file in blocks, compressed or not."""

import codecs
import json
import lzma
import unicodedata
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow

from nemo_distloss._console import progress

BLOCK = 2**20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


def existing_file(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}")
    return path


def normalised(text: str) -> str:
    """One spelling of accents and of line ends."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _bytes(path: Path) -> Iterator[bytes]:
    codec = CODECS.get(path.suffix.lower())
    bar = progress(None, f"Tokenising {path.name}", total=path.stat().st_size, unit="B", unit_scale=True, disable=False)
    with path.open("rb") as file, bar:
        try:
            with lzma.open(file) if codec == "xz" else pyarrow.input_stream(file, codec) as stream:
                while chunk := stream.read(BLOCK):
                    yield chunk
                    bar.update(file.tell() - bar.n)
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise ValueError(f"{path} cannot be read as {codec or 'a file'}: {error}") from None


def blocks(path: Path) -> Iterator[str]:
    """The text, about a megabyte at a time. A block ends with a line unless the line is longer than that."""
    chunks = _bytes(path)
    first = next(chunks, b"")
    line = 1
    pending = ""
    try:
        for chunk in codecs.iterdecode(chain([first], chunks), json.detect_encoding(first)):
            pending += chunk
            if "\0" in chunk:
                line += pending.count("\n", 0, pending.index("\0"))
                raise ValueError(f"{path}, line {line}: a zero byte, so this is not UTF-8 text; save the file as UTF-8")
            end = pending.rfind("\n") + 1
            if not end and len(pending) > BLOCK:
                end = len(pending) - pending.endswith("\r")  # which may be half of a CR LF
            if text := normalised(pending[:end]):
                yield text
            pending = pending[end:]
            line += text.count("\n")
    except UnicodeDecodeError as error:
        line += pending.count("\n") + error.object.count(b"\n", 0, error.start)
        byte = error.object[error.start]
        raise ValueError(f"{path}, line {line}: the byte {byte:#x} is not UTF-8; save the file as UTF-8") from None
    if pending:
        yield normalised(pending)
