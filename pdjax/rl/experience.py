"""Collecting a round of experience, with its statistics, for any learner."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.core.algorithm import Metrics
from pdjax.core.rollout import Actor, RolloutState, rows, unroll
from pdjax.envs.base import Env
from pdjax.envs.masks import only
from pdjax.envs.team_env import mean_over_agents
from pdjax.policy.networks import Memory
from pdjax.policy.normalizer import Moments
from pdjax.policy.spaces import Box, Group, Space


class Experience(NamedTuple):
    """Finite `[steps, environments, ...]` arrays. Inputs are flat, and not normalised."""

    inputs: Array
    next_inputs: Array  # From before any reset.
    action: Any
    extras: Any
    reward: Any
    terminated: Array
    done: Array
    valid: Array  # A step with a NaN or infinity is all zeros, and ends its episode.
    whole: Array  # False in the first episodes of a staggered batch, which are cut short.

    @property
    def cut(self) -> Array:
        """Where a sum of rewards has to stop: at an episode's end, or before a faulty step."""
        return self.done.at[:-1].set(self.done[:-1] | ~self.valid[1:])


class Collector(NamedTuple):
    rollout: RolloutState
    inputs: Moments
    earned: Array  # By each running episode.

    @classmethod
    def start(
        cls,
        key: Array,
        env: Env,
        space: Space,
        count: int,
        memory: Memory = (),
        staggered: bool = False,
    ) -> Self:
        rollout = RolloutState.before_start(env, jax.random.split(key, count), memory, staggered)
        return cls(rollout, Moments.empty(space.size), jnp.zeros(count, jnp.float32))

    def collect(
        self, key: Array, actor: Actor, env: Env, space: Space, steps: int
    ) -> tuple[Self, Experience, Metrics]:
        """The metrics count `faulty` samples and finished `episodes`, and sum their `returns`."""
        start = self.rollout.rejoined(env)
        rollout, (obs, action, step, extras) = unroll(key, actor, env, start, steps)
        valid = ~step.faulty
        arrays = space.flatten(obs), space.flatten(step.final_obs), action, extras
        inputs, next_inputs, action, extras = only(valid, arrays)
        whole = self.rollout.in_whole_episodes(step.done)
        if env.width:  # Tallies would join a dropped episode to the one after it.
            dropped = start.ended & ~self.rollout.ended
            whole &= ~dropped[None] | (jnp.cumsum(step.done, axis=0) > step.done)
            self = self._replace(earned=jnp.where(dropped, 0, self.earned))
        flags = step.terminated, step.done, valid, whole
        experience = Experience(inputs, next_inputs, action, extras, step.reward, *flags)
        # Whatever came after an environment's last finished episode is still being earned.
        finished = jax.lax.cummax(step.done.astype(jnp.int32), reverse=True) > 0
        reward = jnp.where(whole, mean_over_agents(step.reward), 0)
        carried = jnp.where(finished[0], 0, self.earned)
        earned = carried + reward.sum(0, where=~finished)
        metrics = {
            "faulty": (step.faulty & ~step.resetting).sum(),
            "episodes": (step.done & whole & ~step.resetting).sum(),
            "returns": (self.earned - carried).sum() + reward.sum(where=finished),
        }
        moments = self.inputs.update(*rows((inputs, valid)))
        return self._replace(rollout=rollout, inputs=moments, earned=earned), experience, metrics


def action_features(space: Space, action: Any) -> Array:
    """Actions as a network reads them: one-hot, or flat with the bounds at -1 and 1."""
    if isinstance(space, Group):
        return jnp.concatenate([action_features(x, action[name]) for name, x in space.parts], -1)
    flat = space.flatten(action)
    return space.to_unit(flat) if isinstance(space, Box) else flat
