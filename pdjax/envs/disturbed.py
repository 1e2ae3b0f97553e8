"""Any task, with disturbances between it and the policy."""

import copy
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.envs.base import Env, EnvState, Outcome, Step
from pdjax.envs.callbacks import Guard
from pdjax.envs.disturbances.kinds import (
    ACTION,
    FACTORS,
    FRICTION,
    KINDS,
    LATENCY,
    MASS,
    MAX_LATENCY,
    MOTOR,
    NOISE,
    PUSH,
    Disturbances,
    Kind,
)
from pdjax.envs.masks import select
from pdjax.policy.spaces import Box, Discrete, Group, Image, Observation, Space

_HELD_STEPS = 4  # Of an action's offset.
_PUSH_STEPS = 64  # Between pushes, unless episodes are short.
# Training draws a new condition so often, since a few long episodes would otherwise see few.
_CONDITION_STEPS = 128
_PLAIN_SHARE = 0.25  # Of those conditions.
# Of each kind, in the others. Noise makes labels uncertain, which costs accuracy in plain episodes.
_CHANCES = {ACTION: 0.3, NOISE: 0.1, LATENCY: 0.05, PUSH: 0.9, MASS: 0.6, FRICTION: 0.5, MOTOR: 0.2}
_KEY_OFFSET = 2**29  # Apart from what a task folds into its episode's key.


class _Carried(NamedTuple):
    inner: Any
    obs: Observation  # Without noise.
    condition: Array
    draws: Array  # Standard normal, behind the action's offset.
    actions: Array  # The newest first.


def kinds_for(env: Env) -> tuple[Kind, ...]:
    """Those that the task can take."""
    has_sensors = any(_is_sensor(x) for x in _parts(env.observation_space).values())
    return ACTION, *(NOISE,) * has_sensors, LATENCY, *env.physical_kinds


