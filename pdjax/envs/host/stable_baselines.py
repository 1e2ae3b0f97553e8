"""Stable-Baselines3's `VecEnv`, as a Gymnasium vector environment."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from pdjax.envs.host.success import success_in


def is_vec_env(env: Any) -> bool:
    return hasattr(env, "env_method") and hasattr(env, "step_wait")


class FromStableBaselines(VectorEnv[Any, Any, Any]):
    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, env: Any) -> None:
        self.layers = [env]  # From the outermost wrapper.
        while "venv" in vars(self.layers[-1]):
            self.layers.append(self.layers[-1].venv)
        self._env, self.num_envs, self.render_mode = env, env.num_envs, env.render_mode
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.spec = env.get_attr("spec", 0)[0]

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._env.seed(seed)
        return self._env.reset(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, done, infos = self._env.step(actions)
        truncated = done & np.array([x.get("TimeLimit.truncated", False) for x in infos], bool)
        final = [x.get("terminal_observation") for x in infos]
        is_whole = all(final[row] is not None for row in done.nonzero()[0])
        info: dict[str, Any] = {"final_obs": final} if is_whole else {}
        info["is_success"] = list(map(success_in, infos))
        return obs, reward, done & ~truncated, truncated, info

    def render(self) -> Any:
        return self._env.get_images()
