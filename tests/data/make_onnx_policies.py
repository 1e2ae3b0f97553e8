"""Write the small policies in `onnx/` with the exporters that people use.

Run it with the argument `torch` where torch, onnxscript, stable-baselines3, sb3-contrib and
rsl-rl-lib are installed, and with `tensorflow` where tensorflow and tf2onnx are.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

DATA = Path(__file__).parent
OUT = DATA / "onnx"


def remove_stack_traces(path):
    """torch's dynamo exporter records the paths of the machine that it ran on."""
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    path.write_bytes(model.SerializeToString())


def from_torch():
    import torch
    from rsl_rl.models import MLPModel
    from sb3_contrib import TRPO
    from stable_baselines3 import DQN, PPO, SAC
    from tensordict import TensorDict
    from torch import nn

    class Deterministic(nn.Module):
        """The wrapper that Stable-Baselines3's guide to exporting asks for."""

        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, obs):
            return self.policy(obs, deterministic=True)

    class ImageAndState(nn.Module):
        def __init__(self):
            super().__init__()
            self.eye = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3))
            self.head = nn.Sequential(nn.Linear(10, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 2))

        def forward(self, state, image):
            seen = self.eye(image).view(image.size(0), -1)
            return self.head(torch.cat([seen, state], 1)) * torch.tensor([3.0, 2.0])

    def agent(algorithm, name):
        return algorithm.load(DATA / "sb3" / name / "model.zip", device="cpu").policy

    def export(name, module, *examples, **options):
        torch.onnx.export(module.eval(), examples, OUT / f"{name}.onnx", **options)
        remove_stack_traces(OUT / f"{name}.onnx")

    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(False)  # dynamo cannot trace them.
    recipe = {"opset_version": 17, "input_names": ["input"], "dynamo": False}
    export("sb3_dqn", Deterministic(agent(DQN, "dqn")), torch.randn(1, 4), **recipe)
    export("sb3_trpo", Deterministic(agent(TRPO, "trpo")), torch.randn(1, 4), **recipe)
    sac, ppo = agent(SAC, "sac_normalized").actor, agent(PPO, "ppo_normalized")
    export("sb3_sac", Deterministic(sac), torch.randn(1, 3), **recipe)
    export("sb3_ppo_dynamo", Deterministic(ppo), torch.randn(1, 3), external_data=False)
    export(
        "torch_two_inputs",
        ImageAndState(),
        torch.randn(1, 2),
        torch.randn(1, 2, 6, 6),
        opset_version=13,
        input_names=["state", "image"],
        dynamic_axes={"state": {0: "batch"}, "image": {0: "batch"}},
        dynamo=False,
    )

    obs = TensorDict({"policy": 0.5 * torch.randn(64, 5) + 1}, [64])
    actor = MLPModel(obs, {"actor": ["policy"]}, "actor", 2, (16, 5), obs_normalization=True)
    actor.update_normalization(obs)
    module = actor.as_onnx()
    names = {"input_names": module.input_names, "output_names": module.output_names}
    export("rsl_rl", module, *module.get_dummy_inputs(), opset_version=18, **names)


def from_tensorflow():
    import tensorflow as tf
    import tf2onnx
    from tensorflow import keras

    def dense(width, activation=None):
        return keras.layers.Dense(width, activation, bias_initializer="random_normal")

    class FromBrax(keras.Model):
        """Shaped as in MuJoCo Playground's notebook: the last layer gives means and spreads."""

        def __init__(self):
            super().__init__()
            self.mlp = keras.Sequential([dense(7, "swish"), dense(5, "swish"), dense(4)])
            self.output_names = ["continuous_actions"]

        def call(self, obs):
            mean, std = np.random.default_rng(0).uniform(0.2, 1, (2, 5)).astype(np.float32)
            return tf.tanh(tf.split(self.mlp((obs - mean) / std), 2, axis=-1)[0])

    def export(name, model, shape, opset):
        model(tf.zeros((1, *shape[1:])))
        signature = [tf.TensorSpec(shape, tf.float32, "obs")]
        tf2onnx.convert.from_keras(model, signature, opset, output_path=str(OUT / f"{name}.onnx"))

    keras.utils.set_random_seed(0)
    export("playground", FromBrax(), (1, 5), 11)
    obs = keras.Input((4,))
    norm = keras.layers.LayerNormalization(
        beta_initializer="random_normal", gamma_initializer="he_normal"
    )
    chances = dense(2, "softmax")(norm(dense(7, "relu")(obs)))
    export("keras_softmax", keras.Model(obs, chances), (None, 4), 15)


OUT.mkdir(exist_ok=True)
{"torch": from_torch, "tensorflow": from_tensorflow}[sys.argv[1]]()
