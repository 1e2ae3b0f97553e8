"""Write what runs of Stable-Baselines3 leave on disk in `sb3_runs/`. It needs torch and SB3."""

import io
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

OUT = Path(__file__).parent / "sb3_runs"
OUT.mkdir(exist_ok=True)


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "device": "cpu"}  # An algorithm adds to these.


def save(model, name, *members):
    model.save(saved := io.BytesIO(), exclude=["lr_schedule", "clip_range", "exploration_schedule"])
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(OUT / f"{name}.zip", "w", 8) as new:
        for member in {"data", "policy.pth", *members} & set(old.namelist()):
            new.writestr(member, old.read(member))


def unbounded(task):
    env = gym.make(task)
    space = Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, np.float32, space)


def in_parts():
    def split(obs):
        return {"speed": obs[2:], "angle": obs[:2]}

    space = Dict(speed=Box(-8, 8, (1,)), angle=Box(-1, 1, (2,)))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), split, space)


class Halfway(BaseCallback):
    """Saves as EvalCallback and CheckpointCallback do."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def _on_step(self):
        if self.num_timesteps == 100:
            save(self.model, f"{self.name}_halfway")
            self.model.get_vec_normalize_env().save(OUT / f"{self.name}_halfway.pkl")
        return True


# Pairs of runs that differ only in their seed.
RUNS = {
    "plain": lambda seed: VecNormalize(make_vec_env("Pendulum-v1", 2, seed)),
    "dict": lambda seed: VecNormalize(make_vec_env(in_parts, 2, seed)),
    "stacked": lambda seed: VecFrameStack(VecNormalize(make_vec_env("Pendulum-v1", 2, seed)), 2),
}
for kind, build in RUNS.items():
    for seed in (0, 1):
        name, policy = f"{kind}_{seed}", "MultiInputPolicy" if kind == "dict" else "MlpPolicy"
        model = PPO(policy, build(seed), seed=seed, n_steps=64, **small())
        save(model.learn(256, Halfway(name) if kind == "plain" else None), name)
        model.get_vec_normalize_env().save(OUT / f"{name}.pkl")

# Off-policy agents whose spaces and types do not show whether they were normalised.
for algorithm, task in [
    (SAC, "MountainCarContinuous-v0"),
    (TD3, "Hopper-v5"),
    (DQN, "CartPole-v1"),
]:
    for kind in ("raw", "normalized"):
        env = make_vec_env(unbounded, seed=0, env_kwargs={"task": task})
        env = VecNormalize(env) if kind == "normalized" else env
        model = algorithm(
            "MlpPolicy", env, seed=0, buffer_size=512, learning_starts=250, **small()
        ).learn(350)
        save(
            model,
            f"{algorithm.__name__.lower()}_{kind}",
            "actor.optimizer.pth",
            "policy.optimizer.pth",
        )


class Grid(gym.Env):
    def __init__(self, shape):
        self.observation_space = Box(0, 255, shape, np.uint8, seed=0)
        self.action_space = Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        self.shown = [self.observation_space.sample()]
        return self.shown[-1], {}

    def step(self, action):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], 0.0, False, False, {}


# Images that reach the agent as a cube.
for frames, shape in [(1, (3, 3, 3)), (4, (4, 4, 1))]:
    grid = Grid(shape)
    env = VecFrameStack(make_vec_env(lambda grid=grid: grid), frames)
    model = PPO("MlpPolicy", env, seed=0, **small())
    with torch.no_grad():
        model.policy.action_net.weight *= 100
    save(model, f"cube_{frames}")
    obs, actions = model.env.reset(), []
    for _ in range(6):
        actions.append(model.predict(obs, deterministic=True)[0])
        obs = model.env.step(actions[-1])[0]
    np.savez_compressed(OUT / f"cube_{frames}.npz", obs=grid.shown[:6], action=np.vstack(actions))
