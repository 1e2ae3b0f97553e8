"""Datasets on disk: NumPy's .npz, which pdjax also writes, and Minari's."""

import io
import json
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util
from numpy.lib import format as npy

from pdjax.core.dataset import FIELDS, Dataset
from pdjax.core.episode_arrays import FLAGS
from pdjax.errors import InputError, require_choice
from pdjax.formats import descriptions
from pdjax.formats.archives import Archive
from pdjax.formats.datasets import minari as minari_dataset
from pdjax.formats.descriptions import METADATA_KEY
from pdjax.formats.files import (
    PathLike,
    explaining_failure,
    read_start,
    replacing,
    with_optional_suffix,
)
from pdjax.formats.limits import MAX_PARTS, read_json, require_small_space, require_within
from pdjax.policy.spaces import Group, Space

FORMAT_VERSION = 1
MAX_BYTES = 16 * 2**30
_MAX_DESCRIPTION_BYTES, _MAX_KEY_DEPTH = 2**28, 32
_OTHER_NAMES = {  # D4RL's, Gymnasium's, Stable-Baselines' and imitation's.
    "observations": ("obs", "observation"),
    "actions": ("acts", "action"),
    "rewards": ("rews", "reward"),
    "next_observations": ("next_obs", "next_observation"),
    "terminations": ("terminals", "terminated"),
    "truncations": ("timeouts", "truncated"),
    "teacher_actions": (),
    "dones": ("done",),
    "episode_starts": (),
}
_FIELD_NAMED = {x: field for field, names in _OTHER_NAMES.items() for x in (field, *names)}


