"""Returns in Gymnasium itself, without pdjax's environments, rollouts or statistics."""

import argparse
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from pdjax.envs.gymnasium_tasks import without_mujoco_log

Act = Callable[[np.ndarray], np.ndarray]
_BATCH = 20
_FIRST_SEED = 1_000_000


class Judge:
    """Plays the same seeded episodes with the teacher, the uniform policy and each student."""

    def __init__(
        self, teacher: Act, env_id: str, kwargs: dict[str, Any], time_feature: bool = False
    ) -> None:
        if "Bullet" in env_id:
            importlib.import_module("pybullet_envs_gymnasium")
        with without_mujoco_log():
            self._envs = [gym.make(env_id, **kwargs) for _ in range(_BATCH)]
        self._time_feature = time_feature
        space = self._envs[0].action_space
        space.seed(0)
        self.teacher = self.returns(teacher, range(100))
        self.random = self.returns(lambda obs: np.array([space.sample() for _ in obs]), range(100))
        self.lead = self.teacher.mean() - self.random.mean()
        # An erratic teacher gets up to 400 episodes, towards a standard error of 1.5% of its lead.
        wanted = int(min((self.teacher.std() / (0.015 * self.lead)) ** 2, 400))
        if self.competent and wanted > 100:
            self.teacher = np.append(self.teacher, self.returns(teacher, range(100, wanted)))
            self.lead = self.teacher.mean() - self.random.mean()

    @property
    def competent(self) -> bool:
        error = np.sqrt(self.teacher.var() / len(self.teacher) + self.random.var() / 100)
        return bool(self.lead > 3 * error)

    def kept(self, student: Act, episodes: int | None = None) -> tuple[float, float]:
        """The share kept and its standard error."""
        count = episodes or len(self.teacher)
        gaps = (self.returns(student, range(count)) - self.teacher[:count]) / self.lead
        return float(1 + gaps.mean()), float(gaps.std() / count**0.5)

    def returns(self, act: Act, episodes: range) -> np.ndarray:
        batches = (episodes[start : start + _BATCH] for start in range(0, len(episodes), _BATCH))
        return np.concatenate([self._play(act, batch) for batch in batches])

    def _play(self, act: Act, episodes: range) -> np.ndarray:
        envs = self._envs[: len(episodes)]
        starts = [env.reset(seed=_FIRST_SEED + n)[0] for env, n in zip(envs, episodes, strict=True)]
        obs, returns, running, time = np.array(starts), np.zeros(len(envs)), range(len(envs)), 0
        limit = envs[0].spec.max_episode_steps
        while running:
            clock = np.full((len(obs), int(self._time_feature)), 1 - time / limit)
            actions, still_running = act(np.hstack([obs, clock])), []
            for row in running:
                obs[row], reward, terminated, truncated, _ = envs[row].step(actions[row])
                returns[row] += reward
                if not (terminated or truncated):
                    still_running.append(row)
            running, time = still_running, time + 1
        return returns


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--zoo", type=Path, required=True, help="a folder of RL Zoo agents")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every figure here")
    return parser


def finish(rows: list[dict[str, Any]], path: Path | None) -> None:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "mujoco", "gymnasium")}
    machine = {"python": platform.python_version(), "cores": os.cpu_count(), **versions}
    print(machine)
    if path is not None:
        path.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))
