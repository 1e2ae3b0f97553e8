"""Write the small SBX agents in `sbx/`, with SBX's own answers beside them. It needs sbx-rl."""

import base64
import io
import json
import types
import zipfile
from pathlib import Path

import cloudpickle
import flax.linen as nn
import gymnasium as gym
import numpy as np
import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

OUT = Path(__file__).parent / "sbx"
OUT.mkdir(exist_ok=True)


class WithoutCode(cloudpickle.Pickler):
    """SBX pickles the bytecode of JAX's functions, which is most of a small file."""

    def reducer_override(self, obj):
        reduced = super().reducer_override(obj)
        by_value = isinstance(obj, types.FunctionType) and reduced is not NotImplemented
        names_a_path = type(obj).__name__ == "PjitInfo"
        return (str, ("left out",)) if by_value or names_a_path else reduced


def without_code(data, policy):
    with_code = ("schedule", "clip_range", "kwargs", "actor", "qf", "vf", "ent_coef_state")
    data = {name: value for name, value in data.items() if not name.endswith(with_code)}
    WithoutCode(pickled := io.BytesIO()).dump(policy)
    return data | {"policy": {":serialized:": base64.b64encode(pickled.getvalue()).decode()}}


def unbounded():
    env = gym.make("MountainCarContinuous-v0")
    return gym.wrappers.TransformObservation(env, np.float32, gym.spaces.Box(-np.inf, np.inf, (2,)))


# name: algorithm, task, the policy's options
AGENTS = {
    "crossq": (sbx.CrossQ, "Pendulum-v1", {"net_arch": [2]}),
    "dqn": (sbx.DQN, "CartPole-v1", {"net_arch": [7, 5]}),
    "ppo": (sbx.PPO, "Pendulum-v1", {"net_arch": [7, 5]}),
    "sac": (sbx.SAC, "Pendulum-v1", {"net_arch": [7, 5], "activation_fn": nn.elu}),
    "td3": (sbx.TD3, "Pendulum-v1", {"net_arch": [7, 5], "activation_fn": nn.gelu}),
    "tqc_normalized": (sbx.TQC, unbounded, {"net_arch": [7, 5]}),
}

for name, (algorithm, task, options) in AGENTS.items():
    env = make_vec_env(task, seed=0)
    env = VecNormalize(env) if "normalized" in name else env
    model = algorithm("MlpPolicy", env, seed=1, policy_kwargs=options)
    model.learn(300 * (name not in ("dqn", "ppo")))
    model.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(OUT / f"{name}.zip", "w", 8) as new:
        new.writestr("data", json.dumps(without_code(json.loads(old.read("data")), model.policy)))
    obs = np.random.default_rng(0).normal(0, 1.5, (64, *env.observation_space.shape)).astype("f4")
    np.savez_compressed(
        OUT / f"{name}.npz", obs=obs, action=model.predict(obs, deterministic=True)[0]
    )
