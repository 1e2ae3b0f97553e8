"""Limits that keep a small file from asking for much memory or time."""

import json
import math
from collections.abc import Callable, Collection
from typing import Any

from pdjax.errors import InputError, require_count
from pdjax.policy.spaces import Discrete, Group, Space

MAX_NESTING, MAX_PARTS, MAX_RANK = 100, 4096, 16
MAX_SPACE_SIZE = 2**26  # In numbers.
MAX_JSON_VALUES, MAX_JSON_CONTAINERS = 2**23, 2**20


def require_within(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(
            f"it is over the limit of {limit:,} {what}. Check that it is the right file."
        )


def read_json(text: str) -> Any:
    require_within("values in JSON", text.count(","), MAX_JSON_VALUES)
    require_within("lists and objects", text.count("[") + text.count("{"), MAX_JSON_CONTAINERS)
    try:
        value = json.loads(text)
    except RecursionError:
        require_within("levels of nesting", MAX_NESTING + 1, MAX_NESTING)
        raise
    require_small_tree(value, contents, MAX_JSON_VALUES)
    return value


def contents(value: Any) -> Collection[Any]:
    """What a plain container holds."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | set | frozenset) else ()


def require_small_tree(root: Any, children: Callable[[Any], Collection[Any]], most: int) -> None:
    """A shared value counts at each of its places, as it would in being printed or copied."""
    level, depth, count = [root], 0, 0
    while held := [found for value in level if (found := children(value))]:
        depth, count = depth + 1, count + sum(map(len, held))
        require_within("levels of nesting", depth, MAX_NESTING)
        require_within("values", count, most)
        level = [value for found in held for value in found]


def checked_shape(shape: Any) -> tuple[int, ...]:
    require_within("axes in an array", len(shape), MAX_RANK)
    for length in shape:
        require_count("an axis's length", length, least=0)
    return tuple(map(int, shape))


def require_small_space(space: Space, most: int = MAX_SPACE_SIZE) -> None:
    """Before anything is allocated for `space`, whose own parts have been checked."""
    if isinstance(space, Group):
        require_count("the number of an observation's parts", len(space.parts), most=MAX_PARTS)
        size = space.size
    elif isinstance(space, Discrete):
        counts = space.count if isinstance(space.count, tuple) else (space.count,)
        for count in (min(counts, default=0), max(counts, default=0)):
            require_count("the number of choices", count)
        require_count("the first choice", space.start, -(2**31), 2**31 - max(counts))
        size = len(counts) * max(counts)  # Choices are laid out in a table.
    else:
        size = math.prod(max(length, 1) for length in checked_shape(space.shape))
    require_within("numbers in an observation or an action", size, most)
