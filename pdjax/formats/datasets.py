"""Datasets on disk: NumPy's .npz, which pdjax also writes, and Minari's."""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from pdjax.core.dataset import FIELDS, Dataset
from pdjax.errors import InputError
from pdjax.formats import minari_dataset, native
from pdjax.formats.files import PathLike, explaining_failure, read_start, replacing
from pdjax.policy.spaces import Group, Space

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**30
_OTHER_NAMES = {  # D4RL's and imitation's.
    "acts": "actions",
    "next_obs": "next_observations",
    "obs": "observations",
    "terminals": "terminations",
    "timeouts": "truncations",
}


def save_dataset(dataset: Dataset, path: PathLike) -> None:
    """Write `dataset` as .npz, atomically: a failure leaves an existing file as it was."""
    if not isinstance(dataset, Dataset):
        raise InputError(f"save_dataset takes a Dataset, not {type(dataset).__name__}.")
    description = {
        "version": FORMAT_VERSION,
        "fields": list(dataset.fields),
        "observation_space": native.describe_space(dataset.observation_space),
        "action_space": native.describe_space(dataset.action_space),
        "task": dataset.task and dataclasses.asdict(dataset.task),
    }
    arrays: dict[str, Any] = {
        "/".join(map(str, keys)): array
        for keys, array in traverse_util.flatten_dict(dataset.fields).items()
    }
    arrays[native.METADATA_KEY] = json.dumps(description, default=np.generic.item)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def names_dataset(source: object) -> bool:
    if isinstance(source, str | Path):
        return str(source).lower().endswith(".npz") or minari_dataset.is_named_by(str(source))
    return isinstance(source, Dataset) or minari_dataset.is_one(source)


def load_dataset(source: Any) -> Dataset:
    """Read an .npz file, or a Minari dataset: its object, its folder or `minari:ID`.

    No code in a file is run, and nothing is downloaded.
    """
    if isinstance(source, Dataset):
        return source
    if minari_dataset.is_one(source):
        return minari_dataset.convert(source, MAX_BYTES)
    if not isinstance(source, str | Path):
        raise InputError(f"Expected a dataset or its path, not a {type(source).__name__}.")
    with explaining_failure(source):
        if minari_dataset.is_named_by(str(source)):
            return minari_dataset.convert(minari_dataset.find(str(source)), MAX_BYTES)
        return _read_npz(Path(source).expanduser())


def _read_npz(path: Path) -> Dataset:
    if not read_start(path, 64).startswith(b"PK"):
        raise InputError("it is not an .npz file. Write it with numpy.savez.")
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
            raise InputError(f"it unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}.")
    with np.load(path, allow_pickle=False) as file:
        description = (
            json.loads(file[native.METADATA_KEY].item()) if native.METADATA_KEY in file else {}
        )
        if description.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(native.needs_upgrade(description["version"], FORMAT_VERSION))
        arrays, found = _known_arrays(file), ", ".join(file.files[:20])
    for name in description.get("fields", FIELDS[:2]):
        if not any(key.partition("/")[0] == name for key in arrays):
            raise InputError(f"{name} is missing. It holds: {found}.")
    if not description:
        return Dataset(**traverse_util.unflatten_dict(arrays, sep="/"))
    spaces: dict[str, Any] = {
        name: native.read_space(description[name]) for name in ("observation_space", "action_space")
    }
    fields = {
        name: _parts(arrays, name, spaces["observation_space"] if "obs" in name else None)
        for name in description["fields"]
    }
    return Dataset(**fields, **spaces, task=native.read_task(description["task"]))


def _known_arrays(file: Any) -> dict[str, np.ndarray]:
    """Other arrays, such as infos, are not even unpacked."""
    arrays: dict[str, np.ndarray] = {}
    for key in file.files:
        field, slash, part = key.partition("/")
        field = _OTHER_NAMES.get(field, field)
        if field not in FIELDS:
            continue
        if (name := field + slash + part) in arrays:
            raise InputError(f"it holds {name} under two names, one of them {key}. Keep one.")
        try:
            arrays[name] = file[key]
        except ValueError as error:
            raise InputError(f"{key} is not a plain array of numbers ({error}).") from None
    return arrays


def _parts(arrays: dict[str, np.ndarray], name: str, space: Space | None) -> Any:
    """By the space's own keys, which may be numbers or hold slashes."""
    if isinstance(space, Group):
        return {key: _parts(arrays, f"{name}/{key}", part) for key, part in space.parts}
    if name not in arrays:
        raise InputError(f"{name} is missing.")
    return arrays[name]
