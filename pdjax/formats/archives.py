"""Reading members of a zip archive within a stated limit."""

import zipfile

from pdjax.errors import InputError

MAX_MEMBER_BYTES = 2**30


def read_member(archive: zipfile.ZipFile, name: str, limit: int = MAX_MEMBER_BYTES) -> bytes:
    size = archive.getinfo(name).file_size
    if size > limit:
        raise InputError(f"its {name} unpacks to {size:,} bytes, over the limit of {limit:,}.")
    with archive.open(name) as member:
        return member.read(size)


def folder_holding(archive: zipfile.ZipFile, name: str) -> str | None:
    """The prefix of the one member called `name`, which may sit in a folder."""
    prefixes = [m.removesuffix(name) for m in archive.namelist() if m.rpartition("/")[2] == name]
    return prefixes[0] if len(prefixes) == 1 else None
