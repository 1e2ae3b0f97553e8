"""Write the small Stable-Baselines3 agents in `sb3/`, with SB3's own answers beside them.

Run it in an environment with torch, stable-baselines3 and sb3-contrib; the tests need none.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import ARS, QRDQN, TQC, TRPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

OUT = Path(__file__).parent / "sb3"


class Spaces(gym.Env):
    def __init__(self, action_space):
        self.observation_space = gym.spaces.Box(-5, 5, (2, 3))
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def with_actions(space):
    return lambda: Spaces(space)


LOPSIDED = with_actions(gym.spaces.Box(np.float32([-1.2345678, 0]), np.float32([3, 0.5])))
ON, OFF = {"n_steps": 64}, {"buffer_size": 256, "learning_starts": 32, "batch_size": 8}
# name: algorithm, task, its options, the policy's options, whether it is normalised
AGENTS = {
    "a2c_discrete_obs": (A2C, "FrozenLake-v1", {}, {"activation_fn": nn.LeakyReLU}, False),
    "a2c_multi_binary": (A2C, with_actions(gym.spaces.MultiBinary(3)), {}, {}, False),
    "ars_linear": (ARS, "Pendulum-v1", {"zero_policy": False}, None, False),
    "ars_mlp": (ARS, LOPSIDED, {"zero_policy": False}, {"with_bias": False}, False),
    "ddpg": (DDPG, LOPSIDED, OFF, {"activation_fn": nn.Mish}, False),
    "dqn": (DQN, "CartPole-v1", OFF, {"activation_fn": nn.ELU}, False),
    "ppo_gsde_squashed": (
        PPO,
        LOPSIDED,
        ON | {"use_sde": True},
        {"squash_output": True, "use_expln": True, "full_std": False, "log_std_init": 0.5},
        False,
    ),
    "ppo_multi_discrete": (PPO, with_actions(gym.spaces.MultiDiscrete([2, 4, 3])), ON, {}, False),
    "ppo_normalized": (PPO, "Pendulum-v1", ON, {"activation_fn": nn.GELU}, True),
    "ppo_recurrent": (RecurrentPPO, "CartPole-v1", ON, {"lstm_hidden_size": 2}, False),
    "qrdqn": (QRDQN, "Acrobot-v1", OFF, {"n_quantiles": 5}, False),
    "sac": (SAC, LOPSIDED, OFF, {"activation_fn": nn.SiLU}, False),
    "sac_normalized": (SAC, "Pendulum-v1", OFF, {}, True),
    "td3": (TD3, "Pendulum-v1", OFF, {}, False),
    "tqc_gsde": (TQC, "Pendulum-v1", OFF | {"use_sde": True}, {"clip_mean": 0.5}, False),
    "trpo": (TRPO, "CartPole-v1", ON | {"batch_size": 64}, {}, False),
}


def gaussian_std(model, obs):
    tensor = model.policy.obs_to_tensor(obs)[0]
    if isinstance(model, SAC | TQC):
        model.actor.action_log_prob(tensor)
        return model.actor.action_dist.distribution.stddev
    return model.policy.get_distribution(tensor).distribution.stddev


for name, (algorithm, task, options, policy_options, normalized) in AGENTS.items():
    folder = OUT / name
    folder.mkdir(parents=True, exist_ok=True)
    env = make_vec_env(task, seed=0)
    env = VecNormalize(env, clip_obs=3.0) if normalized else env
    kind = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
    if policy_options is None:
        model = algorithm("LinearPolicy", env, seed=0, **options)
    else:
        policy_kwargs = {"net_arch": [7, 5], **policy_options}
        model = algorithm(kind, env, seed=0, policy_kwargs=policy_kwargs, **options)
    if algorithm is not ARS:
        model.learn(128)
    with torch.no_grad():  # Barely trained layers give nearly the same action everywhere.
        for key, weight in model.policy.named_parameters():
            weight += 0.5 * torch.randn_like(weight) * ("log_std" not in key)
    model.save(folder / "model.zip", exclude=["lr_schedule", "clip_range", "exploration_schedule"])
    if normalized:
        env.save(folder / "vecnormalize.pkl")

    space = env.observation_space
    obs = np.random.default_rng(0).normal(0, 1.5, (64, *space.shape)).astype(np.float32)
    if isinstance(space, gym.spaces.Discrete):
        obs = np.arange(space.n)
    seen = env.normalize_obs(obs) if normalized else obs
    answers = {"obs": obs, "action": model.predict(seen, deterministic=True)[0]}
    if algorithm in (PPO, SAC, TQC) and isinstance(env.action_space, gym.spaces.Box):
        answers["std"] = gaussian_std(model, seen).detach().numpy()
    np.savez_compressed(folder / "reference.npz", **answers)
