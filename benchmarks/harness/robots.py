"""Real robots with their public policies, and the share kept in the simulator's own loop."""

from pathlib import Path
from typing import Any

import numpy as np

import pdjax
from benchmarks.harness.disturbed_episodes import Episodes
from benchmarks.harness.launching import ROOT
from benchmarks.harness.robot_episodes import EnvpoolEpisodes
from benchmarks.harness.scoring import WithMemory

ROBOTS = {
    "go1": ("playground_go1.onnx", "envpool:Go1JoystickFlatTerrain-v1"),
    "berkeley": (
        "playground_berkeley_humanoid.onnx",
        "envpool:BerkeleyHumanoidJoystickFlatTerrain-v1",
    ),
    "leap": ("playground_leap.onnx", "envpool:LeapCubeReorient-v1"),
    "h1": ("unitree_h1.pt", f"{ROOT}/examples/humanoid.py:make"),
}


class Judge:
    """Plays the same episodes with the teacher, random actions and each student."""

    def __init__(self, robot: str, teachers: Path) -> None:
        file, self.task = ROBOTS[robot]
        self.path, self.scene = teachers / file, teachers.resolve() / "unitree_h1/scene.xml"
        self.teacher, rng = pdjax.load(self.path), np.random.default_rng(0)
        self._episodes: Any = EnvpoolEpisodes(self.task.removeprefix("envpool:"))
        if robot == "h1":
            self._episodes = Episodes(self.scene, {})
        self.returns = self._returns(self.teacher, 100)
        actions = self.teacher.action_space.size
        random = self._episodes.returns(lambda obs: rng.uniform(-1, 1, (len(obs), actions)), 20)
        self._lead = self.returns.mean() - random.mean()

    def kept(self, student: pdjax.Policy, episodes: int = 100) -> tuple[float, float]:
        """The share kept and its standard error."""
        gaps = (self._returns(student, episodes) - self.returns[:episodes]) / self._lead
        return float(1 + gaps.mean()), float(gaps.std() / episodes**0.5)

    def _returns(self, policy: pdjax.Policy, episodes: int) -> np.ndarray:
        if policy.has_memory:
            return self._episodes.returns(WithMemory(policy), episodes)
        if not hasattr(policy.observation_space, "parts"):
            return self._episodes.returns(policy.act, episodes)
        sizes = {key: part.size for key, part in policy.observation_space.parts}

        def act(state: np.ndarray) -> np.ndarray:
            # A robot has only the state, so a student that reads more fails here.
            hidden = {key: np.full((len(state), size), np.nan) for key, size in sizes.items()}
            return policy.act(hidden | {"state": state})

        return self._episodes.returns(act, episodes)
