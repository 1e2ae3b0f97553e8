"""A Stable-Baselines3 actor's weights and settings, as a network and a head."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pdjax.errors import InputError
from pdjax.formats.activations import from_jax, from_torch
from pdjax.formats.sb3.archive import Agent
from pdjax.formats.sb3.inputs import Inputs, lay_out
from pdjax.formats.torch.layers import (
    Activation,
    Chain,
    Encoder,
    Images,
    Layer,
    Linear,
    Recurrence,
    take_recurrences,
)
from pdjax.policy.encoders import NATURE, Encoded, Encoders
from pdjax.policy.heads import Head
from pdjax.policy.networks import (
    ACTIVATIONS,
    LOG_STD,
    MLP,
    FeedForward,
    LogStd,
    Network,
    Params,
    dense_layers,
)
from pdjax.policy.spaces import Box, Discrete, Image

# Where each policy class keeps its layers, in the order they run.
_LAYERS = {
    "ActorCriticPolicy": ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
    "ARSLinearPolicy": ("action_net",),
    "ARSPolicy": ("action_net",),
    "DQNPolicy": ("q_net.q_net",),
    "QRDQNPolicy": ("quantile_net.quantile_net",),
    "RecurrentActorCriticPolicy": ("mlp_extractor.policy_net", "action_net"),
    "SACPolicy": ("actor.latent_pi", "actor.mu"),
    "TD3Policy": ("actor.mu",),
    "TQCPolicy": ("actor.latent_pi", "actor.mu"),
}
_EXTRACTORS = [
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("CombinedExtractor", "FlattenExtractor", "NatureCNN")
]
_WRAP_IT = "Load the model in Python, and pass it as the teacher."
# From a chain of layers and the count of its inputs.
AsNetwork = Callable[[Chain, int], tuple[Network, Params]]


def convert(
    agent: Agent, frames: int, as_network: AsNetwork
) -> tuple[Network, Params, Head, Inputs]:
    policy_class, options = _policy_class(agent), agent.policy_options()
    extractor = options.get("features_extractor_class")
    if extractor and extractor.name not in _EXTRACTORS:
        raise InputError(f"it has its own features extractor. {_WRAP_IT}")

    unused = dict(agent.weights)
    layers = [_take_layer(unused, name) for name in _layer_names(unused, _LAYERS[policy_class])]
    encoders = _take_encoders(unused, agent)
    spaces = agent.observed_spaces()
    pixels = agent.pixels() if options.get("normalize_images", True) else set()
    inputs = lay_out(spaces, agent.pixels() | encoders.keys(), pixels, frames)
    if cells := take_recurrences(unused, "lstm_actor"):
        images, kernel = _reordered(inputs, encoders, cells[0].from_input.kernel)
        cells[0] = cells[0]._replace(from_input=cells[0].from_input._replace(kernel=kernel))
    else:
        images, layers[0]["kernel"] = _reordered(inputs, encoders, layers[0]["kernel"])
    if "MultiBinary" in agent.value("action_space").name:  # A Bernoulli logit y is the pair (0, y).
        layers[-1] = {
            name: np.stack([np.zeros_like(x), x], -1).reshape(*x.shape[:-1], -1)
            for name, x in layers[-1].items()
        }
    params: dict[str, Any] = {f"layer_{index}": layer for index, layer in enumerate(layers)}
    for index, encoder in enumerate(encoders.values()):
        params |= {f"image_{index}_{name}": layer for name, layer in encoder.items()}
    last_kernel = layers[-1]["kernel"]
    log_std_kind, noise = _take_log_std(unused, options, last_kernel.shape)
    if log_std_kind:
        params[LOG_STD] = noise
    if unused:
        raise InputError(f"its actor has parts beyond an MLP, such as {min(unused)}. {_WRAP_IT}")
    if not all(np.isfinite(x).all() for x in agent.weights.values()):
        raise InputError(
            "its weights hold NaN or infinity. Use a checkpoint from before it diverged."
        )
    module: Any = functools.partial(Encoders, images=images, frames=frames) if images else MLP
    network = module(
        hidden=tuple(layer["kernel"].shape[1] for layer in layers[:-1]),
        outputs=last_kernel.shape[1],
        activation=_activation(agent, "tanh" if "ActorCritic" in policy_class else "relu"),
        use_bias="bias" in layers[0],
        spread=log_std_kind,
    )
    head = _head(agent, policy_class, options, network)
    if not cells:
        return FeedForward(network), jax.device_put(params), head, inputs
    size = frames * inputs.space.size
    return *as_network(_with_cells(network, params, cells, size), size), head, inputs


def _with_cells(module: MLP, params: Params, cells: list[Recurrence], size: int) -> Chain:
    """RecurrentPPO's LSTM lies between the features and the dense layers."""
    *dense, output = (Linear(**params[name]) for name in dense_layers(params))
    hidden: list[Layer] = [*cells, *(x for y in dense for x in (y, Activation(module.activation)))]
    if isinstance(module, Encoders):
        (images, rest), encoders = module.places(size), []
        for index, places in enumerate(images):
            found = [params[f"image_{index}_conv_{depth}"] for depth in range(len(NATURE))]
            convolutions = [
                (layer["kernel"].transpose(3, 2, 0, 1), layer["bias"], stride)
                for layer, (_, _, stride) in zip(found, NATURE, strict=True)
            ]
            last = Linear(**params[f"image_{index}_dense"])
            encoders.append(Encoder(np.moveaxis(places, -1, 0), convolutions, last))
        hidden.insert(0, Images(encoders, rest))
    return Chain(hidden, output, (), module.spread, params.get(LOG_STD))


