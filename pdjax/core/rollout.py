"""Acting in an environment: for a number of steps, or for whole episodes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.python.policy import only_for, python_policies
from pdjax.core.sensors import empty_delay_line, sense
from pdjax.core.sharding import shard_rows
from pdjax.envs.base import Env, EnvState, Step
from pdjax.envs.callbacks import guarding, is_tracing
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.envs.masks import in_any_run, only, select
from pdjax.envs.registry import make_env
from pdjax.envs.team_env import TeamEnv
from pdjax.policy.heads import Prediction
from pdjax.policy.networks import FeedForward, Memory
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.spaces import Box, Observation
from pdjax.policy.team import Team

_ROUNDING = 1e-5  # Of half the action range.


class Actor(NamedTuple):
    """Whatever chooses a batch of actions: one policy, or several sharing the controls."""

    act: Callable[[Array, Observation, Memory], tuple[Any, Memory, Any]]  # Key first; extras last.
    initial_memory: Memory


class PolicyInput(NamedTuple):
    obs: Observation
    memory: Memory


class ActiveRows(NamedTuple):
    """What an `evaluated_actor` is given in place of observations."""

    obs: Observation
    active: Array  # Whether each episode is still running.


class Sensed(NamedTuple):
    """What a `privileged` actor is given in place of observations."""

    obs: Observation
    true_obs: Observation  # Before any noise.


class RolloutState(NamedTuple):
    env: EnvState
    memory: Memory
    ended: Array  # These rows get a fresh start before the next step.
    cutoff: Array | None = None  # The step at which each first episode is cut; then 0.

    @classmethod
    def before_start(cls, env: Env, keys: Array, memory: Memory, staggered: bool = False) -> Self:
        """If `staggered`, first episodes are cut at random steps.

        A short round of a wide batch then holds every phase of an episode, and not only one.
        """

        def cutoff(key: Array) -> Array:
            return jax.random.randint(key, (), 1, env.max_episode_steps + 1, jnp.int32)

        # Simulators that take turns start together again after each validation.
        cutoffs = jax.vmap(cutoff)(keys) if staggered and env.width is None else None
        return cls(env.unstarted(keys), memory, jnp.ones(len(keys), bool), cutoffs)

    def rejoined(self, env: Env) -> Self:
        """An episode is over if its simulator has played others since, as in a validation."""
        if env.width is None:
            return self
        return self._replace(ended=self.ended | env.interrupted(self.env))

    def in_whole_episodes(self, done: Array) -> Array:
        """Which of the time-major steps from here belong to episodes that have no cutoff."""
        if self.cutoff is None:
            return jnp.ones_like(done)
        return (self.cutoff == 0)[None] | (jnp.cumsum(done, axis=0) > done)


class Trajectory(NamedTuple):
    """Time-major arrays, `[steps, environments, ...]`."""

    obs: Observation
    action: Any
    step: Step
    extras: Any


class Episodes(NamedTuple):
    """One entry per episode."""

    returns: Any  # JAX arrays inside a computation, NumPy ones after it.
    lengths: Any
    faulty: Any
    clipped: Any  # Steps whose action pdjax clipped, where the user's own loop might not have.
    success: Any  # What the last step's `info` said, or NaN.
    spread: Any  # The std of each number of `DisturbedEnv.spread_of`. Another task has none.

    @classmethod
    def of(cls, returns: Any, lengths: Any, faulty: Any, **known: Any) -> Self:
        """With what is neutral for the other fields."""
        count = len(lengths)
        neutral = {"clipped": np.zeros(count, np.int32), "success": np.full(count, np.nan, "f")}
        neutral["spread"] = np.zeros((count, 0), np.float32)
        return cls(returns, lengths, faulty, **neutral | known)

    @classmethod
    def unplayed(cls, count: int) -> Self:
        return cls.of(*(np.zeros(count, dtype) for dtype in (np.float32, np.int32, bool)))


def rows(tree: Any) -> Any:
    """Merge the axes of time and environments."""
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), tree)


def team_actor(actors: Mapping[str, Actor]) -> Actor:
    """Each agent's actor on its own observations. All that it gives is in dicts by agent."""

    def act(key: Array, obs: Observation, memories: Memory) -> tuple[Any, Memory, Any]:
        keys = dict(zip(sorted(actors), jax.random.split(key, len(actors)), strict=True))
        given = {name: x.act(keys[name], obs[name], memories[name]) for name, x in actors.items()}
        action, memory, extras = ({k: x[part] for k, x in given.items()} for part in range(3))
        return action, memory, extras

    return Actor(act, {name: actor.initial_memory for name, actor in actors.items()})


