"""Any JAX function as a policy."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.errors import InputError, require_choice
from pdjax.policy.heads import Head
from pdjax.policy.networks import Memory, Params
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Observation, Shape, Space
from pdjax.policy.task import Task

_REAL_HEADS: dict[str, dict[str, Any]] = {
    "deterministic": {},
    "gaussian": {"kind": "gaussian"},
    "squashed_gaussian": {"kind": "gaussian", "bounding": "tanh"},
}
_DISCRETE_HEADS: dict[str, dict[str, Any]] = {
    kind: {"kind": kind} for kind in ("deterministic", "logits", "q_values")
}


class HasSpaces(Protocol):
    @property
    def observation_space(self) -> Space: ...
    @property
    def action_space(self) -> ActionSpace: ...
    @property
    def task(self) -> Task | None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class WrappedFunction:
    function: Callable[..., Any]
    observation_space: Space
    head: Head
    memory: Memory

    def initial_memory(self, batch_shape: Shape) -> Memory:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, batch_shape + x.shape), self.memory)

    def apply(self, params: Params, inputs: Array, memory: Memory) -> tuple[Array, Memory]:
        if inputs.ndim > 1:
            return jax.vmap(self.apply, (None, 0, 0))(params, inputs, memory)
        obs = unflatten(self.observation_space, inputs)
        if jax.tree.leaves(memory):
            answer, memory = self.function(obs, memory)
        else:
            answer = self.function(obs)
        space = self.head.space
        chooses = isinstance(space, Discrete) and self.head.kind == "deterministic"
        outputs = jnp.concatenate([jnp.ravel(part) for part in jax.tree.leaves(answer)])
        expected = math.prod(space.shape) if chooses else self.head.input_size
        if outputs.size != expected:
            raise InputError(
                f"The function returns {outputs.size} numbers for one observation, but a "
                f"{self.head.kind} policy with {space} actions needs {expected}."
            )
        if chooses:
            outputs = space.flatten(outputs.astype(jnp.int32).reshape(space.shape))
        return outputs.astype(jnp.float32), memory


def unflatten(space: Space, flat: Array) -> Observation:
    if isinstance(space, Box):
        return flat.reshape(space.shape)
    if isinstance(space, Group):
        return {key: unflatten(space[key], part) for key, part in space.split(flat).items()}
    return space.start + space.table(flat).argmax(-1)


def head_offering(offers: str, space: ActionSpace) -> Head:
    heads = _REAL_HEADS if isinstance(space, Box) else _DISCRETE_HEADS
    require_choice(f"offer for {space} actions:", offers, heads)
    return Head(space, **heads[offers])


def from_function(
    function: Callable[..., Any],
    env: HasSpaces,
    *,
    offers: str = "deterministic",
    memory: Memory = (),
) -> Policy:
    """A policy with the spaces and the task of `env`."""
    head = head_offering(offers, env.action_space)
    memory = jax.tree.map(np.asarray, memory)
    network = WrappedFunction(function, env.observation_space, head, memory)
    return Policy({}, None, network, head, env.observation_space, env.task)
