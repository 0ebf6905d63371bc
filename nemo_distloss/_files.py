"""Writes a file or a folder whole or not at all, whether the disk fills up or the process is killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def write_whole(path: Path, content: str | bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def check_room(folder: Path) -> None:
    """Raise the system's error if nothing more can be written here."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(2**20))
        probe.flush()
        os.fsync(probe.fileno())


def check_unused(folder: Path) -> None:
    """It may hold what a write that was cut short has left."""
    if folder.exists() and any(folder.iterdir()) and not (folder / PARTIAL).is_dir():
        raise ValueError(f"{folder} is not empty")


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, whose content becomes that of ``folder`` if the block succeeds.

    A folder that exists may be a mount point or a working directory, so it stays, and its files are replaced.
    """
    existed = folder.exists()
    partial = folder / PARTIAL if existed else folder.with_name(f".{folder.name}{PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)  # of a process that was killed
    partial.mkdir(parents=True)
    try:
        yield partial
        if not existed:
            partial.rename(folder)
            return
        for path in sorted(partial.rglob("*")):
            target = folder / path.relative_to(partial)
            if path.is_dir():
                target.mkdir(exist_ok=True)
            else:
                path.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
