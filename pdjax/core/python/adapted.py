"""What an adapter makes of a user's object."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pdjax.errors import InputError
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Observation, Space


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A function of NumPy arrays, and how to call it."""

    function: Callable[..., Any]
    observation_space: Space  # The part of the task's that it reads.
    batched: bool
    offers: str
    memory: Memory = ()
    keeps_state: bool = False  # In itself, so that each episode needs a copy.
    num_params: int = 0
    one_row: bool = False  # Whether, if it is not batched, it still takes a batch axis.


class Reading(NamedTuple):
    """One way in which a network may take a task's observations."""

    space: Space
    key: Any = None  # Of the one part of a dict that it takes, as a bare array.

    def of(self, obs: Observation) -> Any:
        return obs if self.key is None else obs[self.key]


def parts_of(space: Space) -> list[Reading]:
    parts = space.parts if isinstance(space, Group) else ()
    return [Reading(Group((part,)), part[0]) for part in parts]


def only_fitting[T](fitting: dict[Reading, T], name: str) -> tuple[Reading, T]:
    if len(fitting) > 1:
        keys = " or ".join(repr(x.key) for x in fitting)
        raise InputError(
            f"{name} could read {keys}. Say which, with a function that passes it that part."
        )
    return next(iter(fitting.items()))


def offers_by_size(size: int, space: ActionSpace) -> str | None:
    """What so many outputs of a network are, if they fit at all. Q-values pass as logits."""
    if isinstance(space, Discrete) and size == space.size:
        return "logits"
    return "deterministic" if size == np.prod(space.shape) else None


def example(space: Space, count: int) -> Observation:
    """Made-up observations to try a network on. A controller might rightly refuse them."""
    if isinstance(space, Group):
        return {key: example(part, count) for key, part in space.parts}
    shape = count, *space.shape
    if isinstance(space, Box):
        return np.random.default_rng(0).random(shape, np.float32)
    return np.full(shape, space.start, np.int32)
