"""Acting with a policy in training, and answering its steps again with newer weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.rollout import rows
from pdjax.core.sensors import empty_delay_line, sense
from pdjax.policy.heads import Prediction
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Observation

_LONGEST_SEQUENCE = 16


class Given(NamedTuple):
    """What reached a policy."""

    inputs: Array  # Flat.
    memory: Memory  # Before the step.


def initial_memory(policy: Policy, count: int) -> Memory:
    return empty_delay_line(policy, count), policy.initial_memory((count,))


def answer(
    key: Array, policy: Policy, obs: Observation, memory: Memory
) -> tuple[Prediction, Given, Memory]:
    sensed, delay_line = sense(key, policy, obs, memory[0])
    given = Given(policy.observation_space.flatten(sensed), memory[1])
    prediction, later = policy.forward_flat(*given)
    return prediction, given, (delay_line, later)


def sequence_length(policy: Policy | None, steps_per_round: int) -> int:
    """The steps that gradients flow through. A history needs none, as its frames are recorded."""
    if policy is None or not isinstance(policy.network, Recurrent):
        return 1
    return max(x for x in range(1, _LONGEST_SEQUENCE + 1) if steps_per_round % x == 0)


def in_sequences(steps: Any, length: int) -> Any:
    """Time-major arrays as `[sequences, length, ...]`; or with a length of 1, as rows."""

    def cut(x: Array) -> Array:
        return x.reshape(len(x) // length, length, *x.shape[1:]).swapaxes(1, 2)

    return rows(steps if length == 1 else jax.tree.map(cut, steps))


def as_rows(batch: Any, length: int) -> Any:
    """A batch of sequences in the order of `replayed`."""
    return batch if length == 1 else rows(_time_major(batch))


def replayed(policy: Policy, given: Given, after_end: Array, length: int) -> Prediction:
    """`after_end` marks the steps that start episodes."""
    if length == 1:
        return policy.forward_flat(*given)[0]
    return policy.forward_sequence(*_time_major((*given, after_end)))


def _time_major(batch: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), batch)
