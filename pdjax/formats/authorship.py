"""Telling pdjax's own outputs, which it may replace, from files that would be lost."""

import os
import re
import zipfile
import zlib
from pathlib import Path

from pdjax.core.dataset import FIELDS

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
_CHECKSUM = re.compile(rb"/\* pdjax replaces this file only while it is unchanged: \w+ \*/")


def with_checksum(source: bytes) -> bytes:
    """C is the one output that people edit. Line endings do not count."""
    digest = zlib.crc32(b"".join(source.splitlines()))
    return source + b"/* pdjax replaces this file only while it is unchanged: %08x */\n" % digest


def is_own(path: Path) -> bool:
    """An empty file counts, since nothing can be lost with it."""
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES)
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SEARCHED_BYTES))
        end = file.read()
    is_c = path.suffix.lower() in (".c", ".h")
    if is_c and _STARTS.match(start):
        source = path.read_bytes()
        found = _CHECKSUM.search(source)
        return not found or source.split() == with_checksum(source[: found.start()]).split()
    if not start or _STARTS.match(start):
        return True
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # A dataset, with no array of the user's added.
            arrays = {re.split(r"[/.]", name)[0] for name in archive.namelist()}
        return arrays.difference(FIELDS) == {"pdjax"}
    # A user's program may hold an export that was pasted into it.
    return not is_c and MARK.encode() in start + end
