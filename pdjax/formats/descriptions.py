"""Spaces, tasks and versions as JSON, for each kind of file that pdjax writes."""

import collections
import dataclasses
from typing import Any

import numpy as np

from pdjax.errors import InputError, require_choice, require_count
from pdjax.formats.limits import checked_shape, read_json, require_small_space
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Image, Space
from pdjax.policy.task import Task
from pdjax.policy.wrap import HasSpaces

METADATA_KEY = "pdjax"


def require_version(found: Any, newest: int) -> None:
    require_count("its format version", found)
    if found > newest:
        raise InputError(
            f"it has format version {found}, and this pdjax reads up to {newest}. Upgrade pdjax."
        )


def describe_task(task: Task | None) -> dict[str, Any] | None:
    return None if task is None else dataclasses.asdict(task)


def describe_spaces(owner: HasSpaces) -> dict[str, Any]:
    return {
        "observation_space": describe_space(owner.observation_space),
        "action_space": describe_space(owner.action_space),
        "task": describe_task(owner.task),
    }


def describe_space(space: Space) -> dict[str, Any]:
    if isinstance(space, Group):
        return {"type": "group", "parts": [[k, describe_space(part)] for k, part in space.parts]}
    if isinstance(space, Discrete):
        return {"type": "discrete", **vars(space)}
    low, high = ([x if np.isfinite(x) else None for x in b] for b in (space.low, space.high))
    kind = "image" if isinstance(space, Image) else "box"
    return {"type": kind, "shape": space.shape, "low": low, "high": high}


def read_space(described: dict[str, Any]) -> Space:
    require_choice("space", described["type"], ("box", "discrete", "group", "image"))
    space: Space
    if described["type"] == "group":
        space = Group(tuple((k, read_space(x)) for k, x in read_pairs(described["parts"]).items()))
    elif described["type"] == "discrete":
        count = described["count"]
        for each in count if isinstance(count, list) else [count]:
            require_count("the number of choices", each)
        count = tuple(map(int, count)) if isinstance(count, list) else int(count)
        space = Discrete(count, described["start"])
    else:
        space = _read_box(described)
    require_small_space(space)
    return space


def read_action_space(described: dict[str, Any]) -> ActionSpace:
    space = read_space(described)
    if isinstance(space, Group):
        raise ValueError("its actions are described as a group")
    require_usable_bounds(space)
    return space


def require_usable_bounds(space: ActionSpace) -> None:
    if isinstance(space, Box):
        low, high, largest = np.array(space.low), np.array(space.high), np.finfo(np.float32).max
        if not np.all((low <= high) & (low <= largest) & (high >= -largest)):
            raise InputError("no action lies within its bounds.")


def _read_box(described: dict[str, Any]) -> Box:
    low, high = (
        tuple(unbounded if x is None else float(x) for x in described[name])
        for name, unbounded in (("low", -np.inf), ("high", np.inf))
    )
    shape, is_image = checked_shape(described["shape"]), described["type"] == "image"
    if is_image and len(shape) != 3:
        raise ValueError(f"its image has the shape {shape}")
    box = (Image if is_image else Box)(shape, low, high)
    if not {len(low), len(high)} <= {1, box.size}:
        raise InputError(f"its bounds do not have the shape {box.shape}.")
    return box


def read_pairs(pairs: list[Any]) -> dict[Any, Any]:
    """A list of names with their values, which must not be empty or repeat a name."""
    names = collections.Counter(
        name if isinstance(name, int) else read_text(name) for name, _ in pairs
    )
    if set(names.values()) != {1}:
        raise ValueError("a list of names in it is empty, or repeats one")
    return dict(pairs)


def read_text(value: Any) -> str:
    """JSON can spell half of a character, which could not be printed."""
    if not isinstance(value, str):
        raise TypeError(f"it has a {type(value).__name__} where a name belongs")
    return value.encode().decode()


def read_task(described: dict[str, Any] | None) -> Task | None:
    if described is None:
        return None
    kwargs = {read_text(k): x for k, x in read_json(described["kwargs_json"]).items()}
    return Task.of(read_text(described["id"]), kwargs, tuple(map(read_text, described["wrappers"])))
