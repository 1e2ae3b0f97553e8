"""A Stable-Baselines3 actor's weights and settings, as a network and a head."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdjax.errors import InputError
from pdjax.formats.sb3_archive import Agent
from pdjax.policy.heads import Head
from pdjax.policy.networks import ACTIVATIONS, MLP, SPREAD, Params, Spread
from pdjax.policy.spaces import Box, Discrete

# Where each policy class keeps its layers, in the order they run.
_LAYERS = {
    "ActorCriticPolicy": ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
    "ARSLinearPolicy": ("action_net",),
    "ARSPolicy": ("action_net",),
    "DQNPolicy": ("q_net.q_net",),
    "QRDQNPolicy": ("quantile_net.quantile_net",),
    "SACPolicy": ("actor.latent_pi", "actor.mu"),
    "TD3Policy": ("actor.mu",),
    "TQCPolicy": ("actor.latent_pi", "actor.mu"),
}
_ACTIVATIONS = {name.replace("_", ""): name for name in ACTIVATIONS}
_WRAP_IT = "Rewrite its actor as a JAX function and wrap that with pdjax.from_function."


def convert(agent: Agent) -> tuple[MLP, Params, Head]:
    qualified = agent.value("policy_class").name
    package, policy_class = qualified.partition(".")[0], qualified.rpartition(".")[2]
    if package not in ("stable_baselines3", "sb3_contrib") or policy_class not in _LAYERS:
        name = "a custom class" if package == "cloudpickle" else qualified
        raise InputError(f"its policy is {name}; pdjax reads {', '.join(_LAYERS)}. {_WRAP_IT}")
    options = dict(agent.value("policy_kwargs") or {})
    extractor = options.get("features_extractor_class")
    if extractor and extractor.name != "stable_baselines3.common.torch_layers.FlattenExtractor":
        raise InputError(f"it has its own features extractor. {_WRAP_IT}")

    unused = dict(agent.weights)
    layers = [_take_layer(unused, name) for name in _layer_names(unused, _LAYERS[policy_class])]
    if "MultiBinary" in agent.value("action_space").name:  # A Bernoulli logit y is the pair (0, y).
        layers[-1] = {
            name: np.stack([np.zeros_like(x), x], -1).reshape(*x.shape[:-1], -1)
            for name, x in layers[-1].items()
        }
    params: dict[str, Any] = {f"layer_{index}": layer for index, layer in enumerate(layers)}
    last_kernel = layers[-1]["kernel"]
    spread, noise = _take_spread(unused, options, last_kernel.shape)
    if spread:
        params[SPREAD] = noise
    if unused:
        raise InputError(f"its actor has parts beyond an MLP, such as {min(unused)}. {_WRAP_IT}")
    if not all(np.isfinite(x).all() for x in agent.weights.values()):
        raise InputError(
            "its weights hold NaN or infinity. Use a checkpoint from before it diverged."
        )
    network = MLP(
        hidden=tuple(layer["kernel"].shape[1] for layer in layers[:-1]),
        outputs=last_kernel.shape[1],
        activation=_activation(options, "tanh" if policy_class == "ActorCriticPolicy" else "relu"),
        use_bias="bias" in layers[0],
        spread=spread,
    )
    return network, jax.tree.map(jnp.asarray, params), _head(agent, policy_class, options, network)


def _layer_names(weights: dict[str, np.ndarray], prefixes: tuple[str, ...]) -> list[str]:
    names = []
    for prefix in prefixes:
        matches = [re.fullmatch(rf"({re.escape(prefix)}(?:\.(\d+))?)\.weight", k) for k in weights]
        names += [m[1] for m in sorted(filter(None, matches), key=lambda m: int(m[2] or 0))]
    return names


def _take_layer(weights: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    layer = {"kernel": weights.pop(f"{name}.weight").T}
    if layer["kernel"].ndim != 2:
        raise InputError(f"its layer {name} is not a linear one. {_WRAP_IT}")
    if f"{name}.bias" in weights:
        layer["bias"] = weights.pop(f"{name}.bias")
    return layer


def _take_spread(
    weights: dict[str, np.ndarray], options: dict[str, Any], last_shape: tuple[int, ...]
) -> tuple[Spread | None, Params]:
    if "actor.log_std.weight" in weights:
        return "layer", _take_layer(weights, "actor.log_std")
    log_std = weights.pop("log_std", weights.pop("actor.log_std", None))
    if log_std is None:
        return None, None
    if log_std.ndim == 1:
        return "constant", log_std
    if options.get("use_expln"):
        log_std = np.where(log_std > 0, np.log1p(np.log1p(np.maximum(log_std, 0))), log_std)
    return "gsde", np.broadcast_to(log_std, last_shape)


def _activation(options: dict[str, Any], default: str) -> str:
    if "activation_fn" not in options:
        return default
    name = options["activation_fn"].name
    short = name.rpartition(".")[2].lower()
    if not name.startswith("torch.nn.") or short not in _ACTIVATIONS:
        raise InputError(
            f"its activation is {name}; pdjax has {', '.join(ACTIVATIONS)}. {_WRAP_IT}"
        )
    return _ACTIVATIONS[short]


def _head(agent: Agent, policy_class: str, options: dict[str, Any], network: MLP) -> Head:
    space = agent.space("action_space")
    if isinstance(space, Discrete):
        if policy_class == "ActorCriticPolicy":
            return Head(space, "logits")
        epsilon = agent.array("exploration_rate")
        quantiles = network.outputs // space.size
        return Head(space, "q_values", quantiles=quantiles, epsilon=float(epsilon or 0))
    assert isinstance(space, Box)
    if policy_class in ("SACPolicy", "TQCPolicy"):
        clamped = "actor.mu.0.weight" in agent.weights
        return Head(
            space, "gaussian", "tanh", float(options.get("clip_mean", 2)) if clamped else None
        )
    if not options.get("squash_output", policy_class in ("ARSPolicy", "TD3Policy")):
        return Head(space, "gaussian" if network.spread else "deterministic", "clip")
    if network.spread is None:
        return Head(space, "deterministic", "tanh")
    return Head(space, "gaussian", "tanh" if network.spread == "gsde" else "scale")
