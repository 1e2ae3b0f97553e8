"""Playing numbered episodes with several policies, from the same starts."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.rollout import Actor, Episodes, evaluated_actor, rows, run_episodes
from pdjax.core.seeds import key_of
from pdjax.core.sharding import replicated
from pdjax.envs.base import Env
from pdjax.envs.masks import finite_rows, only
from pdjax.envs.team_env import TeamEnv
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Observation
from pdjax.policy.team import Team

UNIFORM = -1  # The index of the player that acts at random.
SHADOWED = -2  # Of the first player, while the others say what they would do in its place.
Players = tuple[Policy | Team, ...]


@jax.tree_util.register_static
class Sampling(NamedTuple):
    enabled: bool


class Block(NamedTuple):
    """Up to `env.episode_batch` episodes of one player. Its number decides an episode's start."""

    stream: Any  # A key's data.
    first: Any
    stop: Any  # Episodes from this number on are not played.
    starts: Any = None  # For a `DisturbedEnv`: the number of each one's start,
    conditions: Any = None  # and what it is put under.


def episode_keys(key: Array, numbers: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


@jax.jit
def play_one(
    env: Env, players: Players, sampling: Sampling, block: Block, player: Array
) -> Episodes:
    """The player is a run-time choice, so that the physics is compiled once for all of them."""
    actors = _actors(env, players, sampling)

    def branch(index: int) -> Any:
        def act(key: Array, obs: Observation, memories: Memory) -> tuple[Array, Memory, Array]:
            action, memory, clipped = actors[index].act(key, obs, memories[index])
            return action, [*memories[:index], memory, *memories[index + 1 :]], clipped

        return act

    def act(key: Array, obs: Observation, memories: Memory) -> Any:
        branches = list(map(branch, range(len(actors))))
        return jax.lax.switch(player % len(actors), branches, key, obs, memories)

    actor = Actor(act, [each.initial_memory for each in actors])
    return _as_arrays(env, _play_block(env, actor, block))


@jax.jit
def play_shadowed(env: Env, players: Players, sampling: Sampling, block: Block) -> Episodes:
    """In place of each return, sums over the episode of four things, as means over the teachers.

    They are the student's squared error, or share of wrong choices; the square of the teacher's
    action; each element of that action; and then the error of each element.
    """
    student = _actors(env, players[:1], sampling)[0]
    actors, space = [student, *_actors(env, players[1:], Sampling(False))[:-1]], env.action_space

    def act(key: Array, obs: Observation, memories: Memory) -> tuple[Array, Memory, Array]:
        steps = (each.act(key, obs, own) for each, own in zip(actors, memories, strict=True))
        actions, later, _ = zip(*steps, strict=True)
        flat = jnp.stack([jnp.float32(x).reshape(len(x), -1) for x in actions])
        own, labels = flat[:1], flat[1:]
        errors = jnp.square(own - labels) if isinstance(space, Box) else jnp.float32(own != labels)
        means = [x.mean(-1, keepdims=True) for x in (errors, jnp.square(labels))]
        scores = jnp.concatenate([*means, labels, errors], -1).mean(0)
        return actions[0], list(later), only(finite_rows(scores), scores)

    actor = Actor(act, [each.initial_memory for each in actors])
    return _as_arrays(env, _play_block(env, actor, block, scores=2 + 2 * math.prod(space.shape)))


def _play_block(env: Env, actor: Actor, block: Block, scores: int = 0) -> Episodes:
    action_key, starts, wanted = _keys(env, block)
    if env.width != env.episode_batch or env.width == 1:
        return run_episodes(action_key, actor, env, starts, wanted, scores, block.conditions)
    # The rows of a vector environment may differ, as terrains do, so they take the episodes in
    # rotation, and in an order that makes the first hundred a fair sample.
    rotation = jnp.asarray(np.random.default_rng(0).permutation(env.width))
    places = jnp.roll(rotation, -block.first)
    order = jnp.argsort(places)
    starts, wanted, given = jax.tree.map(lambda x: x[order], (starts, wanted, block.conditions))
    played = run_episodes(action_key, actor, env, starts, wanted, scores, given)
    return Episodes(*(x[places] for x in played))


@jax.jit
def play_together(env: Env, players: Players, sampling: Sampling, blocks: Block) -> Episodes:
    """`[players + 1, n]` blocks as one batch, with those of `UNIFORM` last.

    It takes as many steps in sequence as one block, and each has the keys that it would alone.
    """
    actors, shape = _actors(env, players, sampling), (*blocks.first.shape, env.episode_batch)
    action_keys, starts, wanted = jax.vmap(jax.vmap(lambda block: _keys(env, block)))(blocks)

    def act(_: Array, obs: Observation, carried: Memory) -> tuple[Any, Memory, Array]:
        time, memories = carried
        obs = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), obs)
        actions, later = [], []
        for index, actor in enumerate(actors):
            keys = jax.vmap(jax.random.fold_in, (0, None))(action_keys[index], time)
            own = jax.tree.map(operator.itemgetter(index), obs)
            action, memory, clipped = jax.vmap(actor.act)(keys, own, memories[index])
            actions.append(rows((action, clipped)))
            later.append(memory)
        action, clipped = jax.tree.map(lambda *xs: jnp.concatenate(xs), *actions)
        return action, (time + 1, later), clipped

    memories = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (shape[1], *x.shape)), [x.initial_memory for x in actors]
    )
    actor = Actor(act, (jnp.zeros((), jnp.int32), memories))
    given = rows(rows(blocks.conditions))
    played = run_episodes(action_keys[0, 0], actor, env, starts.ravel(), wanted.ravel(), 0, given)
    by_block: Episodes = jax.tree.map(
        lambda x: x.reshape(*shape, *x.shape[1:]), _as_arrays(env, played)
    )
    return by_block


def actor_rows(env: Env) -> int:
    """How many of a block's episodes a player acts in at once."""
    return min(env.width or env.episode_batch, env.episode_batch)


def _actors(env: Env, players: Sequence[Policy | Team], sampling: Sampling) -> list[Actor]:
    count = actor_rows(env)

    def uniform(key: Array, obs: Observation, memory: Memory) -> tuple[Any, Memory, Array]:
        return env.action_space.sample(key, (count,)), memory, jnp.zeros(count, bool)

    actors = [evaluated_actor(policy, count, not sampling.enabled) for policy in players]
    return [*actors, Actor(uniform, ())]


def _keys(env: Env, block: Block) -> tuple[Array, Array, Array]:
    """The key of the block's actions, the keys of its starts, and which of them are played."""
    count = env.episode_batch
    numbers = block.first + jnp.arange(count, dtype=jnp.int32)
    starts = numbers if block.starts is None else block.starts
    # Not `.at[count].set`, which XLA applies to every device's last element when it is sharded.
    keys = episode_keys(key_of(block.stream), jnp.append(starts, -1 - block.first))
    return keys[count], keys[:count], numbers < block.stop


def _as_arrays(env: Env, played: Episodes) -> Episodes:
    """A team's returns get a last axis, in the order of `env.agents`."""
    if isinstance(env, TeamEnv):
        played = played._replace(returns=jnp.stack([played.returns[x] for x in env.agents], -1))
    return Episodes(*replicated(played))
