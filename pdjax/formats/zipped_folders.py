"""A zip of an agent's whole folder: the agent with its settings and statistics."""

import contextlib
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from pdjax.errors import InputError
from pdjax.formats.archives import MAX_MEMBER_BYTES, Archive
from pdjax.formats.limits import require_within

MAX_FILES, MAX_BYTES, MAX_DEPTH = 10_000, 4 * MAX_MEMBER_BYTES, 32
_POLICY = re.compile(r".*\.(zip|safetensors|onnx)", re.I)
_SIDE_FILE = re.compile(r"args\.yml|(?=.*\.pkl$).*vec.?norm.*", re.I)
_ALSO_READ = re.compile(r"data|.*\.(ya?ml|data|pdjax\.json)", re.I)
_TORCH, _AGENT = re.compile(r".*\.pth?", re.I), re.compile(r"data|policy\.pth")


def is_one(path: Path) -> bool:
    with zipfile.ZipFile(path) as opened:
        archive = Archive(opened)
    # An agent of Stable-Baselines3 is itself a zip of torch's files.
    is_run = _matching(archive, _TORCH) and not _matching(archive, _AGENT)
    return bool(is_run or _matching(archive, _POLICY, _SIDE_FILE))


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A scratch folder, named as the zip is, with the files that a reader may want."""
    with zipfile.ZipFile(path) as opened, tempfile.TemporaryDirectory(prefix="pdjax-") as scratch:
        archive, root = Archive(opened), Path(scratch, path.stem.strip(".") or "agent")
        names = _matching(archive, _POLICY, _SIDE_FILE, _ALSO_READ, _TORCH)
        require_within("files", len(names), MAX_FILES)
        size = sum(archive.members[name].file_size for name in names)
        require_within("bytes unpacked", size, MAX_BYTES)
        for name in names:
            require_within("folders in a path", name.count("/"), MAX_DEPTH)
            if not (target := root / name).resolve().is_relative_to(root.resolve()):
                raise InputError(f"its {name} leads outside the zip. Pack the folder again.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(name) as member, target.open("wb") as file:
                shutil.copyfileobj(member, file)
        try:
            yield root
        except InputError as error:
            raise InputError(str(error).replace(str(root), str(path))) from None


def _matching(archive: Archive, *patterns: re.Pattern[str]) -> list[str]:
    return [
        name
        for name in archive.members
        if any(pattern.fullmatch(name.rpartition("/")[2]) for pattern in patterns)
    ]
