"""Minari's datasets, read through minari."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.envs.adapters import gymnasium_spaces
from pdjax.errors import InputError, missing_extra
from pdjax.formats.datasets.specs import task_of
from pdjax.formats.files import read_input
from pdjax.formats.limits import read_json

_PREFIX = "minari:"
_MAX_METADATA_BYTES = 2**28
_INSTALL = "Run: pip install --upgrade 'minari[arrow,hdf5]'"


def is_one(source: object) -> bool:
    return "minari" in sys.modules and isinstance(source, sys.modules["minari"].MinariDataset)


def is_named_by(source: str) -> bool:
    return source.startswith(_PREFIX) or _data_folder(Path(source)) is not None


def _data_folder(folder: Path) -> Path | None:
    candidates = folder.expanduser(), folder.expanduser() / "data"
    return next((path for path in candidates if (path / "metadata.json").is_file()), None)


def read(source: str, max_bytes: int) -> Dataset:
    minari = _imported()
    try:
        return convert(_find(minari, source), max_bytes)
    except ImportError as error:  # minari imports what a storage format needs on first use.
        raise _broken(error) from None


def _imported() -> Any:
    if "minari" not in sys.modules and importlib.util.find_spec("minari") is None:
        raise missing_extra("minari", "minari")
    try:
        return importlib.import_module("minari")
    except Exception as error:
        raise _broken(error) from None


def _broken(error: Exception) -> InputError:
    return InputError(
        f"minari is installed, but does not work ({type(error).__name__}: {error}). {_INSTALL}"
    )


def _find(minari: Any, source: str) -> Any:
    from minari.storage.datasets_root_dir import get_dataset_path

    name = source.removeprefix(_PREFIX)
    folder = _data_folder(Path(source) if name == source else get_dataset_path(name))
    if folder is None:
        raise InputError(f"it is not on this machine. Run: minari download {name}")
    metadata = read_json(read_input(folder / "metadata.json", _MAX_METADATA_BYTES).decode())
    if metadata["minari_version"] not in minari.supported_dataset_versions:
        raise InputError(
            f"minari {metadata['minari_version']} wrote it, and the installed minari "
            f"{minari.__version__} does not read that version. {_INSTALL}"
        )
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise InputError(
            "it does not record its spaces, so minari would run the code that it names. If you "
            "trust it, open it with minari and pass that object."
        )
    return minari.MinariDataset(folder)


def convert(source: Any, max_bytes: int) -> Dataset:
    seen = gymnasium_spaces.observation_space(source.observation_space)
    done = gymnasium_spaces.action_space(source.action_space)
    if (size := 4 * source.total_steps * (2 * seen.size + done.size + 2)) > max_bytes:
        raise InputError(f"The dataset needs {size:,} bytes, over the limit of {max_bytes:,}.")
    if not source.total_steps:
        raise InputError("The dataset has no steps.")
    episodes = [_steps(episode) for episode in source.iterate_episodes() if len(episode)]
    fields = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
    # minari shows the second spec only by building its environment, which would run its code.
    task, eval_task = task_of(source.env_spec), task_of(source._eval_env_spec)
    return Dataset(
        **fields, observation_space=seen, action_space=done, task=task, eval_task=eval_task
    )


def _steps(episode: Any) -> dict[str, Any]:
    """An episode holds one more observation than it has steps."""
    obs, truncations = _as_dicts(episode.observations), np.array(episode.truncations, bool)
    truncations[-1] |= not episode.terminations[-1]
    return {
        "observations": jax.tree.map(lambda x: x[:-1], obs),
        "actions": episode.actions,
        "rewards": episode.rewards,
        "next_observations": jax.tree.map(lambda x: x[1:], obs),
        "terminations": episode.terminations,
        "truncations": truncations,
    }


def _as_dicts(obs: Any) -> Any:
    if isinstance(obs, dict | tuple):
        parts = obs.items() if isinstance(obs, dict) else enumerate(obs)
        return {key: _as_dicts(part) for key, part in parts}
    return np.asarray(obs)