def policy_actor(policy: Policy | Team, count: int, deterministic: bool = True) -> Actor:
    """The policy behind its sensors. The extras are what it was given."""
    if isinstance(policy, Team):
        return team_actor({k: policy_actor(x, count, deterministic) for k, x in policy.items()})

    def act(key: Array, obs: Observation, memories: Memory) -> tuple[Array, Memory, PolicyInput]:
        return _act(policy, key, obs, memories, deterministic)[:3]

    return Actor(act, (empty_delay_line(policy, count), policy.initial_memory((count,))))


def evaluated_actor(policy: Policy | Team, count: int, deterministic: bool = True) -> Actor:
    """As `run_episodes` takes it. The extras say which actions were clipped."""
    actor = policy_actor(policy, count, deterministic)

    def act(key: Array, rows: ActiveRows, memory: Memory) -> tuple[Any, Memory, Array]:
        if isinstance(policy, Team):
            return *actor.act(key, rows.obs, memory)[:2], jnp.zeros(count, bool)
        asked = only_for(policy, rows.active, is_evaluated=True)
        action, memory, _, prediction = _act(asked, key, rows.obs, memory, deterministic)
        return action, memory, _clipped(policy, prediction, count)

    return Actor(act, actor.initial_memory)


def _act(
    policy: Policy, key: Array, obs: Observation, memories: Memory, deterministic: bool
) -> tuple[Array, Memory, PolicyInput, Prediction]:
    obs, delay_line = sense(key, policy, obs, memories[0])
    prediction, memory = policy.forward(obs, memories[1])
    action = prediction.action if deterministic else policy.head.sample(key, prediction)
    return action, (delay_line, memory), PolicyInput(obs, memories[1]), prediction


def _clipped(policy: Policy, prediction: Prediction, count: int) -> Array:
    """A built-in network clips wherever it runs, and a function or a graph only here."""
    space = policy.action_space
    if isinstance(policy.network, FeedForward | Recurrent) or not isinstance(space, Box):
        return jnp.zeros(count, bool)
    moved = policy.head.unclipped(prediction.location) - space.flatten(prediction.action)
    return (jnp.abs(moved) > _ROUNDING * space.center_and_radius[1][None]).any(-1)


def unroll(
    key: Array, actor: Actor, env: Env, state: RolloutState, steps: int, privileged: bool = False
) -> tuple[RolloutState, Trajectory]:
    """Continue running episodes. Memory starts afresh with each episode."""

    def one_step(state: RolloutState, key: Array) -> tuple[RolloutState, Trajectory]:
        state = shard_rows(state)
        before = env.restart(state.env, state.ended)
        memory = select(state.ended, actor.initial_memory, state.memory)
        given = Sensed(before.obs, env.true_obs(before)) if privileged else before.obs
        action, memory, extras = actor.act(key, given, memory)
        cutoff = state.cutoff
        cut = False if cutoff is None else before.time + 1 == cutoff
        after, step = env.advance(before, action, jnp.ones_like(state.ended), cut)
        cutoff = None if cutoff is None else jnp.where(step.done, 0, cutoff)
        later = RolloutState(after, memory, step.done, cutoff)
        return later, Trajectory(before.obs, action, step, extras)

    return jax.lax.scan(one_step, state.rejoined(env), jax.random.split(key, steps))


def rollout(
    key: Array,
    policy: Policy | Team,
    env: Any,
    *,
    steps: int,
    num_envs: int,
    deterministic: bool = True,
) -> Trajectory:
    """Run `policy` from fresh starts in `num_envs` environments, resetting those that end.

    If it has fewer simulators than that, they take the steps of each environment in turn.
    """
    env = env if isinstance(env, Env) else make_env(env)
    hosts = [env] * env.on_the_host + python_policies(policy)
    if is_tracing() or not hosts:
        return _rollout(key, policy, env, steps, num_envs, deterministic)
    with guarding(hosts):
        trajectory: Trajectory = _compiled_rollout(key, policy, env, steps, num_envs, deterministic)
        return jax.block_until_ready(trajectory)


