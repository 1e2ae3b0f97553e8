"""The files that the RL Zoo and the Hugging Face Hub keep beside an agent's zip."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Self

import yaml

from pdjax.errors import InputError
from pdjax.formats.descriptions import read_text
from pdjax.formats.files import files_in, read_input
from pdjax.formats.limits import MAX_NESTING, contents, require_small_tree, require_within

_MAX_YAML_BYTES, _MAX_EXPANDED_YAML = 2**18, 2**20
_ENV_ID = r"[A-Z][A-Za-z0-9]*-v\d+"
_ANY_CASE_ID = r"[A-Za-z0-9]+-[vV]\d+"


class _ZooLoader(yaml.SafeLoader):
    """Reads the zoo's ordered dicts and tuples; any other Python tag is kept as its name."""


def _python_tag(loader: yaml.SafeLoader, name: str, node: Any) -> Any:
    if name == "object/apply:collections.OrderedDict":
        return dict(*loader.construct_sequence(node, deep=True))
    return loader.construct_sequence(node, deep=True) if name == "tuple" else name


_ZooLoader.add_multi_constructor("tag:yaml.org,2002:python/", _python_tag)


@dataclasses.dataclass(frozen=True)
class Folder:
    config: dict[str, Any]
    env_id: str | None
    env_kwargs: dict[str, Any]
    normalizers: list[Path]
    normalizer_is_unclear: bool

    @classmethod
    def around(cls, model: Path) -> Self:
        """The zoo has `ENV_1/ENV.zip` with `ENV_1/ENV/config.yml`; the Hub has a flat folder."""
        nested = model.parent / re.sub(r"_\d+$", "", model.parent.name)
        own = model if model.is_dir() else model.with_suffix("")
        places = [place for place in (own, nested, model.parent) if place.is_dir()]
        listings = ({x.name.lower(): x for x in files_in(place, ".yml")} for place in places)
        settings = next((listing for listing in listings if "args.yml" in listing), {})
        config, args, hub_kwargs = (
            _read_yaml(settings[name]) if name in settings else {}
            for name in ("config.yml", "args.yml", "env_kwargs.yml")
        )
        env_id = args.get("env") or _task_named_by(own.name, model.parent.name)
        kwargs = args.get("env_kwargs") or hub_kwargs or config.get("env_kwargs") or {}
        return cls(
            config,
            _as_registered(read_text(env_id)) if env_id else None,
            dict(kwargs),
            *_normalizers(model, places),
        )

    @property
    def wrappers(self) -> tuple[str, ...]:
        """The class names of the wrappers that the agent was trained behind."""
        names = []
        for key in ("env_wrapper", "vec_env_wrapper"):
            listed = self.config.get(key) or []
            for entry in listed if isinstance(listed, list) else [listed]:
                # An entry is a dotted name, or maps one to its arguments.
                name, arguments = (
                    next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
                )
                frozen_clock = "(test_mode)" if arguments and arguments.get("test_mode") else ""
                names.append(read_text(name).rpartition(".")[2] + frozen_clock)
        return tuple(name for name in names if not name.endswith("Monitor"))


def _task_named_by(file: str, folder: str) -> str | None:
    """In another letter case than a task's, only Gymnasium's own names count."""
    file, folder = (
        re.sub(_ANY_CASE_ID, lambda found: _as_registered(found[0]), name)
        for name in (file, folder)
    )
    named = re.search(_ENV_ID, file) or re.match(_ENV_ID, folder)
    return named[0] if named else None


def _as_registered(env_id: str) -> str:
    """With the letter case of Gymnasium's task of that name, in whatever version."""
    from gymnasium import registry  # Slow to import.

    names = {spec.name.lower(): spec.name for spec in registry.values() if not spec.namespace}
    name, _, version = env_id.lower().rpartition("-")
    return f"{names[name]}-{version}" if name in names and env_id not in registry else env_id


def _normalizers(model: Path, places: list[Path]) -> tuple[list[Path], bool]:
    for place in places:
        files = [f for f in files_in(place, ".pkl") if re.search("vec.?norm", f.name, re.I)]
        # A checkpoint NAME_100_steps.zip goes with NAME_vecnormalize_100_steps.pkl.
        own = [f for f in files if re.sub("(?i)_?vec.?normalize", "", f.stem) == model.stem]
        if files:
            unclear = len(own or files) > 1 or (not own and files[0].stem.endswith("_steps"))
            return own or files, unclear
    return [], False


def _read_yaml(path: Path) -> dict[str, Any]:
    data = read_input(path, _MAX_YAML_BYTES)
    try:
        _check_expansion(data)
        settings = dict(yaml.load(data, _ZooLoader) or {})
        require_small_tree(settings, contents, _MAX_EXPANDED_YAML)  # Aliases nest too.
        return settings
    except (yaml.YAMLError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML settings ({cause}). Restore it.") from None


def _check_expansion(data: bytes) -> None:
    """Bound the nesting, and the size that the settings have with each alias spelt out."""
    size, anchored, opened = 0, {}, []
    for event in yaml.parse(data):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1 + len(event.value) + len(event.tag or "")
            size += anchored[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise ValueError(f"the alias {event.anchor} is undefined, or inside itself")
            size += anchored[event.anchor]
        require_within("levels of nesting", len(opened), MAX_NESTING)
        require_within("characters with its aliases spelt out", size, _MAX_EXPANDED_YAML)
