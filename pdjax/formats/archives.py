"""Reading a zip archive within stated limits, as any desktop tool may have packed it."""

import zipfile
from typing import IO

from pdjax.errors import InputError

MAX_MEMBER_BYTES = 2**30


class Archive:
    """Its `members` are the files, named with forward slashes, without what macOS adds."""

    def __init__(self, opened: zipfile.ZipFile) -> None:
        self._zip = opened
        if min((member.header_offset for member in opened.infolist()), default=0) > 0:
            raise zipfile.BadZipFile("only the index of a zip inside it is left")
        named = {x.filename.replace("\\", "/").removeprefix("./"): x for x in opened.infolist()}
        self.members = {
            name: member
            for name, member in named.items()
            if not name.endswith("/")
            and not name.startswith("__MACOSX/")
            and not _is_macos_twin(name, named)
        }

    @property
    def unpacked_bytes(self) -> int:
        return sum(member.file_size for member in self.members.values())

    def open(self, name: str, limit: int = MAX_MEMBER_BYTES) -> IO[bytes]:
        """Ask it for a count of bytes: only then does zipfile bound what it unpacks."""
        member = self.members[name]
        if member.file_size > limit:
            raise InputError(
                f"its {name} unpacks to {member.file_size:,} bytes, over the limit of {limit:,}."
            )
        # zipfile unpacks the other methods without a bound, whatever size the index states.
        plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not plain or member.flag_bits & 1:
            raise InputError(
                f"its {name} is {'encrypted' if plain else 'neither stored nor deflated'}. "
                "Pack it again as an ordinary zip."
            )
        return self._zip.open(member)

    def read(self, name: str, limit: int = MAX_MEMBER_BYTES) -> bytes:
        with self.open(name, limit) as member:
            return member.read(self.members[name].file_size)

    def folder_holding(self, name: str) -> str | None:
        """The prefix of the one member called `name`, which may sit in a folder."""
        prefixes = [m.removesuffix(name) for m in self.members if m.rpartition("/")[2] == name]
        return prefixes[0] if len(prefixes) == 1 else None


def _is_macos_twin(name: str, named: dict[str, zipfile.ZipInfo]) -> bool:
    folder, slash, base = name.rpartition("/")
    return base.startswith("._") and folder + slash + base[2:] in named
