"""The errors that pdjax raises on purpose, and the checks that word them."""

import contextlib
import contextvars
import difflib
import importlib.metadata
import json
import math
import numbers
import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

_KEPT = "What was trained is in this exception's .{}."
_flags = contextvars.ContextVar[Collection[str] | None]("flags", default=None)


class InputError(ValueError):
    """A file, task or option cannot be used. The message names the cause and the fix."""


class TeacherError(InputError):
    """A Python teacher raised an exception, which is the cause, or gave an unusable answer."""


class TrainingError(RuntimeError):
    """Training failed before it had a usable policy."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a job, with its best `policy` or a sweep's finished `results`."""

    def __init__(self, policy: Any, results: Any = None) -> None:
        kept = "results" if results else "policy" if policy is not None else None
        super().__init__(*([_KEPT.format(kept)] if kept else []))
        self.policy, self.results = policy, results


def attach_work(error: BaseException, name: str, work: Any) -> None:
    """The caller gets the very exception that its code raised, and with it what had been done."""
    if work is not None and not hasattr(error, name):
        vars(error)[name] = work
        if _flags.get() is None:  # A command saves it.
            error.add_note(_KEPT.format(name))


@contextlib.contextmanager
def naming_flags(flags: Collection[str]) -> Iterator[None]:
    """Word messages for a command that has flags for these keywords."""
    with_keywords = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(with_keywords)


def for_interface(python: str, command_line: str) -> str:
    """Whichever of two pieces of advice the user can follow."""
    return python if _flags.get() is None else command_line


def option(name: str, value: Any = ...) -> str:
    """An option as the user would type it: `frame_stack=4`, or `--frame-stack 4` in a command."""
    flags = _flags.get()
    if flags is None:
        written = json.dumps(value) if isinstance(value, str) else repr(value)
        return name if value is ... else f"{name}={written}"
    if name not in flags:
        return name if value is ... else f"--options {shlex.quote(json.dumps({name: value}))}"
    flag = name.replace("_", "-")
    if name == "disturb" and value is False:  # Its flag takes words.
        value = "none"
    if value is ... or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return shlex.join([f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])])


def require_extra(extra: str, module: str) -> Any:
    """An optional dependency."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(extra, module) from None


def missing_extra(extra: str, module: str) -> InputError:
    """It names the extra's own packages, since the pdjax on PyPI is another project."""
    marker = re.compile(rf";\s*extra == ['\"]{extra}['\"]")
    needed = [x for x in importlib.metadata.requires("pdjax") or () if marker.search(x)]
    packages = shlex.join(marker.sub("", each).strip() for each in needed)
    return InputError(f"This needs {module}, from the {extra} extra. Run: pip install {packages}")


def suggest(name: str, choices: Collection[str]) -> str:
    """A sentence offering the choices nearest to a wrong name, or all of a short list."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if len(choices) > 12 and (close := difflib.get_close_matches(name.lower(), by_lowercase)):
        return f"Did you mean {' or '.join(by_lowercase[match] for match in close)}?"
    listed = sorted(choices)
    return f"Choose from: {', '.join(listed[:40])}{', ...' if len(listed) > 40 else ''}."


def require_choice(what: str, name: object, choices: Collection[str]) -> None:
    if not isinstance(name, str) or name not in choices:
        raise InputError(f"Unknown {what} {name!r}. {suggest(str(name), choices)}")


def require_count(what: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(
            f"{option(what)} must be a whole number from {least} to {most:,}, not {value!r}."
        )


def require_between(what: str, value: object, least: float = 0, most: float = math.inf) -> None:
    if (
        not isinstance(value, numbers.Real)
        or not least <= float(value) <= most
        or math.isinf(value)
    ):
        raise InputError(
            f"{option(what)} must be a finite number from {least:g} to {most:g}, not {value!r}."
        )


def require_flag(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{option(what)} must be True or False, not {value!r}.")


def require_positive(what: str, value: object, most: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= most or value == math.inf:
        limit = "finite" if most == math.inf else f"at most {most:g}"
        raise InputError(f"{option(what)} must be above 0 and {limit}, not {value!r}.")
