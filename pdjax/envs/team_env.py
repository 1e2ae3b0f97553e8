"""Tasks with several agents, and one agent's seat in such a task."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.envs.base import Env, EnvState, Outcome
from pdjax.errors import InputError, require_choice
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Group, Observation, Space
from pdjax.policy.task import Task


@dataclasses.dataclass
class AgentSpaces:
    observation_space: Space
    action_space: ActionSpace
    task: Task | None


class TeamEnv(Env):
    """Observations, actions and rewards are dicts by agent. The end flags are shared."""

    observation_space: Group
    action_space: Any  # A `Group` of each agent's.

    @property
    def agents(self) -> tuple[str, ...]:
        return tuple(str(name) for name, _ in self.action_space.parts)

    def side(self, agent: str) -> str:
        """Agents on one side want the same thing."""
        return "team"

    def spaces(self, agent: str) -> "AgentSpaces":
        """What `from_function` and the networks need to know of one agent."""
        require_choice(f"agent of {self}:", agent, self.agents)
        return AgentSpaces(self.observation_space[agent], self.action_space[agent], self.task)

    def with_reward_delay(self, steps: int) -> NoReturn:
        raise InputError(f"{self} is a team task, which takes no reward_delay. Leave it out.")


def fingerprint(policies: Any) -> Hashable:
    """For an environment that has them built in."""
    leaves, structure = jax.tree.flatten(policies)
    return structure, tuple((np.shape(x), np.asarray(x).tobytes()) for x in leaves)


class Seat(Env):
    """A team task as one agent meets it, while `others` play the rest."""

    def __init__(self, env: TeamEnv, agent: str, others: Mapping[str, Policy]) -> None:
        self._env, self._agent = env, agent
        self._others = {name: others[name] for name in env.agents if name != agent}
        self.name, self.engine = f"{agent} in {env}", env.engine
        self.observation_space = env.observation_space[agent]
        self.action_space = env.action_space[agent]
        self.max_episode_steps = env.max_episode_steps
        self.frames_per_second = env.frames_per_second

    @functools.cached_property
    def made_of(self) -> Hashable:
        return self._env, self._agent, fingerprint(self._others)

    def _start(self, keys: Array) -> tuple[Any, Observation]:
        state = self._env.reset(keys)
        memories = {name: x.initial_memory((len(keys),)) for name, x in self._others.items()}
        return (state, memories), state.obs[self._agent]

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        whole, memories = state.inner
        steps = {k: x.step(whole.obs[k], memories[k]) for k, x in self._others.items()}
        actions = {name: step[0] for name, step in steps.items()} | {self._agent: action}
        whole, step = self._env.advance(whole, actions, active)
        inner = whole, {name: step[1] for name, step in steps.items()}
        reward = jnp.where(step.faulty, jnp.nan, step.reward[self._agent])
        return Outcome(inner, whole.obs[self._agent], reward, step.terminated, step.truncated)

    def draw(self, state: EnvState) -> np.ndarray:
        return self._env.draw(state.inner[0])


def mean_over_agents(values: Any) -> Array:
    """Of a dict by agent. One agent's array is its own mean."""
    leaves = jax.tree.leaves(values)
    return jnp.asarray(sum(leaves[1:], leaves[0]) / len(leaves))