def _rollout(
    key: Array, policy: Policy | Team, env: Env, steps: int, num_envs: int, deterministic: bool
) -> Trajectory:
    if (width := env.width) and num_envs > width:
        keys = jax.random.split(key, -(-num_envs // width))
        each = jax.lax.map(lambda x: _rollout(x, policy, env, steps, width, deterministic), keys)
        joined: Trajectory = jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(steps, -1, *x.shape[3:])[:, :num_envs], each
        )
        return joined
    start_key, act_key = jax.random.split(key)
    actor = policy_actor(policy, num_envs, deterministic)
    state = RolloutState.before_start(
        env, jax.random.split(start_key, num_envs), actor.initial_memory
    )
    state, trajectory = unroll(act_key, actor, env, state, steps)
    env.release(state.env)
    return trajectory


_compiled_rollout = jax.jit(_rollout, static_argnums=(3, 4, 5))


def run_episodes(
    key: Array,
    actor: Actor,
    env: Env,
    starts: Array,
    wanted: Array,
    scores: int = 0,
    conditions: Array | None = None,
) -> Episodes:
    """One whole episode for each key of `starts` that is `wanted`, with an `evaluated_actor`.

    If there are more than `env.width`, the actor has that many rows. They start from the first
    keys, and each goes on to play its share of the other episodes. With `scores`, the actor's
    extras are so many numbers for each row, whose sums take the place of returns. A
    `DisturbedEnv` is put under the `conditions`.
    """
    count = len(starts)
    width = min(env.width or count, count)

    def play(key: Array, state: EnvState, playing: Array, given: Any) -> tuple[EnvState, Episodes]:
        own = env.under(given) if isinstance(env, DisturbedEnv) else env
        return _to_their_ends(key, actor, own, state, playing, scores)

    def wave(state: EnvState, turn: tuple[Array, Any]) -> tuple[EnvState, Episodes]:
        index, (playing, given) = turn
        state = env.restart(state, playing & (index > 0))
        return play(jax.random.fold_in(key, index), state, playing, given)

    def in_waves(x: Array) -> Array:
        padding = [(0, -count % width)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(-1, width, *x.shape[1:])

    if width == count:
        state, totals = play(key, env.reset(starts), wanted, conditions)
    else:
        turns = jnp.arange(-(-count // width)), jax.tree.map(in_waves, (wanted, conditions))
        state, totals = jax.lax.scan(wave, env.reset(starts[:width]), turns)
        totals = Episodes(*(x[:count] for x in rows(totals)))
    env.release(state)
    return totals


def _to_their_ends(
    key: Array, actor: Actor, env: Env, start: EnvState, wanted: Array, scores: int
) -> tuple[EnvState, Episodes]:
    Carry = tuple[Array, RolloutState, Episodes, Array]

    def one_step(carry: Carry) -> Carry:
        time, state, totals, mean = carry
        state = shard_rows(state)
        active = ~state.ended
        step_key = jax.random.fold_in(key, time)
        given = ActiveRows(state.env.obs, active)
        action, memory, extras = actor.act(step_key, given, state.memory)
        env_state, step = env.advance(state.env, action, active)
        earned, clipped = (extras, False) if scores else (step.reward, extras)
        success, squares = totals.success, totals.spread
        if step.success is not None:
            success = jnp.where(active, step.success, success)
        if isinstance(env, DisturbedEnv):  # Welford's sums.
            deviation = only(active, env.spread_of(state.env, action) - mean)
            step_size = 1 / jnp.float32(time + 1)
            mean, squares = mean + step_size * deviation, squares + (1 - step_size) * deviation**2
        totals = Episodes(
            jax.tree.map(jnp.add, totals.returns, only(active, earned)),
            totals.lengths + active,
            totals.faulty | (active & step.faulty),
            totals.clipped + (active & clipped),
            success,
            squares,
        )
        return time + 1, RolloutState(env_state, memory, state.ended | step.done), totals, mean

    zeros = Episodes.unplayed(len(wanted))
    if isinstance(env, TeamEnv):
        zeros = zeros._replace(returns=dict.fromkeys(env.agents, zeros.returns))
    if scores:
        zeros = zeros._replace(returns=jnp.zeros((len(wanted), scores), jnp.float32))
    if isinstance(env, DisturbedEnv):
        zeros = zeros._replace(spread=jnp.zeros((len(wanted), len(env.spread)), jnp.float32))
    first = jnp.int32(0), RolloutState(start, actor.initial_memory, ~wanted), zeros, zeros.spread
    _, state, totals, _ = jax.lax.while_loop(lambda x: in_any_run(~x[1].ended), one_step, first)
    steps = jnp.float32(jnp.maximum(totals.lengths, 1))[:, None]
    return state.env, totals._replace(spread=jnp.sqrt(totals.spread / steps))
