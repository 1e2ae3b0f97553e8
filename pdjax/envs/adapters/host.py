"""Any simulator that lives on the host, stepped from inside compiled code."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Self

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jax import Array

from pdjax.envs.adapters import gymnasium_spaces, gymnasium_stock, gymnasium_tasks
from pdjax.envs.base import FALLBACK_EPISODE_STEPS, Env, EnvState, Outcome
from pdjax.envs.callbacks import Guard, call_host
from pdjax.envs.host.copy_pool import CopyPool, Factory
from pdjax.envs.host.pool import Controls, Pool, Results
from pdjax.envs.host.simulator import GymEnv
from pdjax.errors import InputError, for_interface
from pdjax.policy.spaces import Observation

_HANDLE = jax.ShapeDtypeStruct((), np.int32)
_OF_THE_POOL = ["engine", "width", "episode_batch", "skips_inactive", "steps_are_slow"]
_OF_THE_POOL += ["physical_kinds"]
# All that its compiled code depends on, or that is read while tracing it.
_STATIC = ["name", "task", "observation_space", "action_space", "max_episode_steps", "time_feature"]
_STATIC += ["reward_delay", "_rows", "_action_dtype", "_refusal", *_OF_THE_POOL]


class HostEnv(Env):
    """The one impure engine: a state is a handle to live Python objects and is used once.

    Its one leaf is the number of its pool, so that environments of one shape share compiled code.
    Each callback passes the handle on to the next, which keeps them in order.
    """

    on_the_host = truncates_itself = True
    pure = False
    _pool: Pool[Any] | None = None  # Only its number passes through `jit`.

    def __init__(self, pool: Pool[Any], for_video: Callable[[], Pool[Any]] | None = None) -> None:
        self._pool, self._for_video = pool, for_video
        self._number, self._refusal = np.int32(pool.number), pool.refusal
        vars(self).update({name: getattr(pool, name) for name in _OF_THE_POOL})
        self.name, observations, actions, limit, fps, self.wrappers = pool.description
        self.observation_space = gymnasium_spaces.observation_space(observations)
        self.action_space = gymnasium_spaces.action_space(actions)
        shapes, structure = jax.tree.flatten(_row_shapes(observations))
        self._rows, self._action_dtype = (tuple(shapes), structure), actions.dtype
        self.frames_per_second = fps or self.frames_per_second
        self.max_episode_steps = limit or FALLBACK_EPISODE_STEPS

    @classmethod
    def of_copies(
        cls, first: GymEnv, factory: Factory, filming: Factory | None, is_checked: bool = False
    ) -> Self:
        pool = CopyPool(first, factory, is_checked)
        are_independent = pool.width is None
        return cls(pool, filming and (lambda: CopyPool(filming(), filming, are_independent)))

    @classmethod
    def named(cls, spec: EnvSpec, kwargs: dict[str, Any]) -> Self:
        factory = functools.partial(gymnasium_tasks.build, spec, kwargs)
        filming = functools.partial(
            gymnasium_tasks.build, spec, kwargs | {"render_mode": "rgb_array"}
        )
        return cls.of_copies(
            factory(), factory, filming, gymnasium_stock.stock_class(spec) is not None
        )

    def tree_flatten(self) -> tuple[tuple[Any], Hashable]:
        return (self._number,), tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        env = object.__new__(cls)
        vars(env).update(zip(_STATIC, static, strict=True), _number=leaves[0])
        return env

    @property
    def pool(self) -> Pool[Any]:
        return self._pool or Pool.numbered(int(self._number))

    @property
    def resource(self) -> Hashable:  # type: ignore[override]
        return self.width and self.pool.resource

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.pool.description.time_limit is not None:
            return self.pool.notes
        fix = for_interface("Gymnasium's TimeLimit wrapper", "max_episode_steps in --env-kwargs")
        unlimited = (
            f"{self.name} states no time limit, so episodes are cut at "
            f"{FALLBACK_EPISODE_STEPS:,} steps; {fix} sets another."
        )
        return unlimited, *self.pool.notes

    def _start(self, keys: Array) -> tuple[Array, Observation]:
        return self._reset(self._open(keys), keys, jnp.ones(len(keys), bool), is_measured=True)

    def _restart(self, inner: Array, keys: Array, mask: Array) -> tuple[Array, Observation]:
        return self._reset(inner, keys, mask, is_measured=False)

    def _open(self, keys: Array) -> Array:
        def open_batch(pool: Pool[Any], handle: np.ndarray) -> None:
            handle[...] = pool.open(count)

        count = len(keys)
        if self.width and count > self.width and self._refusal:
            fewer = "one" if self.width == 1 else f"at most {self.width}"
            raise InputError(
                f"{self.name} {self._refusal}, so it cannot run {count} episodes at once. Run "
                f"{fewer}, or pass a function that builds independent environments."
            )
        handle: Array = self._call(open_batch, _HANDLE)
        return handle

    def _reset(
        self, handle: Array, keys: Array, mask: Array, is_measured: bool
    ) -> tuple[Array, Observation]:
        def reset(pool: Pool[Any], results: Any, handle: Any, seeds: Any, mask: Any) -> None:
            same_handle, obs = results
            same_handle[...] = handle
            pool.reset(int(handle), mask.nonzero()[0], seeds, obs, is_measured)

        seeds = jax.vmap(lambda key: jax.random.bits(key, (), jnp.uint32))(keys)
        handle, obs = self._call(reset, (_HANDLE, self._shapes(len(keys))), handle, seeds, mask)
        return handle, obs

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        def step(
            pool: Pool[Any], results: Any, handle: Any, active: Any, action: Any, *changes: Any
        ) -> None:
            same_handle, obs, signals = results
            same_handle[...], signals[4] = handle, np.nan
            controls = Controls(action.astype(dtype), *changes)
            pool.step(int(handle), active.nonzero()[0], controls, Results(obs, *signals[:5]))
            signals[5] = 1

        dtype, count = self._action_dtype, len(action)
        shapes = _HANDLE, self._shapes(count), jax.ShapeDtypeStruct((6, count), np.float32)
        controls = jax.tree.leaves((action, state.changes))
        handle, obs, signals = self._call(step, shapes, state.inner, active, *controls)
        terminated, truncated, resetting, _, was_stepped = signals[1:] > 0
        truncated |= ~was_stepped  # Every loop should end soon after an exception.
        return Outcome(handle, obs, signals[0], terminated, truncated, resetting, signals[4])

    def unstarted(self, keys: Array) -> EnvState:
        obs = jax.tree.map(jnp.zeros_like, self._shapes(len(keys)))
        return self._started(self._open(keys), obs, keys)

    def release(self, state: EnvState) -> None:
        self._call(lambda pool, _, handle: pool.release(int(handle)), _HANDLE, state.inner)

    def interrupted(self, state: EnvState) -> Array | bool:
        def ask(pool: Pool[Any], answer: np.ndarray, handle: Any) -> None:
            answer[...] = pool.was_interrupted(int(handle))

        return self.width is not None and self._call(ask, _HANDLE, state.inner) > 0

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
        return self.pool.prepare_comparison()

    def probe(self) -> dict[str, list[float]]:
        return self.pool.probe()

    def for_video(self) -> Env:
        if self._for_video is None:
            return self
        return self._wrapped_like_self(HostEnv(self._for_video()))

    def draw(self, state: EnvState) -> np.ndarray:
        return self.pool.draw(int(state.inner))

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
