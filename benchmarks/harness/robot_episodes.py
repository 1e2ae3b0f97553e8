"""Seeded episodes of real robots in plain loops. It imports nothing of pdjax."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

_FIRST_SEED = 1_000_000


class EnvpoolEpisodes:
    """Each row plays several episodes, since a robot takes as long to build as to play."""

    def __init__(self, task: str, width: int = 10) -> None:
        self._task, self._width = task, width

    def returns(self, act: Any, episodes: int = 100) -> np.ndarray:
        import envpool

        env = envpool.make_gymnasium(self._task, num_envs=self._width, seed=_FIRST_SEED)
        totals = np.zeros((episodes // self._width, self._width))
        for total in totals:
            (obs, _), ids = env.reset(), np.arange(self._width, dtype=np.int32)
            states = obs["state"].astype(np.float32)
            while len(ids):
                obs, reward, terminated, truncated, info = env.step(act(states)[ids], ids)
                ids = info["env_id"]
                states[ids], total[ids] = obs["state"], total[ids] + reward
                ids = ids[~(terminated | truncated)]
        return totals.ravel()


class H1Env(gym.Env):
    """Unitree's H1 as an ordinary Gymnasium class, with its PD control at every physics step."""

    _POSE = np.tile([0, 0, -0.1, 0.3, -0.2], 2)
    _KP, _KD = np.tile([150, 150, 150, 200, 40], 2), np.tile([2, 2, 2, 4, 2], 2)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (41,), np.float32)
    action_space = gym.spaces.Box(-np.inf, np.inf, (10,), np.float32)

    def __init__(self, scene: Path) -> None:
        self.model = mujoco.MjModel.from_xml_path(str(scene))
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self._command = self.np_random.uniform([-0.3, -0.3, -0.5], [0.8, 0.3, 0.5])
        return self._observe(np.zeros(10)), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        data, target = self.data, self._POSE + 0.25 * action
        for _ in range(10):
            data.ctrl = self._KP * (target - data.qpos[7:]) - self._KD * data.qvel[6:]
            mujoco.mj_step(self.model, data)
        error = _in_base(data, data.qvel[:3])[:2] - self._command[:2]
        has_fallen = bool(data.qpos[2] < 0.6 or _in_base(data, [0, 0, -1])[2] > -0.5)
        return self._observe(action), np.exp(-4 * error @ error), has_fallen, False, {}

    def _observe(self, action: np.ndarray) -> np.ndarray:
        data, phase = self.data, 2 * np.pi * self.data.time / 0.8
        base = 0.25 * data.qvel[3:6], _in_base(data, [0, 0, -1]), self._command * [2, 2, 0.25]
        joints = data.qpos[7:] - self._POSE, 0.05 * data.qvel[6:]
        return np.hstack([*base, *joints, action, np.sin(phase), np.cos(phase)], dtype=np.float32)


def _in_base(data: Any, vector: Any) -> np.ndarray:
    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, data.qpos[3:7])
    return np.asarray(vector) @ rotation.reshape(3, 3)
