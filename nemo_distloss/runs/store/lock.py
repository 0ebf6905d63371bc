"""One run to a folder. The kernel holds the lock, so it ends with its process, however that ends."""

import errno
import os
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from nemo_distloss._console import say

LAUNCHER_HOLDS = "DISTLOSS_LOCKED"  # names the folder that the launcher has locked for its ranks
_held: list[BaseFileLock] = []
# Newer releases would make a marker file where there are no locks, and a pre-empted job would leave that behind.
_ONLY_THE_KERNELS = {"fallback_to_soft": False} if hasattr(FileLock, "fallback_to_soft") else {}


def acquire(folder: Path) -> None:
    """A process trains in one folder at a time."""
    release()
    if os.environ.get(LAUNCHER_HOLDS) == str(folder):
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0, thread_local=False, **_ONLY_THE_KERNELS)  # type: ignore[arg-type]
    try:
        lock.acquire()
        _held.append(lock)
    except Timeout:
        raise ValueError(f"{folder} is in use: another run is training there and holds its lock") from None
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", errno.ENOSYS) not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        say(f"The file system of {folder} has no locks, so a second run there would not be refused.")


def release() -> None:
    while _held:
        _held.pop().release()
