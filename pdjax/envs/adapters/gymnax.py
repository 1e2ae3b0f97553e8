"""gymnax environments."""

import dataclasses
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.environment import Environment
from jax import Array

from pdjax.envs.base import Env, EnvState, Outcome
from pdjax.envs.masks import select
from pdjax.envs.stock import Origin, origin_of
from pdjax.errors import InputError, require_choice
from pdjax.policy.spaces import Box, Discrete, Observation, observation_space_like

_PICTURE_SIDE = 320


def _core_behind(method: Any, usual: Any) -> Any:
    """The environment that a method belongs to, if nothing overrides gymnax's own.

    That one is compiled once for each object, however the object changes later.
    """
    return method.__self__ if getattr(method, "__func__", None) is usual else None


class GymnaxEnv(Env):
    engine = "gymnax"

    def __init__(self, env: Any, params: Any, truncates_itself: bool = False) -> None:
        self._env, self._params, self.truncates_itself = env, params, truncates_itself
        self.name = env.name
        self.max_episode_steps = int(params.max_steps_in_episode)
        observed, actions = env.observation_space(params), env.action_space(params)
        if isinstance(observed, spaces.Discrete):
            self.observation_space = Discrete(int(observed.n))
        else:  # Some declared shapes are wrong, so ask the environment itself.
            example = jax.eval_shape(lambda: self._reset_one(jax.random.key(0))[0])
            self.observation_space = observation_space_like(example)
        if isinstance(actions, spaces.Discrete):
            self.action_space = Discrete(int(actions.n))
        elif isinstance(actions, spaces.Box):
            self.action_space = Box.between(actions.low, actions.high, actions.shape)
        else:
            raise InputError(f"pdjax needs Box or Discrete actions; {self.name} has {actions}.")

    @classmethod
    def named(
        cls, name: str, /, max_episode_steps: int | None = None, **kwargs: Any
    ) -> "GymnaxEnv":
        """Each keyword sets the field of that name in the task's params, or goes to its class."""
        require_choice("gymnax task", name, gymnax.registered_envs)
        if max_episode_steps is not None:
            kwargs["max_steps_in_episode"] = max_episode_steps
        env, params = gymnax.make(name)
        fields = {field.name for field in dataclasses.fields(params)}
        if others := {key: value for key, value in kwargs.items() if key not in fields}:
            try:
                env, params = gymnax.make(name, **others)
            except TypeError:
                raise InputError(
                    f"gymnax:{name} does not take {others}. "
                    f"Its params are {', '.join(sorted(fields))}."
                ) from None
        return cls(env, params.replace(**{key: kwargs[key] for key in fields & kwargs.keys()}))

    def origin(self, name: str) -> Origin:
        return origin_of(name, type(self._env), "gymnax.registration", "_registry")

    def _start(self, keys: Array) -> tuple[Any, Observation]:
        def start(key: Array) -> tuple[Any, Observation]:
            obs, inner = self._reset_one(key)
            # Some tasks start a field as an integer and step it as a float.
            stepped = jax.eval_shape(self._advance_one, key, inner, self.action_space.sample(key))
            return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), (inner, obs), stepped[:2])

        return jax.vmap(start)(keys)

    def _reset_one(self, key: Array) -> Any:
        core = _core_behind(self._env.reset, Environment.reset)
        return (core.reset_env if core else self._env.reset)(key, self._params)

    def _advance(self, state: EnvState, action: Array, active: Array) -> Outcome:
        keys = jax.vmap(jax.random.fold_in)(state.keys, state.time)
        return jax.vmap(self._advance_one)(keys, state.inner, action)

    def _advance_one(self, key: Array, inner: Any, action: Array) -> Outcome:
        env, params = self._env, self._params
        if core := _core_behind(env.step, Environment.step):  # Spare the reset that it draws.
            obs, inner, reward, terminated, _ = core.step_env(key, inner, action, params)
            truncated = core.is_truncated(inner, params)
        else:
            obs, inner, reward, terminated, truncated, info = env.step(key, inner, action, params)
            # A wrapper may have changed the observation that it returns, and not this one.
            final = info.get("final_observation")
            if jax.tree.map(jnp.shape, final) == jax.tree.map(jnp.shape, obs):
                done = jnp.reshape(jnp.logical_or(terminated, truncated), ())
                obs = select(done, final, obs)
        return Outcome(inner, obs, *(jnp.reshape(x, ()) for x in (reward, terminated, truncated)))

    def draw(self, state: EnvState) -> np.ndarray:
        """A grid observation, with one colour per channel."""
        from matplotlib import colormaps

        if not isinstance(self.observation_space, Box) or len(self.observation_space.shape) < 2:
            return super().draw(state)
        grid = np.atleast_3d(state.obs[0])
        colours = colormaps["tab10"](grid.argmax(-1) % 10, bytes=True)[..., :3]
        zoom = max(1, _PICTURE_SIDE // len(grid))
        return np.asarray(colours * grid.any(-1, keepdims=True)).repeat(zoom, 0).repeat(zoom, 1)