def _policy_class(agent: Agent) -> str:
    """The class for vectors that the agent's is, or that it only adds an extractor to."""
    qualified = agent.policy_class()
    package, *modules, name = qualified.split(".")
    if name in ("CnnPolicy", "MultiInputPolicy") and modules:
        name = f"{modules[0].upper()}Policy"
    name = name.replace("Cnn", "").replace("MultiInput", "")
    if package not in ("stable_baselines3", "sb3_contrib") or name not in _LAYERS:
        found = "a custom class" if package == "cloudpickle" else qualified
        raise InputError(f"its policy is {found}; pdjax reads {', '.join(_LAYERS)}. {_WRAP_IT}")
    return str(name)


def _take_encoders(weights: dict[str, np.ndarray], agent: Agent) -> dict[str | None, Params]:
    """The layers of each NatureCNN, in the order of the agent's parts."""
    if any(name.startswith("pi_features_extractor.") for name in weights):  # The same, twice.
        for name in [name for name in weights if name.startswith("features_extractor.")]:
            del weights[name]
    encoders = {}
    for key in agent.observed():
        ending = "features_extractor." + ("" if key is None else f"extractors.{key}.")
        first = next((name for name in weights if name.endswith(ending + "cnn.0.weight")), None)
        if first is None:
            continue
        prefix, layers = first.removesuffix("cnn.0.weight"), {}
        for depth in range(len(NATURE)):
            kernel, bias = (weights.pop(f"{prefix}cnn.{2 * depth}.{x}") for x in ("weight", "bias"))
            layers[f"conv_{depth}"] = {"kernel": kernel.transpose(2, 3, 1, 0), "bias": bias}
        dense = _take_layer(weights, f"{prefix}linear.0")
        maps = dense["kernel"].reshape(NATURE[-1][0], -1, len(dense["bias"]))  # Channels first.
        dense["kernel"] = maps.swapaxes(0, 1).reshape(dense["kernel"].shape)
        encoders[key] = layers | {"dense": dense}
    return encoders


def _reordered(
    inputs: Inputs, encoders: dict[str | None, Params], kernel: np.ndarray
) -> tuple[tuple[Encoded, ...], np.ndarray]:
    """The encoded images, and the first `kernel` for their features followed by the flat rest."""
    images, ranks = [], []
    for key, space, _, places in inputs.parts:
        if key in encoders:
            if not isinstance(space, Image):
                raise InputError(f"its CNN reads images of three equal sides. {_WRAP_IT}")
            height, width, channels = space.shape
            images.append(
                (int(places.min()), height, width, channels, len(encoders[key]["dense"]["bias"]))
            )
        ranks.append(np.full(images[-1][-1], -1) if key in encoders else places.ravel())
    order = np.argsort(np.hstack(ranks), kind="stable")
    if len(order) != len(kernel):
        raise InputError(f"its first layer has {len(kernel)} inputs in place of {len(order)}.")
    return tuple(images), kernel[order]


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


def _take_log_std(
    weights: dict[str, np.ndarray], options: dict[str, Any], last_shape: tuple[int, ...]
) -> tuple[LogStd | None, Params]:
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


def _activation(agent: Agent, default: str) -> str:
    if (name := agent.activation()) is None:
        return default
    found = None
    if name.startswith("torch.nn."):
        found = from_torch(name.rpartition(".")[2])
    elif name.startswith("jax.nn."):
        found = from_jax(name.removeprefix("jax.nn."))
    if found is None:
        raise InputError(
            f"its activation is {name}; pdjax has {', '.join(ACTIVATIONS)}. {_WRAP_IT}"
        )
    return found


def _head(agent: Agent, policy_class: str, options: dict[str, Any], network: MLP) -> Head:
    space = agent.action_space()
    if isinstance(space, Discrete):
        if "ActorCritic" in policy_class:
            return Head(space, "logits")
        epsilon = agent.array("exploration_rate")
        quantiles = network.outputs // space.size
        return Head(space, "q_values", quantiles=quantiles, epsilon=float(epsilon))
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
