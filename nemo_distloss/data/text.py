"""Decodes a text file, whichever editor or system wrote it."""

import codecs
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from nemo_distloss._console import progress

BLOCK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def existing_file(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"{path} {'is a folder, not a file' if path.is_dir() else 'does not exist'}")
    return path


def normalised(text: str) -> str:
    """One spelling of accents and of line ends."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def blocks(path: Path) -> Iterator[str]:
    """The text, about a megabyte at a time. A block ends with a line unless the line is longer than that."""
    line, pending, size = 1, "", path.stat().st_size
    bar = progress(None, f"Reading {path.name}", total=size, unit="B", unit_scale=True, disable=False)
    with path.open("rb") as file, bar:
        start = file.peek(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
        decoder = codecs.getincrementaldecoder(encoding)()
        while True:
            raw = file.read(BLOCK)
            try:
                pending += decoder.decode(raw, final=not raw)
            except UnicodeDecodeError as error:
                line += pending.count("\n") + error.object.count(b"\n", 0, error.start)
                byte = error.object[error.start]
                raise ValueError(
                    f"{path}, line {line}: the byte {byte:#x} is not UTF-8; save the file as UTF-8"
                ) from None
            if "\0" in pending:
                line += pending.count("\n", 0, pending.index("\0"))
                raise ValueError(f"{path}, line {line}: a zero byte, so this is not UTF-8 text; save the file as UTF-8")
            end = len(pending)
            if raw:  # hold back the last, unfinished line, or at least half of a CR LF
                end = pending.rfind("\n") + 1 or (len(pending) - pending.endswith("\r")) * (len(pending) > BLOCK)
            text, pending = normalised(pending[:end]), pending[end:]
            line += text.count("\n")
            if text:
                yield text
            if not raw:
                return
            bar.update(len(raw))
