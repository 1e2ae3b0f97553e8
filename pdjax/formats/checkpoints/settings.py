"""The YAML that a run keeps beside its checkpoints, for what they do not record."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pdjax.errors import InputError, for_interface
from pdjax.formats import activations
from pdjax.formats.files import PathLike, files_in
from pdjax.formats.yaml_files import read_yaml

Choice = PathLike | Literal[False] | None  # A file; none, on the user's word; or find out.
INNER_FOLDERS = ("nn", "checkpoints")  # Where rl_games and skrl save, inside a run's folder.
_MOST_TRIED = 20


def advice() -> str:
    return for_interface("load it with settings=FILE", "pass --settings FILE")


def _own_or_none() -> str:
    without = for_interface("settings=False", "--settings none")
    return f"To name this run's own settings, {advice()}. To go without, use {without}."


@dataclasses.dataclass(frozen=True)
class Settings:
    """One mapping in the file. Without a file it is empty."""

    path: Path | None = None
    values: dict[str, Any] = dataclasses.field(default_factory=dict)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value in (None, {}) else value  # Isaac Lab writes {} for what is unset.

    def part(self, *names: str) -> Self:
        """Under the first of `names` that holds a mapping."""
        found = next((x for x in map(self.get, names) if isinstance(x, dict)), {})
        return dataclasses.replace(self, values=found)

    def number(self, name: str, default: float, least: float = -math.inf) -> float:
        value = self.get(name, default)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if float(value) >= least:  # YAML takes 1e-8 for text.
                return float(value)
        raise self.error(
            f"has {value!r} for {name}", "Write a number there that the run could use."
        )

    def range(self, name: str, default: tuple[float, float]) -> tuple[float, float]:
        ends = self.get(name, default)
        if not isinstance(ends, list | tuple) or len(ends) != 2:
            raise self.error(f"has {ends!r} for {name}", "Write its two ends there.")
        pair = dataclasses.replace(self, values={name: ends[0], f"the end of {name}": ends[1]})
        low = pair.number(name, default[0])
        return low, pair.number(f"the end of {name}", default[1], least=low)

    def activation(self, name: str) -> str | None:
        if (value := self.get(name)) is None:
            return None
        if (found := activations.from_torch(str(value))) is None:
            raise self.error(f"has the {name} {value!r}", "pdjax does not have it.")
        return found

    def require_same(self, what: str, stated: Any, found: Any) -> None:
        if stated is not None and stated != found:
            raise self.contradiction(f"gives {stated} for {what}, but the checkpoint has {found}")

    def contradiction(self, fault: str) -> InputError:
        """Settings that contradict the weights are another run's."""
        return self.error(fault, _own_or_none())

    def error(self, fault: str, fix: str) -> InputError:
        return InputError(f"{self.path} {fault}. {fix}")


def find(checkpoint: Path, choice: Choice, are_its: Callable[[Settings], bool]) -> Settings:
    """`are_its` says whether settings are of the library that wrote the checkpoint."""
    if choice is False:
        return Settings()
    folder = Path(os.path.abspath(checkpoint)).parent  # noqa: PTH100  It must not follow links.
    folders = [folder, folder.parent] if folder.name in INNER_FOLDERS else [folder]
    usual = next((x for x in (y / "params/agent.yaml" for y in folders) if x.is_file()), None)
    if named := usual if choice is None else Path(choice).expanduser():
        if not are_its(settings := Settings(named, read_yaml(named))):
            raise settings.error("does not describe this kind of checkpoint", _own_or_none())
        return settings
    files = [file for folder in folders for file in files_in(folder, ".yaml", ".yml")]
    files = [file for file in files if file.stem == checkpoint.stem] or files
    found: list[Settings] = []
    for file in files[:_MOST_TRIED]:
        with contextlib.suppress(InputError):  # Any other YAML may lie there.
            found += filter(are_its, [Settings(file, read_yaml(file))])
    if any(each.values != found[0].values for each in found) or len(files) > _MOST_TRIED:
        names = ", ".join(file.name for file in files[:_MOST_TRIED])
        raise InputError(f"several settings lie beside it: {names}. {_own_or_none()}")
    return found[0] if found else Settings()
