"""The files that the RL Zoo and the Hugging Face Hub keep beside an agent's zip."""

import ast
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Self

from pdjax.errors import InputError
from pdjax.formats.descriptions import read_text
from pdjax.formats.files import files_in
from pdjax.formats.sb3.task_names import as_registered, task_named_by
from pdjax.formats.yaml_files import read_yaml


@dataclasses.dataclass(frozen=True)
class Folder:
    config: dict[str, Any]
    env_id: str | None
    env_kwargs: dict[str, Any]
    places: list[Path]  # Where the agent's other files may be, the nearest first.

    @classmethod
    def around(cls, model: Path) -> Self:
        """The zoo has `ENV_1/ENV.zip` with `ENV_1/ENV/config.yml`; the Hub has a flat folder."""
        own = model if model.is_dir() else model.with_suffix("")
        run = Path(os.path.abspath(model)).parent.name  # noqa: PTH100  It must not follow links.
        places = [own, *_settings_folders(model.parent, run, own.name), model.parent]
        places = [place for place in dict.fromkeys(places) if place.is_dir()]
        listings = ({x.name.lower(): x for x in files_in(place, ".yml")} for place in places)
        settings = next((x for x in listings if x.keys() & {"args.yml", "env_kwargs.yml"}), {})
        config, args, hub_kwargs = (
            read_yaml(settings[name]) if name in settings else {}
            for name in ("config.yml", "args.yml", "env_kwargs.yml")
        )
        env_id = as_registered(read_text(args["env"])) if args.get("env") else None
        named = task_named_by(own.name)
        if env_id and named and _bare_name(named) not in _bare_name(env_id):
            return cls({}, named, {}, places)  # The settings are another agent's.
        # The Hub's copy has the arguments of its video too, so those of training come last.
        kwargs = (
            hub_kwargs
            | _keywords(config.get("env_kwargs") or {})
            | dict(args.get("env_kwargs") or {})
        )
        return cls(config, env_id or task_named_by(own.name, run), kwargs, places)

    @property
    def normalizes(self) -> bool | None:
        """The zoo's `normalize` is a bool, a dict, or Python source for a dict."""
        setting = self.config.get("normalize")
        if isinstance(setting, dict):
            return bool(setting.get("norm_obs", True))
        if isinstance(setting, str):
            return not re.search(r"norm_obs['\"]?\s*[=:]\s*False|^False$", setting)
        return True if setting else None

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


def _settings_folders(folder: Path, run: str, agent: str) -> list[Path]:
    """The zoo names a run ENV_1 or ENV_1_UUID, but it may have been renamed since."""
    if (named := folder / re.sub(r"_\d+(_[\da-f-]{36})?$", "", run)).is_dir():
        return [named]
    if not re.fullmatch(r"best_model|rl_model_\d+_steps", agent):
        return []
    found = [
        x.parent for x in folder.glob("*-[vV][0-9]*/args.yml") if not files_in(x.parent, ".zip")
    ]
    return found if len(found) == 1 else []


def _keywords(setting: Any) -> dict[str, Any]:
    """The zoo also takes Python source, such as "dict(g=2.0)". Only its literals are read."""
    if not isinstance(setting, str):
        return dict(setting)
    try:
        match ast.parse(setting.strip(), mode="eval").body:
            case ast.Call(ast.Name("dict"), [], keywords):
                return {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            case other:
                return dict(ast.literal_eval(other))
    except (SyntaxError, TypeError, ValueError):
        raise InputError(
            f"its env_kwargs, {setting!r}, would have to be run. Write them as plain YAML."
        ) from None


def _bare_name(env_id: str) -> str:
    return env_id.lower().rpartition("-v")[0] or env_id.lower()
