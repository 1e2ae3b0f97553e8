"""PPO and REINFORCE: the on-policy learner without hooks."""

from typing import Any, ClassVar

from pdjax.core.algorithm import Algorithm
from pdjax.core.config import static
from pdjax.core.optimizers import OptimizerSetting
from pdjax.envs.base import Env
from pdjax.rl.config import OnPolicyConfig
from pdjax.rl.networks import Networks
from pdjax.rl.on_policy import on_policy


class PPOConfig(OnPolicyConfig):
    name: ClassVar[str] = "ppo"
    trains_memory: ClassVar[bool] = True

    def build(self, env: Env, networks: Networks) -> Algorithm:
        return on_policy(env, self, networks)


class PGConfig(PPOConfig):
    """REINFORCE: one step a round on whole returns, where the ratio is 1 and nothing clips."""

    name: ClassVar[str] = "pg"

    optimizer: OptimizerSetting = static("adam")
    learning_rate: float = 5e-3
    entropy_weight: float | None = 0.0
    num_envs: int = static(8)
    steps_per_round: int = static(256)
    batch_size: int = static(65_536)
    epochs: int = static(1)
    gae_lambda: float = 1.0

    def wide_steps(self, episode_steps: int) -> range:
        return range(16, 65)

    def wide_options(self, episode_steps: int) -> dict[str, Any]:
        return super().wide_options(episode_steps) | {"batch_size": self.samples_per_round}
