"""TD3, and with one critic, no delay and no target noise, DDPG."""

from typing import ClassVar

from pdjax.core.algorithm import Algorithm
from pdjax.core.config import static
from pdjax.envs.base import Env
from pdjax.policy.spaces import Box
from pdjax.rl.actor_critic import actor_critic, deterministic_actor
from pdjax.rl.config import Actions, DeterministicConfig
from pdjax.rl.networks import Networks
from pdjax.rl.off_policy import off_policy


class TD3Config(DeterministicConfig):
    name: ClassVar[str] = "td3"
    actions: ClassVar[Actions] = "bounded real"

    def build(self, env: Env, networks: Networks) -> Algorithm:
        assert isinstance(env.action_space, Box)
        kind = deterministic_actor(env.action_space, self)
        return off_policy(env, self, networks, actor_critic(self, networks, kind))


class DDPGConfig(TD3Config):
    name: ClassVar[str] = "ddpg"

    critics: int = static(1)
    policy_delay: int = static(1)
    target_noise: float = 0.0
