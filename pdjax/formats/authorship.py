"""Telling pdjax's own outputs, which it may replace, from files that would be lost."""

import os
import re
from pathlib import Path

MARK = "Written by pdjax"  # In the first comment of C, and in the metadata of pictures and videos.
_SEARCHED_BYTES = 2**16
_STARTS = re.compile(
    b"|".join(
        [
            rb'.{8}\{"__metadata__":\{"pdjax":',  # A policy.
            rb"\x08.\x12\x05pdjax",  # ONNX, by its producer.
            rb"/\*\s*" + MARK.encode(),
            rb'\{\s*"measure": "\w+",\s*"summary":',  # A sweep, then its table and its summary.
            rb'[^\n]*"samples","diverged","stop_reason"\r\n',
            rb'[^\n]*"runs","diverged","iqm","low","high"\r\n',
        ]
    ),
    re.DOTALL,
)
_DATASET_MEMBER = b"pdjax.npy"


def is_own(path: Path) -> bool:
    """An empty file counts, since nothing can be lost with it."""
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES)
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SEARCHED_BYTES))
        end = file.read()
    if not start or _STARTS.match(start):
        return True
    if start.startswith(b"PK"):
        return _DATASET_MEMBER in end
    # A user's program may hold an export that was pasted into it.
    return path.suffix.lower() not in (".c", ".h") and MARK.encode() in start + end
