"""Tells what a person can put right, which gets one line, from a bug, which keeps its traceback."""

import dis
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = Path(__file__).parent
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_refusal(error: BaseException) -> bool:
    """Whether a ``raise`` statement of ours threw it. A bug's ``ValueError`` comes out of an operation or a library."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    if entry is None:
        return False
    code = entry.tb_frame.f_code
    return (
        Path(code.co_filename).is_relative_to(_PACKAGE) and dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    )


@contextmanager
def explaining(prefix: str) -> Iterator[None]:
    """Put ``prefix`` before the message of a refusal in the block. A bug passes through."""
    try:
        yield
    except ValueError as error:
        if not is_refusal(error):
            raise
        raise ValueError(f"{prefix} {error}") from None


def _lack_of_room(error: BaseException | None) -> str | None:
    """Libraries wrap the system's error in their own, and some keep only its text."""
    while error is not None:
        for number in _NO_ROOM:
            if os.strerror(number) in str(error):
                place = getattr(error, "filename", None) or "a file"
                return f"the disk is full, so {place} could not be written: {os.strerror(number)}"
        error = error.__cause__ or error.__context__
    return None


def one_line(error: BaseException) -> str | None:
    """What to tell the person. ``None`` means that it is a fault of ours or of a library."""
    if problem := _lack_of_room(error):
        return f"{problem}. Make room, and run the same command again."
    is_theirs = isinstance(error, OSError | ImportError) or (
        isinstance(error, ValueError | FloatingPointError) and is_refusal(error)
    )
    return str(error) if is_theirs else None
