"""Simulating a policy's flawed sensors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Group, Observation, Space
from pdjax.policy.view import stack_frames, stack_memory_size
from pdjax.policy.wrap import unflatten


def empty_delay_line(policy: Policy, count: int) -> Any:
    if policy.sensors.perfect:
        return ()
    size = stack_memory_size(policy.sensors.delay + 1, policy.observation_space.size)
    return jnp.zeros((count, size), jnp.float32)


def sense(key: Array, policy: Policy, obs: Observation, delay_line: Any) -> tuple[Observation, Any]:
    """A batch of observations as they reach `policy`, and the next delay line."""
    if policy.sensors.perfect:
        return obs, delay_line
    space, stds = policy.observation_space, np.zeros(policy.observation_space.size, np.float32)
    stds[policy.view.indices(space)] = policy.sensors.noise or 0
    frames, delay_line = stack_frames(space.flatten(obs), delay_line)
    normal = jax.random.normal(jax.random.fold_in(key, 1), frames[:, 0].shape, jnp.float32)
    noisy = frames[:, 0] + (stds * _is_real(space))[None] * normal
    return jax.vmap(lambda flat: unflatten(space, flat))(noisy), delay_line


def _is_real(space: Space) -> np.ndarray:
    if isinstance(space, Group):
        return np.concatenate([_is_real(part) for _, part in space.parts])
    return np.full(space.size, isinstance(space, Box))
