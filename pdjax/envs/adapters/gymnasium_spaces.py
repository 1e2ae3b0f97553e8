"""Gymnasium's spaces as pdjax's."""

from typing import Any

import gymnasium as gym
import numpy as np

from pdjax.errors import InputError
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Space


def observation_space(space: gym.Space[Any]) -> Space:
    if isinstance(space, gym.spaces.Dict):
        return Group.of({key: observation_space(part) for key, part in space.items()})
    if isinstance(space, gym.spaces.Tuple):
        return Group.of(dict(enumerate(map(observation_space, space))))
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return Box(space.shape)
    return _discrete(space)


def action_space(space: gym.Space[Any]) -> ActionSpace:
    if isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return Box.between(space.low, space.high)
    if isinstance(space, gym.spaces.MultiBinary) and len(space.shape) == 1:
        return Discrete((2,) * space.shape[0])
    return _discrete(space)


def _discrete(space: gym.Space[Any]) -> Discrete:
    if isinstance(space, gym.spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    if (
        isinstance(space, gym.spaces.MultiDiscrete)
        and space.nvec.ndim == 1
        and not np.ptp(space.start)
    ):
        return Discrete(tuple(space.nvec.tolist()), int(space.start[0]))
    raise InputError(
        f"pdjax cannot use the space {space}. Wrap the environment so that its actions are a "
        "real Box, Discrete, MultiDiscrete or MultiBinary, and its observations are made of those."
    )
