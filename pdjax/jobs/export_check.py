"""Realistic observations, and how far an export's actions are from its policy's on them."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from pdjax.core.rollout import PolicyInput, rollout, rows
from pdjax.core.seeds import Stream, stream_key
from pdjax.envs.base import Env
from pdjax.errors import InputError, option
from pdjax.policy.heads import Prediction
from pdjax.policy.networks import Memory
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Discrete, Group, Observation, Space
from pdjax.runtime.compiler import Compiler

_ENVS, _MOST_STEPS, _MOST_VALUES = 16, 256, 2**22
_ROUNDING = 1e-4  # Of an action's range, or of its size.
_MARGIN = 16
FLOAT_PRECISION, INT16_PRECISION = 2.0**-21, 2.0**-13  # Each with a few bits to spare.


class Errors(NamedTuple):
    largest: float  # Of any real action, or in the number of any choice.
    share_differing: float | None  # Of the observations, for discrete actions.


def observations(policy: Policy, env: Env | None, seed: int, compiler: Compiler) -> PolicyInput:
    """A batch that the policy meets in `env`; without one, drawn around its normaliser's mean."""
    space, seen = policy.observation_space, policy.view.indices(policy.observation_space)
    key = stream_key(seed, Stream.INIT)
    if env is None:
        rng = np.random.default_rng(seed)
        values = rng.standard_normal((_ENVS * _steps(space), space.size), np.float32)
        if policy.normalizer is not None:
            shape = policy.view.history, len(seen)
            mean, scale = (np.broadcast_to(x, shape)[-1] for x in policy.normalizer[:2])
            values[:, seen] = mean + values[:, seen] / np.where(scale == 0, 1, scale)
        obs = _drawn(space, values, rng)
        return PolicyInput(obs, np.asarray(_memories(policy, obs)) if policy.has_memory else ())
    given, faulty = jax.device_get(compiler.call(_visit, key, policy, env))
    if faulty.all():
        raise InputError(
            f"Every step in {env} had a NaN or infinity. Check it, or leave out {option('env')}."
        )
    return PolicyInput._make(jax.tree.map(lambda x: x[~faulty], given))


def _steps(space: Space) -> int:
    return int(np.clip(_MOST_VALUES // (_ENVS * space.size), 1, _MOST_STEPS))


@jax.jit
def _visit(key: Array, policy: Policy, env: Env) -> tuple[PolicyInput, Array]:
    trajectory = rollout(key, policy, env, steps=_steps(env.observation_space), num_envs=_ENVS)
    return rows((trajectory.extras, trajectory.step.faulty))


@jax.jit
def _memories(policy: Policy, obs: Observation) -> Memory:
    """Before each of the observations, if they came one after another."""

    def step(memory: Memory, obs: Observation) -> tuple[Memory, Memory]:
        return policy.forward(obs, memory)[1], memory

    return jax.lax.scan(step, policy.initial_memory(), obs)[1]


def _drawn(space: Space, values: np.ndarray, rng: np.random.Generator) -> Observation:
    if isinstance(space, Group):
        pieces = np.split(values, np.cumsum([part.size for _, part in space.parts[:-1]], 0, int), 1)
        return {k: _drawn(part, x, rng) for (k, part), x in zip(space.parts, pieces, strict=True)}
    shape = len(values), *space.shape
    if isinstance(space, Discrete):
        return space.start + rng.integers(space.count, size=shape, dtype=np.int32)
    return values.clip(*space.bounds).reshape(shape)


@jax.jit
def _predict(policy: Policy, given: PolicyInput) -> tuple[Prediction, Memory]:
    return policy.forward(*given)


def errors(policy: Policy, given: PolicyInput, answers: np.ndarray) -> Errors:
    """Each row of `answers` is an action, then any next memory."""
    wanted = np.asarray(_predict(policy, given)[0].action).reshape(len(answers), -1)
    gaps = np.abs(answers[:, : wanted.shape[1]] - wanted)
    discrete = isinstance(policy.action_space, Discrete)
    return Errors(float(gaps.max()), float(gaps.any(1).mean()) if discrete else None)


def agrees(policy: Policy, given: PolicyInput, answers: np.ndarray, precision: float) -> bool:
    """Within rounding: a choice may differ only where its score all but ties with the best."""
    space, rng = policy.action_space, np.random.default_rng(0)
    # A network may magnify rounding, which shows in its answer to weights nudged that much.
    nudged = policy.replace(
        params=jax.tree.map(
            lambda x: np.asarray(x) * (1 + precision * rng.standard_normal(x.shape, np.float32)),
            policy.params,
        )
    )
    (wanted, memory), (other, other_memory) = jax.device_get(
        [_predict(each, given) for each in (policy, nudged)]
    )
    actions, remembered = np.split(answers, [math.prod(space.shape)], axis=1)
    if remembered.size and not _rounding(np.abs(remembered - memory), memory, other_memory, 1):
        return False
    actions = actions.reshape(wanted.action.shape)
    if isinstance(space, Box):
        exact, moved = wanted.action, other.action
        gaps, unit = np.abs(actions - exact), space.center_and_radius[1].reshape(space.shape)
    else:
        exact, moved = wanted.location.max(-1), other.location.max(-1)
        chosen = np.arange(space.valid.shape[-1]) == (actions - space.start)[..., None]
        gaps, unit = exact - np.where(chosen, wanted.location, -np.inf).max(-1), np.zeros(())
    return _rounding(gaps, exact, moved, unit)


def _rounding(gaps: np.ndarray, exact: np.ndarray, moved: np.ndarray, unit: ArrayLike) -> bool:
    allowed = _ROUNDING * (unit + np.abs(exact)) + _MARGIN * np.abs(moved - exact).max()
    return bool((gaps <= allowed).all())
