"""Any Gymnasium environment, stepped on the host from inside compiled code."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jax import Array

from pdjax.envs.adapters import gymnasium_stock, gymnasium_tasks
from pdjax.envs.base import FALLBACK_EPISODE_STEPS, Env, EnvState, Outcome
from pdjax.envs.callbacks import Guard, call_host
from pdjax.envs.host.copies import Copies
from pdjax.envs.host.identity import reproducible_numbers
from pdjax.envs.host.pool import Factory, Pool
from pdjax.envs.host.simulator import GymEnv, layers_of
from pdjax.envs.mujoco_drawing import draw_scene
from pdjax.errors import InputError, for_interface
from pdjax.policy.spaces import Observation

_HANDLE = jax.ShapeDtypeStruct((), np.int32)
# All that its compiled code depends on, or that is read while tracing it.
_STATIC = ["name", "task", "observation_space", "action_space", "max_episode_steps", "time_feature"]
_STATIC += ["reward_delay", "episode_batch", "_rows", "_action_dtype", "_copies"]


class HostEnv(Env):
    """The one impure engine: a state is a handle to live Python objects and is used once.

    Its one leaf is the number of its pool, so that environments of one shape share compiled code.
    Each callback passes the handle on to the next, which keeps them in order.
    """

    engine = "gymnasium"
    skips_inactive = on_the_host = truncates_itself = True
    pure = False
    _pool: Pool | None = None  # Only its number passes through `jit`.

    def __init__(
        self,
        source: GymEnv | Factory,
        video_factory: Factory | None = None,
        is_checked: bool = False,
    ) -> None:
        self._pool = pool = Pool(source, is_checked)
        self._number, self._copies = np.int32(pool.number), pool.copies
        self._video_factory, self.episode_batch = video_factory, 1 if self.one_at_a_time else 20
        example = pool.example.env
        self.name = gymnasium_tasks.name_of(example)
        self.wrappers = tuple(type(layer).__name__ for layer in pool.example.layers)
        self.observation_space = gymnasium_tasks.observation_space(example.observation_space)
        self.action_space = gymnasium_tasks.action_space(example.action_space)
        shapes, structure = jax.tree.flatten(_row_shapes(example.observation_space))
        self._rows, self._action_dtype = (tuple(shapes), structure), example.action_space.dtype
        self.frames_per_second = example.metadata.get("render_fps") or self.frames_per_second
        limits = [x for x in layers_of(example) if isinstance(x, gym.wrappers.TimeLimit)]
        self._limit = min((x._max_episode_steps for x in limits), default=None)
        self.max_episode_steps = self._limit or FALLBACK_EPISODE_STEPS

    @classmethod
    def named(cls, spec: EnvSpec, kwargs: dict[str, Any]) -> Self:
        return cls(
            lambda: gymnasium_tasks.build(spec, kwargs),
            lambda: gymnasium_tasks.build(spec, kwargs | {"render_mode": "rgb_array"}),
            is_checked=gymnasium_stock.stock_class(spec) is not None,
        )

    def tree_flatten(self) -> tuple[tuple[Any], Hashable]:
        return (self._number,), tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        env = object.__new__(cls)
        vars(env).update(zip(_STATIC, static, strict=True), _number=leaves[0])
        return env

    @property
    def pool(self) -> Pool:
        return self._pool or Pool.numbered(int(self._number))

    @property
    def one_at_a_time(self) -> bool:  # type: ignore[override]
        return self._copies.one_at_a_time

    @property
    def resource(self) -> Hashable:  # type: ignore[override]
        return self.pool.resource if self.one_at_a_time else None

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        notes = []
        if self._limit is None:
            fix = for_interface(
                "Gymnasium's TimeLimit wrapper", "max_episode_steps in --env-kwargs"
            )
            notes.append(
                f"{self.name} states no time limit, so episodes are cut at "
                f"{FALLBACK_EPISODE_STEPS:,} steps; {fix} sets another."
            )
        if self._copies not in (Copies.INDEPENDENT, Copies.SAME):
            notes.append(f"Copies of {self.name} {self._copies.value}, so only one was played.")
        if self.pool.has_drifted:
            notes.append(
                f"The wrappers of {self.name} have statistics that changed as it was played. "
                "Episodes that were compared started from the same ones."
            )
        return tuple(notes)

    def _start(self, keys: Array) -> tuple[Array, Observation]:
        return self._reset(self._open(keys), keys, jnp.ones(len(keys), bool), is_measured=True)

    def _restart(self, inner: Array, keys: Array, mask: Array) -> tuple[Array, Observation]:
        return self._reset(inner, keys, mask, is_measured=False)

    def _open(self, keys: Array) -> Array:
        def open_batch(pool: Pool, handle: np.ndarray) -> None:
            handle[...] = pool.open(count)

        if (count := len(keys)) > 1 and self._copies.are_shared:
            cause = (
                "is one object" if self._copies is Copies.SAME else "has copies that share state"
            )
            raise InputError(
                f"{self.name} {cause}, so it cannot run {count} episodes at once. Run one, or "
                "pass a function that builds independent environments."
            )
        handle: Array = self._call(open_batch, _HANDLE)
        return handle

    def _reset(
        self, handle: Array, keys: Array, mask: Array, is_measured: bool
    ) -> tuple[Array, Observation]:
        def reset(pool: Pool, results: Any, handle: Any, seeds: Any, mask: Any) -> None:
            same_handle, obs = results
            same_handle[...] = handle
            simulators = pool.to_reset(int(handle))
            if is_measured:
                pool.watch(int(handle))
            for row in mask.nonzero()[0].tolist():
                _write(obs, row, simulators[row].reset(int(seeds[row]), is_measured))

        seeds = jax.vmap(lambda key: jax.random.bits(key, (), jnp.uint32))(keys)
        handle, obs = self._call(reset, (_HANDLE, self._shapes(len(keys))), handle, seeds, mask)
        return handle, obs

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        def step(pool: Pool, results: Any, handle: Any, action: Any, active: Any) -> None:
            same_handle, obs, signals = results
            same_handle[...] = handle
            simulators, actions = pool.to_step(int(handle)), action.astype(dtype)
            for row in active.nonzero()[0].tolist():
                row_obs, reward, terminated, truncated, _ = simulators[row].step(actions[row])
                _write(obs, row, row_obs)
                signals[row] = np.asarray(reward).item(), terminated, not truncated

        dtype, count = self._action_dtype, len(action)
        shapes = _HANDLE, self._shapes(count), jax.ShapeDtypeStruct((count, 3), np.float32)
        handle, obs, signals = self._call(step, shapes, state.inner, action, active)
        # Zeros mean truncated, so that every loop ends soon after an exception.
        return Outcome(handle, obs, signals[:, 0], signals[:, 1] > 0, signals[:, 2] == 0)

    def unstarted(self, keys: Array) -> EnvState:
        obs = jax.tree.map(jnp.zeros_like, self._shapes(len(keys)))
        return self._started(self._open(keys), obs, keys)

    def release(self, state: EnvState) -> None:
        self._call(lambda pool, _, handle: pool.release(int(handle)), _HANDLE, state.inner)

    def interrupted(self, state: EnvState) -> Array | bool:
        def ask(pool: Pool, answer: np.ndarray, handle: Any) -> None:
            answer[...] = pool.was_interrupted(int(handle))

        return self.one_at_a_time and self._call(ask, _HANDLE, state.inner) > 0

    def _call(self, function: Callable[..., None], shapes: Any, *args: Any) -> Any:
        """`function(pool, results, *args)`, as `call_host` takes it."""

        def on_host(results: Any, number: np.ndarray, *arrays: np.ndarray) -> None:
            pool = own or Pool.numbered(int(number))
            run = functools.partial(function, pool, results, *arrays)
            if pool.guard is None:
                run()
            else:
                pool.guard.run(run)

        own = self._pool  # A program that closes over the environment keeps it alive.
        return call_host(on_host, shapes, self._number, *args)

    def _shapes(self, count: int) -> Any:
        shapes, structure = self._rows
        batched = [jax.ShapeDtypeStruct((count, *x.shape), x.dtype) for x in shapes]
        return jax.tree.unflatten(structure, batched)

    def guard_with(self, guard: Guard | None) -> None:
        self.pool.guard = guard

    def prepare_comparison(self) -> bool:
        drifts = self.one_at_a_time and self.pool.borrowed().find_drift()
        self.pool.has_drifted |= drifts
        return drifts

    def probe(self) -> dict[str, list[float]]:
        return reproducible_numbers(self.pool.borrowed())

    def for_video(self) -> Env:
        if self._video_factory is None:
            return self
        is_checked = not self.one_at_a_time
        return self._wrapped_like_self(HostEnv(self._video_factory, is_checked=is_checked))

    def draw(self, state: EnvState) -> np.ndarray:
        env = self.pool.to_draw(int(state.inner))
        if env.render_mode != "rgb_array":
            raise InputError(f'Build {self.name} with render_mode="rgb_array" to film it.')
        uses_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        return draw_scene(env.render) if uses_mujoco else np.asarray(env.render())

    def close(self) -> None:
        jax.effects_barrier()
        self.pool.close()


def _row_shapes(space: gym.Space[Any]) -> Any:
    """Of one observation. Pixels and flags keep their dtype, and wider numbers are narrowed."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _row_shapes(part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return {index: _row_shapes(part) for index, part in enumerate(space)}
    dtype = np.dtype(space.dtype)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        dtype = np.dtype(np.int32)
    elif dtype.kind == "f" or dtype.itemsize >= 4:
        dtype = np.dtype(np.float32)
    return jax.ShapeDtypeStruct(space.shape or (), dtype)


def _write(batch: Observation, row: int, obs: Observation) -> None:
    if isinstance(batch, dict):
        for key, part in batch.items():
            _write(part, row, obs[key])
    else:
        batch[row] = obs
