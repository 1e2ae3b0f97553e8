"""Seeded episodes of real robots in plain loops. It imports nothing of pdjax."""

from pathlib import Path
from typing import Any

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


class H1Episodes:
    """Unitree's H1, with its PD control in Python at every physics step."""

    _POSE = np.tile([0, 0, -0.1, 0.3, -0.2], 2)
    _KP, _KD = np.tile([150, 150, 150, 200, 40], 2), np.tile([2, 2, 2, 4, 2], 2)

    def __init__(self, scene: Path) -> None:
        import mujoco

        self._model = mujoco.MjModel.from_xml_path(str(scene))

    def returns(self, act: Any, episodes: int = 100) -> np.ndarray:
        import mujoco

        rng = np.random.default_rng(_FIRST_SEED)
        commands = rng.uniform([-0.3, -0.3, -0.5], [0.8, 0.3, 0.5], (episodes, 3))
        robots = [mujoco.MjData(self._model) for _ in commands]
        totals, running = np.zeros(episodes), list(range(episodes))
        obs, actions = np.zeros((episodes, 41), np.float32), np.zeros((episodes, 10))
        if hasattr(act, "start"):  # It has memory.
            act.start(episodes)
        for _ in range(1000):
            for row in running:
                obs[row] = self._observe(robots[row], commands[row], actions[row])
            actions = act(obs)
            for row in list(running):
                data, target = robots[row], self._POSE + 0.25 * actions[row]
                for _ in range(10):
                    data.ctrl = self._KP * (target - data.qpos[7:]) - self._KD * data.qvel[6:]
                    mujoco.mj_step(self._model, data)
                error = _in_base(data, data.qvel[:3])[:2] - commands[row, :2]
                totals[row] += np.exp(-4 * error @ error)
                if data.qpos[2] < 0.6 or _in_base(data, [0, 0, -1])[2] > -0.5:
                    running.remove(row)
        return totals

    def _observe(self, data: Any, command: np.ndarray, action: np.ndarray) -> np.ndarray:
        phase = 2 * np.pi * data.time / 0.8
        base = 0.25 * data.qvel[3:6], _in_base(data, [0, 0, -1]), command * [2, 2, 0.25]
        joints = data.qpos[7:] - self._POSE, 0.05 * data.qvel[6:]
        return np.hstack([*base, *joints, action, np.sin(phase), np.cos(phase)])


def _in_base(data: Any, vector: Any) -> np.ndarray:
    import mujoco

    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, data.qpos[3:7])
    return np.asarray(vector) @ rotation.reshape(3, 3)