def save_dataset(dataset: Dataset, path: PathLike) -> None:
    """Write `dataset` as .npz, atomically: a failure leaves an existing file as it was."""
    if not isinstance(dataset, Dataset):
        raise InputError(f"save_dataset takes a Dataset, not {type(dataset).__name__}.")
    description = {
        "version": FORMAT_VERSION,
        "fields": list(dataset.fields),
        **descriptions.describe_spaces(dataset),
    }
    if dataset.eval_task is not None:
        description["eval_task"] = descriptions.describe_task(dataset.eval_task)
    arrays: dict[str, Any] = {
        "/".join(map(str, keys)): array
        for keys, array in traverse_util.flatten_dict(dataset.fields).items()
    }
    arrays[METADATA_KEY] = json.dumps(description, default=np.generic.item)
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def names_dataset(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
        return name.lower().endswith(".npz") or minari_dataset.is_named_by(name)
    return isinstance(source, Dataset) or minari_dataset.is_one(source)


def load_dataset(source: Any) -> Dataset:
    """Read an .npz file, or a Minari dataset: its object, its folder or `minari:ID`.

    No code in a file is run, and nothing is downloaded.
    """
    if isinstance(source, Dataset):
        return source
    if minari_dataset.is_one(source):
        return minari_dataset.convert(source, MAX_BYTES)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Expected a dataset or its path, not a {type(source).__name__}.")
    with explaining_failure(source):
        if minari_dataset.is_named_by(str(source)):
            return minari_dataset.read(str(source), MAX_BYTES)
        return _read_npz(with_optional_suffix(Path(source).expanduser(), ".npz"))


def _read_npz(path: Path) -> Dataset:
    if not read_start(path, 64).startswith(b"PK"):
        raise InputError("it is not an .npz file. Write it with numpy.savez.")
    with zipfile.ZipFile(path) as opened:
        archive = Archive(opened)
        if (size := archive.unpacked_bytes) > MAX_BYTES:
            raise InputError(f"it unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}.")
        members, description = _members(archive), {}
        if METADATA_KEY in members:
            _header(archive, members[METADATA_KEY], _MAX_DESCRIPTION_BYTES)
            description = read_json(_array(archive, members[METADATA_KEY]).item())
            descriptions.require_version(description["version"], FORMAT_VERSION)
        arrays = _known_arrays(archive, members)
    fields = dict.fromkeys([*FIELDS[:2], *description.get("fields", ())])
    for name in fields:
        require_choice("field", name, FIELDS)
        if not any(key.partition("/")[0] == name for key in arrays):
            raise InputError(f"{name} is missing. It holds: {', '.join(list(members)[:20])}.")
    if not description:
        if (starts := arrays.pop("episode_starts", None)) is not None and starts.ndim == 1:
            arrays.setdefault("dones", np.append(starts[1:], False))
        dataset = Dataset(**traverse_util.unflatten_dict(arrays, sep="/"))
        require_small_space(dataset.action_space)
        return dataset
    seen = descriptions.read_space(description["observation_space"])
    return Dataset(
        **{name: _parts(arrays, name, seen if "obs" in name else None) for name in fields},
        observation_space=seen,
        action_space=descriptions.read_action_space(description["action_space"]),
        task=descriptions.read_task(description["task"]),
        eval_task=descriptions.read_task(description.get("eval_task")),
    )


def _members(archive: Archive) -> dict[str, str]:
    """Each array's member, by the array's key. All may sit in the folder that the actions do."""
    names = [name for name in archive.members if name.lower().endswith(".npy")]
    actions = (
        x for x in names if x.rpartition("/")[2][:-4] in ("actions", *_OTHER_NAMES["actions"])
    )
    before, slash, _ = min(actions, key=lambda x: x.count("/"), default="").rpartition("/")
    folder = before + slash
    return {name.removeprefix(folder)[:-4]: name for name in names if name.startswith(folder)}


def _known_arrays(archive: Archive, members: dict[str, str]) -> dict[str, np.ndarray]:
    """Other arrays, such as infos, are not even unpacked."""
    known, size = {}, 0
    for key, member in members.items():
        field, slash, part = key.partition("/")
        if not (field := _FIELD_NAMED.get(field, "")):
            continue
        if (name := field + slash + part) in known:
            raise InputError(f"it holds {name} under two names, one of them {key}. Keep one.")
        known[name] = member
        require_within("arrays", len(known), 2 * MAX_PARTS + len(FIELDS))
        require_within("levels in an array's name", key.count("/"), _MAX_KEY_DEPTH)
        count, dtype = _header(archive, member, MAX_BYTES)
        if dtype.kind not in "biuf":
            raise InputError(f"{key} is not a plain array of numbers, but of {dtype}.")
        stays_small = dtype == np.uint8 or field in FLAGS
        size += count * (1 if stays_small else 4)
        require_within("bytes as float32", size, MAX_BYTES)
    return {name: _array(archive, member) for name, member in known.items()}


def _header(archive: Archive, member: str, limit: int) -> tuple[int, np.dtype[Any]]:
    """The count and type of an array's values. NumPy would allocate whatever the header says."""
    with archive.open(member, limit) as file:
        start = io.BytesIO(file.read(2**14))
    first = npy.read_magic(start) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(start)
    stored = archive.members[member].file_size - start.tell()
    count = math.prod(shape)
    if not dtype.hasobject and (
        min(shape, default=0) < 0 or count * max(dtype.itemsize, 1) > stored
    ):
        raise ValueError(f"{member} is too short for its shape {shape}")
    return count, dtype


def _array(archive: Archive, member: str) -> np.ndarray:
    with archive.open(member, MAX_BYTES) as file:
        return npy.read_array(file, allow_pickle=False)


def _parts(arrays: dict[str, np.ndarray], name: str, space: Space | None) -> Any:
    """By the space's own keys, which may be numbers or hold slashes."""
    if isinstance(space, Group):
        return {key: _parts(arrays, f"{name}/{key}", part) for key, part in space.parts}
    if (name := name.replace("\\", "/")) not in arrays:  # As the archive names it.
        raise InputError(f"{name} is missing.")
    return arrays[name]
