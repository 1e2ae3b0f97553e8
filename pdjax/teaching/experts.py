"""What advisers know: a team's policies, and critics that are fitted to the team's play."""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.rollout import evaluated_actor, run_episodes
from pdjax.envs.team_env import TeamEnv, mean_over_agents
from pdjax.errors import InputError, require_choice
from pdjax.policy.normalizer import Moments
from pdjax.policy.spaces import Box
from pdjax.policy.team import Team
from pdjax.teaching.config import TeamConfig
from pdjax.teaching.multi_agent_td3 import Agents
from pdjax.teaching.team_learner import team_learner

_EPISODES = 100


class Experts(NamedTuple):
    team: Team
    agents: Agents  # For their critics.
    inputs: Moments  # Joint.
    reward: Moments
    team_return: Any

    @classmethod
    def unstudied(cls, team: Team) -> Self:
        """Enough to check a classroom's arguments with."""
        return cls(team, {}, Moments(*np.zeros(3)), Moments(*np.zeros(3)), np.nan)


def advisers_of(env: TeamEnv, students: Collection[str]) -> dict[str, str]:
    """For each student, the next like agent on its side; if possible, one that is no student."""
    if not students:
        raise InputError("There are no students. Name at least one agent.")

    def kind(name: str) -> tuple[object, ...]:
        return env.observation_space[name], env.action_space[name], env.side(name)

    advisers = {}
    for name in students:
        require_choice(f"student of {env}:", name, env.agents)
        place = env.agents.index(name)
        others = (*env.agents[place + 1 :], *env.agents[:place])
        like = [other for other in others if kind(other) == kind(name)]
        if not like or kind(name) != kind(min(students)):
            raise InputError(f"{name} needs an adviser and classmates with its spaces and side.")
        advisers[name] = min(like, key=lambda other: other in students)
    if rival := next(
        (name for name in env.agents if env.side(name) != kind(min(students))[2]), None
    ):
        raise InputError(f"Teaching needs a task with one side, but {rival} is on another.")
    if other := next((k for k, x in env.action_space.parts if not isinstance(x, Box)), None):
        raise InputError(f"Teaching needs real actions, but those of {other} are discrete.")
    return advisers


def study(key: Array, env: TeamEnv, team: Team, config: TeamConfig) -> Experts:
    """Watch the team play, with noise on every agent, and fit their critics."""
    start_key, fit_key, play_key = jax.random.split(key, 3)
    init, step = team_learner(env, config, team)
    keys = jax.random.split(fit_key, config.rounds)
    state, _ = jax.lax.scan(lambda state, key: step(key, state), init(start_key), keys)
    starts, wanted = jax.random.split(play_key, _EPISODES), jnp.ones(_EPISODES, bool)
    played = run_episodes(play_key, evaluated_actor(team, _EPISODES), env, starts, wanted)
    reward, earned = next(iter(state.rewards.values())), mean_over_agents(played.returns).mean()
    return Experts(team, state.agents, state.collector.inputs, reward, earned)
