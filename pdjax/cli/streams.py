"""Keeping standard output for a command's result."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO


def divert_stdout() -> TextIO:
    """Standard output, which from now on nothing else writes to.

    Simulators print from C, which would end up in a script's JSON. It is never given back, since
    C writes what it has buffered only when the process ends.
    """
    sys.stdout.flush()
    results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    return results


@contextlib.contextmanager
def reader_may_leave(stream: TextIO) -> Iterator[None]:
    """As `head` does, once it has its lines."""
    try:
        try:
            yield
        finally:
            stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # Python flushes it once more.
