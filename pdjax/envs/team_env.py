"""Tasks with several agents."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.envs.base import Env
from pdjax.errors import InputError, option, require_choice
from pdjax.policy.spaces import ActionSpace, Group, Space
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
        raise InputError(f"{self} is a team task, so leave {option('reward_delay')} out.")


def mean_over_agents(values: Any) -> Array:
    """Of a dict by agent. One agent's array is its own mean."""
    leaves = jax.tree.leaves(values)
    return jnp.asarray(sum(leaves[1:], leaves[0]) / len(leaves))
