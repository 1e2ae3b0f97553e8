"""Reading input files with clear refusals, and writes that cannot leave half a file."""

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pdjax.errors import InputError
from pdjax.formats.authorship import is_own

PathLike = str | os.PathLike[str]
_MAX_CAUSE_LENGTH = 2000


def check_writable(path: PathLike) -> Path:
    """The file that `path` leads to, once it is known that it can be written."""
    target = Path(path).expanduser().resolve()
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(f"Cannot write {path}: it is read-only. Choose another name.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from None
    return target


def check_replaceable(path: PathLike) -> Path:
    """The same, for an output that takes the place of any file that is there."""
    target = check_writable(path)
    if target.exists() and not is_own(target):
        raise InputError(
            f"{path} is not pdjax's, or was edited, and would be lost. Choose another name, or "
            "delete it."
        )
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch path to write, which takes the place of `path` only if the block succeeds."""
    target = check_replaceable(path)
    with tempfile.TemporaryDirectory(prefix=".pdjax-", dir=target.parent) as folder:
        scratch = Path(folder, target.name)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)


@contextlib.contextmanager
def explaining_failure(source: object) -> Iterator[None]:
    """Whatever goes wrong in reading `source` becomes an `InputError` that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {source}: {_brief(error)}") from None
    except PermissionError as error:
        raise InputError(f"Cannot load {source}: {error}. Make it readable.") from None
    except MemoryError:
        raise InputError(
            f"Cannot load {source}: it needs more memory than is free. Free some, or use a "
            "smaller file."
        ) from None
    except ImportError as error:
        raise InputError(
            f"Cannot load {source}: a package that reads it is missing or broken ({error}). "
            "Install it again."
        ) from error
    except Exception as error:  # Damage can surface as any error of the parsers underneath.
        raise InputError(
            f"Cannot load {source}: it is truncated or damaged "
            f"({type(error).__name__}: {_brief(error)}). Download or save it again."
        ) from error


def _brief(error: Exception) -> str:
    """A cause may quote the file, so it can be of any length, and hold any character."""
    text, half = str(error), _MAX_CAUSE_LENGTH // 2
    text = text if len(text) <= _MAX_CAUSE_LENGTH else f"{text[:half]} ... {text[-half:]}"
    return printable(text)


def printable(text: str) -> str:
    """Text from a file, without what would steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """With one of `suffixes` in any letter case; not the twins that macOS leaves on some disks."""
    return sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in suffixes and not file.name.startswith("._") and file.is_file()
    )


def with_optional_suffix(path: Path, suffix: str) -> Path:
    """`path`, or if that is no file, one that only adds `suffix` to it, in any letter case."""
    any_case = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix)
    if path.is_file():
        return path
    found = path.parent.glob(glob.escape(path.name) + any_case)
    return min(filter(Path.is_file, found), default=path)


def read_start(path: Path, count: int) -> bytes:
    """Up to `count` bytes of an input file, which must exist and must not be a placeholder."""
    if not path.is_file():
        raise InputError(f"there is no file at {path}. Check the path.")
    with path.open("rb") as file:
        start = file.read(min(count, path.stat().st_size))
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a git-lfs pointer, not the file itself. Run: git lfs pull")
    return start


def read_input(path: Path, limit: int) -> bytes:
    if path.is_file() and path.stat().st_size > limit:
        raise InputError(
            f"{path} is over the limit of {limit:,} bytes. Check that it is the right file."
        )
    return read_start(path, limit)
