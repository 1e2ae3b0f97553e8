"""Gymnasium's five classic-control tasks on gymnax, corrected where the two differ."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import EnvSpec
from jax import Array

from pdjax.envs.adapters import gymnasium_tasks
from pdjax.envs.adapters.gymnax import GymnaxEnv, gymnax
from pdjax.envs.adapters.host import HostEnv
from pdjax.envs.base import Env, EnvState
from pdjax.envs.stock import is_stock


class _WalledMountainCar(gymnax.environments.ContinuousMountainCar):
    """gymnax stops the car when it rolls back at the goal; Gymnasium, at the left wall."""

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> Any:
        no_goal = params.replace(goal_position=jnp.inf)
        _, state, reward, _, info = super().step_env(key, state, action, no_goal)
        at_wall = (state.position == params.min_position) & (state.velocity < 0)
        state = state.replace(velocity=jnp.where(at_wall, 0.0, state.velocity))
        arrived = self.is_terminated(state, params)
        return self.get_obs(state), state, reward + 100.0 * arrived, arrived, info


class _SuttonBartoCartPole(gymnax.environments.CartPole):
    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> Any:
        obs, state, _, fallen, info = super().step_env(key, state, action, params)
        return obs, state, -1.0 * fallen, fallen, info


# By Gymnasium's class.
_TWINS = {
    "AcrobotEnv": gymnax.environments.Acrobot,
    "CartPoleEnv": gymnax.environments.CartPole,
    "Continuous_MountainCarEnv": gymnax.environments.ContinuousMountainCar,
    "MountainCarEnv": gymnax.environments.MountainCar,
    "PendulumEnv": gymnax.environments.Pendulum,
}


def has_twin(cls: type) -> bool:
    return cls.__name__ in _TWINS and is_stock(_TWINS[cls.__name__])


class ClassicControlEnv(GymnaxEnv):
    _drawn: Any = None  # Gymnasium's own, from the first picture on.

    def __init__(self, spec: EnvSpec, kwargs: dict[str, Any]) -> None:
        self._spec, self._kwargs = spec, kwargs
        reference = gymnasium_tasks.build(spec, kwargs)
        assert reference.spec is not None
        options, twin = reference.spec.kwargs, _TWINS[type(reference.unwrapped).__name__]
        if twin is gymnax.environments.ContinuousMountainCar:
            twin = _WalledMountainCar
        env = _SuttonBartoCartPole() if options.get("sutton_barto_reward") else twin()
        shared = {name: options[name] for name in ("g", "goal_velocity") if name in options}
        limit = reference.spec.max_episode_steps
        super().__init__(env, env.default_params.replace(max_steps_in_episode=limit, **shared))
        self.name = spec.id

    def for_video(self) -> Env:
        return self._wrapped_like_self(HostEnv.named(self._spec, self._kwargs).for_video())

    def for_replay(self) -> Env:
        return self

    def draw(self, state: EnvState) -> np.ndarray:
        """Gymnasium draws it. Both libraries list a state's numbers in the same order."""
        if self._drawn is None:
            self._drawn = gymnasium_tasks.build(
                self._spec, self._kwargs | {"render_mode": "rgb_array"}
            )
            self._drawn.reset(seed=0)
        core = self._drawn.unwrapped
        numbers = [x.ravel()[0] for name, x in vars(state.inner).items() if name != "time"]
        core.state = np.array(numbers[: len(core.state)])
        return np.asarray(core.render())

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.close()
            self._drawn = None