class DisturbedEnv(Env):
    """Episodes draw their conditions from within `limits`, unless it is put `under` given ones.

    Strengths are leaves, so one compiled program plays all of them, and the plain task too.
    """

    def __init__(self, env: Env, limits: Any = None, spread: Any = None) -> None:
        """`limits` are the least and the greatest condition. `spread` is as `spread_of` has it."""
        self.env, self._given = env, None
        self.limits = np.zeros((2, len(KINDS)), np.float32) if limits is None else limits
        size = self.sensors + env.action_space.size * isinstance(env.action_space, Box)
        self.spread = np.zeros(size, np.float32) if spread is None else spread

    def tree_flatten(self) -> tuple[tuple[Any, ...], Hashable]:
        return (self.env, self.limits, self.spread, self._given), None

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        env = object.__new__(cls)
        env.env, env.limits, env.spread, env._given = leaves
        return env

    @property
    def disturbances(self) -> Disturbances:
        return Disturbances.of(self.limits)

    def under(self, given: Any) -> Self:
        """For each row: a condition, and the step at which to cut its episode, or 0."""
        env = copy.copy(self)
        env._given = given
        return env

    def around(self, env: Env) -> "DisturbedEnv":
        """The same disturbances, for the task on another engine."""
        return DisturbedEnv(env, self.limits, self.spread)

    def spread_of(self, state: EnvState, action: Array) -> Array:
        """The numbers whose stds scale noise and offsets: the sensors, then a real action."""
        obs, space = self.true_obs(state), self.observation_space
        parts = _parts(space)
        values = [x for path, x in jax.tree.leaves_with_path(obs) if _is_noisy(parts, path)]
        values += [action] * isinstance(self.action_space, Box)
        flat = [jnp.float32(x).reshape(len(x), -1) for x in values]
        return jnp.concatenate([jnp.zeros((len(action), 0), jnp.float32), *flat], 1)

    def true_obs(self, state: EnvState) -> Observation:
        return state.inner.obs

    def reset(self, keys: Array) -> EnvState:
        return self._wrapped(self.env.reset(keys))

    def unstarted(self, keys: Array) -> EnvState:
        return self._wrapped(self.env.unstarted(keys))

    def _wrapped(self, state: EnvState) -> EnvState:
        count, space = len(state.time), self.action_space
        dtype = jnp.float32 if isinstance(space, Box) else jnp.int32
        carried = _Carried(
            state.inner,
            state.obs,
            jnp.zeros((count, len(KINDS)), jnp.float32),
            jnp.zeros((count, 1 + int(np.prod(space.shape))), jnp.float32),
            jnp.zeros((count, MAX_LATENCY + 1, *space.shape), dtype),
        )
        return state._replace(inner=carried)

    def _unwrapped(self, state: EnvState) -> EnvState:
        return state._replace(obs=state.inner.obs, inner=state.inner.inner)

    def restart(self, state: EnvState, mask: Array) -> EnvState:
        """All that it carries is set anew in an episode's first step."""
        fresh = self.env.restart(self._unwrapped(state), mask)
        carried = state.inner._replace(inner=fresh.inner, obs=fresh.obs)
        return fresh._replace(obs=select(mask, fresh.obs, state.obs), inner=carried)

    def advance(
        self, state: EnvState, action: Any, active: Array, cut: Array | bool = False
    ) -> tuple[EnvState, Step]:
        time, carried = state.time, state.inner
        for_noise, for_offset, for_delay, for_push, for_condition = self._normals(state)
        if self._given is None:
            drawn = self._drawn(jax.scipy.special.ndtr(for_condition))
            condition = select(time % _CONDITION_STEPS == 0, drawn, carried.condition)
        else:
            condition, cut = self._given[:, :-1], cut | (time + 1 == self._given[:, -1])
        offset, noise, latency, push = condition[:, : -len(FACTORS)].T
        draws = select(time % _HELD_STEPS == 0, for_offset, carried.draws)
        newest = self._offset(action, draws, offset).astype(carried.actions.dtype)[:, None]
        actions = jnp.concatenate([newest, select(time == 0, newest, carried.actions[:, :-1])], 1)
        inner = self._unwrapped(state)
        if self.env.physical_kinds:
            changes = self._push(time, push, for_push), condition[:, -len(FACTORS) :]
            inner = inner._replace(changes=jnp.concatenate(changes, 1))
        later, step = self.env.advance(inner, self._late(actions, latency, for_delay), active, cut)
        carried = _Carried(later.inner, later.obs, condition, draws, actions)
        return later._replace(obs=self._noisy(later.obs, noise, for_noise), inner=carried), step

    def _normals(self, state: EnvState) -> list[Array]:
        """One draw serves every purpose, since each would take as long to compile."""
        sizes = self.sensors, state.inner.draws.shape[1], 1, 2
        total = sum(sizes) + (self._given is None) * (1 + 2 * len(KINDS))

        def draw(key: Array, time: Array) -> Array:
            return jax.random.normal(jax.random.fold_in(key, _KEY_OFFSET + time), (total,), "f")

        return jnp.split(jax.vmap(draw)(state.keys, state.time), np.cumsum(sizes), axis=1)

    def _drawn(self, lots: Array) -> Array:
        """Strong ones are likelier than weak ones, which differ little from the plain task."""
        low, high = jnp.asarray(self.limits)[:, None]
        chances, sizes = jnp.split(lots[:, 1:], 2, axis=1)
        # Offsets stand in for pushes, so beside those they need be only half as common.
        chances = chances.at[:, KINDS.index(ACTION)].multiply(1 + (high[0, KINDS.index(PUSH)] > 0))
        is_on = (chances < np.array([[_CHANCES[x] for x in KINDS]])) & (lots[:, :1] >= _PLAIN_SHARE)
        signed = 2 * sizes - 1
        either_way = (1 + jnp.sign(signed) * jnp.sqrt(jnp.abs(signed))) / 2
        sizes = jnp.where(np.array([[x.is_factor for x in KINDS]]), either_way, jnp.sqrt(sizes))
        return jnp.where(is_on, low + sizes * (high - low), 0).astype(jnp.float32)

    def _offset(self, action: Array, draws: Array, strength: Array) -> Array:
        space = self.action_space
        if isinstance(space, Box):
            shift = strength[:, None] * self.spread[None, self.sensors :] * draws[:, 1:]
            return jnp.asarray(
                select(strength > 0, space.clip(space.flatten(action) + shift), action)
            )
        lots, counts = jax.scipy.special.ndtr(draws), np.reshape(space.count, (1, -1))
        choice = space.start + jnp.minimum(jnp.int32(lots[:, 1:] * counts), counts - 1)
        return jnp.asarray(select(lots[:, 0] < strength, choice.reshape(action.shape), action))

    def _late(self, actions: Array, latency: Array, normal: Array) -> Array:
        """Between whole steps, real actions are blended and a choice is late by chance."""
        whole, rows = jnp.int32(latency), jnp.arange(len(actions))
        newer, older = (actions[rows, jnp.minimum(whole + x, MAX_LATENCY)] for x in (0, 1))
        share = latency - whole
        if isinstance(self.action_space, Discrete):
            return jnp.asarray(select(jax.scipy.special.ndtr(normal[:, 0]) < share, older, newer))
        weight = share.reshape(-1, *[1] * (newer.ndim - 1))
        return jnp.asarray(select(share > 0, newer + weight * (older - newer), newer))

    def _push(self, time: Array, speed: Array, normals: Array) -> Array:
        every = max(min(_PUSH_STEPS, self.max_episode_steps // 3), 1)
        direction = normals / jnp.maximum(jnp.linalg.norm(normals, axis=1, keepdims=True), 1e-9)
        return jnp.asarray(jnp.where((time + 1) % every == 0, speed, 0)[:, None] * direction)

    def _noisy(self, obs: Observation, strength: Array, normals: Array) -> Observation:
        parts, start = _parts(self.observation_space), 0
        noise = strength[:, None] * self.spread[None, : self.sensors] * normals

        def noisy(path: Any, x: Array) -> Array:
            nonlocal start
            if not _is_noisy(parts, path):
                return x
            own = noise[:, start : (start := start + x[0].size)].reshape(x.shape)
            return x + own.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

        return jax.tree.map_with_path(noisy, obs)

    @property
    def sensors(self) -> int:
        """How many inputs take noise."""
        return sum(x.size for x in _parts(self.observation_space).values() if _is_sensor(x))

    def _start(self, keys: Array) -> tuple[Any, Observation]:
        raise NotImplementedError("The task inside starts its own episodes.")

    def _advance(self, state: EnvState, action: Any, active: Array) -> Outcome:
        raise NotImplementedError("The task inside takes its own steps.")

    def release(self, state: EnvState) -> None:
        self.env.release(self._unwrapped(state))

    def interrupted(self, state: EnvState) -> Array | bool:
        return self.env.interrupted(self._unwrapped(state))

    def guard_with(self, guard: Guard | None) -> None:
        self.env.guard_with(guard)

    def prepare_comparison(self) -> bool:
        return self.env.prepare_comparison()

    def probe(self) -> dict[str, list[float]]:
        return self.env.probe()

    @property
    def exact(self) -> "DisturbedEnv":
        return self.around(self.env.exact)

    def draw(self, state: EnvState) -> np.ndarray:
        return self.env.draw(self._unwrapped(state))

    def close(self) -> None:
        self.env.close()

    def _identity(self) -> Any:
        return id(self)


# Whatever describes it is the task's own.
for _name in {*Env.__annotations__, *vars(Env)} - vars(DisturbedEnv).keys():
    if not _name.startswith("_") and not callable(getattr(Env, _name, None)):
        setattr(DisturbedEnv, _name, property(operator.attrgetter(f"env.{_name}")))


def _parts(space: Space, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Space]:
    if not isinstance(space, Group):
        return {path: space}
    return {k: x for key, part in space.parts for k, x in _parts(part, (*path, key)).items()}


def _is_sensor(space: Space) -> bool:
    return isinstance(space, Box) and not isinstance(space, Image) and len(space.shape) < 3


def _is_noisy(parts: dict[tuple[Any, ...], Space], path: Any) -> bool:
    space = parts.get(tuple(entry.key for entry in path))
    return space is not None and _is_sensor(space)
