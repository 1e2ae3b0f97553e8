"""Write Stable-Baselines3 agents of images, dicts and stacked frames in `sb3_stacks/`.

Beside each are episodes that it played through SB3's own wrappers. It needs torch, SB3 and
sb3-contrib.
"""

import io
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

OUT = Path(__file__).parent / "sb3_stacks"
VECTOR, CAMERA = Box(-1, 5, (2, 3)), Box(0, 255, (36, 44, 2), np.uint8)
OFF = {"buffer_size": 64, "learning_starts": 100}


class Recorder(gym.Env):
    """Episodes of four steps. It keeps each observation that is acted on."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_space.seed(0)
        self.shown = []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._show(), {}

    def step(self, action):
        self.time += 1
        obs = self._show() if self.time < 4 else self.shown[-1]
        return obs, 0.0, False, self.time == 4, {}

    def _show(self):
        def coarse(x):  # So that it compresses.
            return x // 128 * 200 if x.dtype == np.uint8 else x

        obs = self.observation_space.sample()
        self.shown.append(
            {k: coarse(x) for k, x in obs.items()} if isinstance(obs, dict) else coarse(obs)
        )
        return self.shown[-1]


def normalized(env, **options):
    return VecNormalize(env, clip_obs=1.5, **options)


# name: algorithm, policy, observations, wrappers, the policy's options
AGENTS = {
    "cnn_stack_2": (
        PPO,
        "CnnPolicy",
        CAMERA,
        lambda env: VecFrameStack(env, 2),
        {"features_extractor_kwargs": {"features_dim": 6}},
    ),
    "multi_input_stack_1": (
        PPO,
        "MultiInputPolicy",
        Dict([("z", VECTOR), ("eye", CAMERA), ("door", Discrete(3)), ("a", Box(-9, 9, (2,)))]),
        lambda env: normalized(env, norm_obs_keys=["z"]),
        {"features_extractor_kwargs": {"cnn_output_dim": 6}},
    ),
    "dict_stack_2": (
        DQN,
        "MultiInputPolicy",
        Dict({"z": VECTOR, "a": Box(-9, 9, (2,))}),
        lambda env: VecFrameStack(env, 2),
        {},
    ),
    "lstm_stack_1": (RecurrentPPO, "MlpLstmPolicy", VECTOR, normalized, {"lstm_hidden_size": 4}),
    "two_lstms_stack_2": (
        RecurrentPPO,
        "MultiInputLstmPolicy",
        Dict([("z", VECTOR), ("eye", CAMERA), ("a", Box(-9, 9, (2,)))]),
        lambda env: VecFrameStack(normalized(env, norm_obs_keys=["z"]), 2),
        {
            "lstm_hidden_size": 4,
            "n_lstm_layers": 2,
            "enable_critic_lstm": False,
            "features_extractor_kwargs": {"cnn_output_dim": 6},
        },
    ),
    "normalized_stack_3": (
        PPO,
        "MlpPolicy",
        VECTOR,
        lambda env: VecFrameStack(normalized(env), 3),
        {},
    ),
    "normalizing_stack_3": (
        PPO,
        "MlpPolicy",
        VECTOR,
        lambda env: normalized(VecFrameStack(env, 3)),
        {},
    ),
}

for name, (algorithm, kind, space, wrap, options) in AGENTS.items():
    folder = OUT / name
    folder.mkdir(parents=True, exist_ok=True)
    recorder = Recorder(space, Discrete(5) if algorithm is DQN else Box(-9, 9, (2,)))
    env = wrap(DummyVecEnv([lambda recorder=recorder: recorder]))
    settings = OFF if algorithm is DQN else {"n_steps": 64}
    options = {"net_arch": [7], **options}
    model = algorithm(kind, env, policy_kwargs=options, device="cpu", seed=0, **settings)
    model.train = lambda *args, **kwargs: None  # An optimiser's state would triple the file.
    model.learn(64)
    with torch.no_grad():  # Few values, so that the file compresses.
        for key, weight in model.policy.named_parameters():
            signs = torch.randint_like(weight, -1, 2) * ("target" not in key)
            weight.copy_(signs * 1.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else signs / 8)
    model.save(
        saved := io.BytesIO(),
        exclude=["lr_schedule", "clip_range", "exploration_schedule", "train"],
    )
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(folder / "model.zip", "w", 8) as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))
    if (statistics := model.get_vec_normalize_env()) is not None:
        statistics.training = False
        statistics.save(folder / "vecnormalize.pkl")

    recorder.shown, actions = [], []
    obs, state, starts = env.reset(), None, None
    for _ in range(12):
        action, state = model.predict(obs, state, starts, deterministic=True)
        actions.append(action)
        obs, _, starts, _ = env.step(action)
    shown = recorder.shown[:12]
    parts = {k: [x[k] for x in shown] for k in space} if isinstance(space, Dict) else {"obs": shown}
    np.savez_compressed(folder / "reference.npz", action=np.concatenate(actions), **parts)
