"""An agent of SBX, the JAX port of Stable-Baselines3, which pickles its policy into `data`."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.sb3.archive import Agent
from pdjax.formats.torch import pickles

# For each network: the policy of Stable-Baselines3 that acts alike, the name there of its hidden
# layers, and those of the layers after them.
_NETWORKS = {
    "sbx.common.policies.SquashedGaussianActor": (
        "SACPolicy",
        "actor.latent_pi",
        ["actor.mu", "actor.log_std"],
    ),
    "sbx.dqn.policies.QNetwork": ("DQNPolicy", "q_net.q_net", []),
    "sbx.ppo.policies.Actor": ("ActorCriticPolicy", "mlp_extractor.policy_net", ["action_net"]),
    "sbx.td3.policies.Actor": ("TD3Policy", "actor.mu", []),
}


@dataclasses.dataclass(frozen=True)
class SbxAgent(Agent):
    """With its weights and settings as Stable-Baselines3 would have them."""

    @classmethod
    def of(cls, agent: Agent) -> Self:
        converted = cls(agent.path, agent.data, {})
        network, state = converted._network_and_state()
        if network.name not in _NETWORKS or network.state.get("features_extractor"):
            raise InputError(
                f"it is an SBX agent whose network is {network.name}, and pdjax reads the plain "
                "MLPs of its DDPG, DQN, PPO, SAC, TD3 and TQC. Wrap its actor with "
                "pdjax.from_function."
            )
        _, hidden, last = _NETWORKS[network.name]
        params = pickles.to_dict(state["params"]["params"])
        count = sum(name.startswith("Dense_") for name in params)
        for index, name in enumerate([f"{hidden}.{i}" for i in range(count - len(last))] + last):
            layer = params[f"Dense_{index}"]
            converted.weights[f"{name}.weight"] = _array(layer["kernel"]).T
            converted.weights[f"{name}.bias"] = _array(layer["bias"])
        if "log_std" in params:
            converted.weights["log_std"] = _array(params["log_std"])
        return converted

    def _network_and_state(self) -> tuple[pickles.Record, dict[str, Any]]:
        policy = self.value("policy").state
        name = "actor" if "actor" in policy else "qf"
        return policy[name], policy[f"{name}_state"].state

    def policy_class(self) -> str:
        return f"stable_baselines3.{_NETWORKS[self._network_and_state()[0].name][0]}"

    def policy_options(self) -> dict[str, Any]:
        return {"normalize_images": False}

    def activation(self) -> str:
        """A jitted function, or one with its own derivative, has its name in its state."""
        function = self._network_and_state()[0].state["activation_fn"]
        state = function.state if isinstance(function.state, dict) else {}
        name = str(state.get("function_name") or state.get("__name__") or function.name)
        return "jax.nn." + name.removeprefix("jax._src.nn.functions.")

    def gradient_squares(self) -> list[np.ndarray]:
        for adam in _records(self._network_and_state()[1]["opt_state"], "ScaleByAdamState"):
            first = adam.args[2]["params"]["Dense_0"]
            return [_array(first["kernel"]).T, _array(first["bias"])]
        return []


def _records(value: Any, name: str, depth: int = 6) -> Iterator[pickles.Record]:
    if isinstance(value, pickles.Record) and value.name.endswith(name):
        yield value
    elif isinstance(value, pickles.Record | tuple) and depth:
        for part in value.args if isinstance(value, pickles.Record) else value:
            yield from _records(part, name, depth - 1)


def _array(value: pickles.Record) -> np.ndarray:
    """JAX pickles an array as NumPy's constructor, with its arguments and state."""
    if value.name.endswith("._reconstruct_array"):
        constructor, arguments, state = value.args[:3]
        value = constructor(*arguments)
        value.state = state
    return pickles.to_array(value).astype(np.float32)
