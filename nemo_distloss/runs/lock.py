"""One run to a folder. The kernel holds the lock, so it ends with its process, however that ends."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from nemo_distloss._console import say

LAUNCHER_HOLDS = "DISTLOSS_LOCKED"  # names the folder that the launcher has locked for its ranks
_held: list[IO[str]] = []


def acquire(folder: Path) -> None:
    """A process trains in one folder at a time."""
    release()
    if os.environ.get(LAUNCHER_HOLDS) == str(folder):
        return
    folder.mkdir(parents=True, exist_ok=True)
    _held.append((folder / ".lock").open("a"))
    try:
        fcntl.flock(_held[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        release()
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise ValueError(f"{folder} is in use: another run is training there and holds its lock") from None
        say(f"The file system of {folder} has no locks, so a second run there would not be refused.")


def release() -> None:
    while _held:
        with _held.pop() as file, suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it with the processes that we have forked
