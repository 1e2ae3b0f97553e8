"""`collect`: record a policy's episodes as a dataset."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax import Array

from pdjax.core.dataset import Dataset
from pdjax.core.rollout import Actor, RolloutState, Trajectory, policy_actor, unroll
from pdjax.core.seeds import Stream, stream_key
from pdjax.envs.base import Env
from pdjax.errors import InputError, TrainingError, option, require_between, require_count
from pdjax.evaluation.episodes import episode_keys
from pdjax.formats.datasets.files import MAX_BYTES
from pdjax.jobs.evaluate import check_record
from pdjax.jobs.pairing import PolicyLike, paired
from pdjax.jobs.sources import task_played
from pdjax.policy.heads import epsilon_greedy
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Observation
from pdjax.runtime.compiler import Compiler

_CHUNK_STEPS, _MOST_ENVS = 250, 100


def collect(
    policy: PolicyLike,
    env: Any = None,
    *,
    samples: int = 100_000,
    noise: float = 0,
    seed: int = 0,
    check_teacher: bool = True,
) -> Dataset:
    """Whole episodes, one after another, cut off after `samples` steps.

    Args:
        policy: A policy or its path.
        env: Anything that `make_env` takes; by default the task that the policy was trained on.
        samples: How many steps to keep.
        noise: The std of Gaussian noise on real actions, in units of half their range; or the
            chance of a uniform choice. The policy's own actions are kept as `teacher_actions`.
        seed: Decides the starts and the noise.
        check_teacher: Whether to refuse a policy that earns far less than its file records.
    """
    players, env = paired([policy], env)
    require_count("samples", samples)
    require_between("noise", noise, most=10 if isinstance(env.action_space, Box) else 1)
    most = MAX_BYTES // (8 * (env.observation_space.size + env.action_space.size + 1))
    if samples > most:
        raise InputError(
            f"A dataset of {env} holds at most {most:,} steps. Lower {option('samples')}."
        )
    # Few enough that finishing their last episodes does not take longer than the rest.
    most_envs = min(env.width or _MOST_ENVS, _MOST_ENVS)
    fewest_envs = most_envs if env.width and not env.skips_inactive else 1
    count = int(np.clip(samples // env.max_episode_steps, fewest_envs, most_envs))
    with contextlib.closing(env.exact) as exact:
        if check_teacher:
            check_record(exact, players[0], seed)
        played = _play(exact, players[0], noise, count, -(-samples // count), seed)
    obs, action, step, label = played
    done, faulty = np.asarray(step.done), np.asarray(step.faulty)
    cut = np.array(step.truncated)
    cut[:-1] |= faulty[1:] & ~done[:-1]  # The faulty step is left out, so this one is the last.
    times = np.arange(len(done))[:, None]
    starts = np.maximum.accumulate(np.where(np.roll(done, 1, axis=0), times, 0))
    # By their starts, not their ends, which would favour short episodes.
    order = np.argsort(starts.T.ravel(), kind="stable")
    envs, times = np.divmod(order[~faulty.T.ravel()[order]][:samples], len(done))
    if not len(times):
        raise TrainingError(f"Every step had a NaN or infinity, from {env} or from the policy.")
    fields = obs, action, step.reward, step.final_obs, step.terminated, cut
    kept = jax.tree.map(lambda x: x[times, envs], (*fields, label if noise else None))
    return Dataset(
        *kept,
        observation_space=env.observation_space,
        action_space=env.action_space,
        task=task_played(env),
    )


def _play(env: Env, policy: Policy, noise: float, count: int, steps: int, seed: int) -> Trajectory:
    """Until every episode that started in the first `steps` steps, resets apart, has ended."""
    key, compiler = stream_key(seed, Stream.TRAINING), Compiler()
    starts = episode_keys(stream_key(seed, Stream.INIT), jax.numpy.arange(count))
    state = RolloutState.before_start(env, starts, policy_actor(policy, count).initial_memory)
    chunks: list[Trajectory] = []
    finished, wanted = np.zeros(count, bool), count * steps
    while not finished.all():
        first = len(chunks) * _CHUNK_STEPS
        state, chunk = compiler.call(_chunk, env, policy, np.float32(noise), key, first, state)
        chunks.append(jax.device_get(chunk))
        taken = np.cumsum(np.sum(~chunks[-1].step.resetting, axis=1))
        finished |= np.asarray(chunks[-1].step.done)[np.searchsorted(taken, wanted) :].any(0)
        wanted -= int(taken[-1])
    env.release(state.env)
    joined: Trajectory = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
    return joined


@jax.jit
def _chunk(
    env: Env, policy: Policy, noise: Array, key: Array, first: Array, state: RolloutState
) -> tuple[RolloutState, Trajectory]:
    def act(key: Array, obs: Observation, memory: Memory) -> tuple[Array, Memory, Array]:
        space, (label, memory, _) = env.action_space, own.act(key, obs, memory)
        if not isinstance(space, Box):
            return epsilon_greedy(key, space, label, noise), memory, label
        normal = jax.random.normal(key, (len(label), space.size))
        return space.shifted(label, noise * normal), memory, label

    own = policy_actor(policy, len(state.ended))
    actor = Actor(act, own.initial_memory)
    return unroll(jax.random.fold_in(key, first), actor, env, state, _CHUNK_STEPS)
