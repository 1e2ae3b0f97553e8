"""The files that the RL Zoo and the Hugging Face Hub keep beside an agent's zip."""

import dataclasses
import re
from pathlib import Path
from typing import Any, Self

import yaml

from pdjax.errors import InputError
from pdjax.formats.files import read_input

_MAX_YAML_BYTES, _MAX_YAML_ALIASES = 2**18, 24
_ENV_ID = r"[A-Z][A-Za-z0-9]*-v\d+"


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
        places = [p for p in (model.with_suffix(""), nested, model.parent) if p.is_dir()]
        home = next((place for place in places if (place / "args.yml").is_file()), None)
        config, args, hub_kwargs = (
            _read_yaml(home / name) if home else {}
            for name in ("config.yml", "args.yml", "env_kwargs.yml")
        )
        named = re.search(_ENV_ID, model.stem) or re.match(_ENV_ID, model.parent.name)
        env_id = args.get("env") or (named and named[0])
        kwargs = args.get("env_kwargs") or hub_kwargs or config.get("env_kwargs") or {}
        return cls(config, env_id and str(env_id), dict(kwargs), *_normalizers(model, places))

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
                names.append(str(name).rpartition(".")[2] + frozen_clock)
        return tuple(name for name in names if not name.endswith("Monitor"))


def _normalizers(model: Path, places: list[Path]) -> tuple[list[Path], bool]:
    for place in places:
        files = sorted(f for f in place.glob("*.pkl") if re.search("vec.?norm", f.name, re.I))
        # A checkpoint NAME_100_steps.zip goes with NAME_vecnormalize_100_steps.pkl.
        own = [f for f in files if re.sub("(?i)_?vec.?normalize", "", f.stem) == model.stem]
        if files:
            unclear = len(own or files) > 1 or (not own and files[0].stem.endswith("_steps"))
            return own or files, unclear
    return [], False


def _read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    data = read_input(path, _MAX_YAML_BYTES)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(data)) > _MAX_YAML_ALIASES:
            raise ValueError(f"over {_MAX_YAML_ALIASES} aliases")
        return dict(yaml.load(data, _ZooLoader) or {})
    except (yaml.YAMLError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML settings ({cause}). Restore it.") from None
