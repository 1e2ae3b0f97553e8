"""Disturbances as Gymnasium wrappers, written apart from pdjax's. It imports nothing of pdjax."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from benchmarks.harness.gymnasium_episodes import Act
from benchmarks.harness.robot_episodes import H1Env

_FIRST_SEED, _PUSH_STEPS = 1_000_000, 100


class Disturbed(gym.Wrapper):
    def __init__(
        self, env: gym.Env, mass: float = 1, friction: float = 1, push: float = 0, noise: float = 0
    ) -> None:
        """`noise` is a std in the observations' own units, and a push adds up to `push` m/s."""
        super().__init__(env)
        model, self._push, self._noise = env.unwrapped.model, push, noise
        model.body_mass[:] *= mass
        model.body_inertia[:] *= mass
        model.geom_friction[:, 0] *= friction
        mujoco.mj_setConst(model, mujoco.MjData(model))
        self._directions = 2 if model.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE else 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._lots, self._steps = np.random.default_rng([seed or 0, 1]), 0
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> tuple[Any, ...]:
        self._steps += 1
        if self._steps % _PUSH_STEPS == 0:
            velocity = self._lots.uniform(-self._push, self._push, self._directions)
            self.env.unwrapped.data.qvel[: self._directions] += velocity
        obs, *rest = self.env.step(action)
        return obs + self._lots.normal(0, self._noise, obs.shape), *rest


def build(task: str | Path, kwargs: dict[str, Any]) -> gym.Env:
    """A Gymnasium id, or the H1's scene."""
    if isinstance(task, Path):
        return gym.wrappers.TimeLimit(H1Env(task), 1000)
    mujoco.set_mju_user_warning(lambda message: None)  # It would write a log file.
    return gym.make(task, **kwargs)


class Episodes:
    def __init__(self, task: str | Path, kwargs: dict[str, Any], **disturbance: float) -> None:
        self._envs = [Disturbed(build(task, kwargs), **disturbance) for _ in range(10)]

    def returns(self, act: Act, episodes: int) -> np.ndarray:
        return self.play(act, episodes)[0]

    def play(self, act: Act, episodes: int) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's return, and whether it ended in a fall."""
        return _play(self._envs, act, episodes)


def _play(envs: list[gym.Env], act: Act, episodes: int) -> tuple[np.ndarray, np.ndarray]:
    returns, fell = np.zeros(episodes), np.zeros(episodes, bool)
    for first in range(0, episodes, len(envs)):
        running = list(range(min(len(envs), episodes - first)))
        obs = np.array([envs[row].reset(seed=_FIRST_SEED + first + row)[0] for row in running])
        if hasattr(act, "start"):  # It has memory.
            act.start(len(obs))
        while running:
            actions = act(obs)
            for row in list(running):
                obs[row], reward, fell[first + row], truncated, _ = envs[row].step(actions[row])
                returns[first + row] += reward
                if fell[first + row] or truncated:
                    running.remove(row)
    return returns, fell
