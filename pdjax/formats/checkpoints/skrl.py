"""skrl's torch checkpoints, whose layers have the names that the user gave them."""

import dataclasses
import itertools
import re
from typing import Any

import numpy as np

from pdjax.errors import InputError
from pdjax.formats import activations
from pdjax.formats.checkpoints.actor import Actor, Checkpoint, Statistics, real_head, take_moments
from pdjax.formats.checkpoints.settings import Settings
from pdjax.formats.limits import require_within
from pdjax.formats.torch import layers
from pdjax.formats.torch.layers import PASS_IT_LIVE, Activation, Chain, Layer, Linear, Weights
from pdjax.policy.heads import Head
from pdjax.policy.networks import LOG_STD_RANGE
from pdjax.policy.spaces import Discrete

NAME = "skrl"
_ROLES = ("policy", "q_network")
_COMPANIONS = re.compile(r".*(optimizer|_preprocessor)|value|critic(_1)?|target_q_network")
_VALUE = re.compile(r"value|critic|(^|_)(v|vf|val)(_|\d*$)", re.I)
_LOG_STD = re.compile(r"log_?(std|sigma)", re.I)
# It leaves out an activation whose name is not among these.
_KNOWN = ("elu", "leaky_relu", "relu", "selu", "sigmoid", "softmax", "softplus", "softsign", "tanh")
_NUMBER = r"\d+\.?\d*"
_OUTPUT = re.compile(rf"(?:({_NUMBER})\*)?(?:(\w+)\()?(\w+)(?(2)\))(?:\*({_NUMBER}))?")


def wrote(checkpoint: Checkpoint) -> bool:
    others = any(map(_COMPANIONS.fullmatch, checkpoint.names()))
    return others and any(map(checkpoint.names, _ROLES))


def are_its(settings: Settings) -> bool:
    return bool(settings.part("models").part(*_ROLES).values)


def read(checkpoint: Checkpoint, settings: Settings, activation: str | None) -> Actor:
    role = next(filter(checkpoint.names, _ROLES))
    own, weights = settings.part("models").part(role), checkpoint.weights(role)
    if checkpoint.names(role) == checkpoint.names("value"):  # One model may serve as both.
        weights = _without_value(weights)
    log_std = _take_log_std(weights)
    found = _take_chain(weights, activation)
    layers.require_all_taken(weights)
    if not found or not isinstance(output := found.pop(), Linear):
        raise InputError(f"its {role} does not end in a linear layer. {PASS_IT_LIVE}")
    chain, is_described = Chain(found, output), bool(own.get("network") or own.get("hiddens"))
    if is_described:
        chain = _as_described(chain, own, activation)
    if isinstance(log_std, Linear):
        chain = chain._replace(spread="layer", log_std=log_std)
    elif log_std is not None:
        if own.get("clip_log_std", True):
            low, high = LOG_STD_RANGE
            log_std = np.clip(
                log_std, own.number("min_log_std", low), own.number("max_log_std", high)
            )
        chain = chain._replace(spread="constant", log_std=log_std)

    actor = Actor(chain, real_head(chain), None, settings)
    actor = dataclasses.replace(actor, statistics=_statistics(checkpoint, actor, own))
    # Only DDPG and TD3 have a policy with real actions and no std.
    is_real = log_std is not None or bool(checkpoint.names("target_policy"))
    if (not is_real and "Deterministic" not in str(own.get("class"))) or role == "q_network":
        if not own.get("unnormalized_log_prob", True):
            raise own.error("has a policy that gives probabilities, not logits", PASS_IT_LIVE)
        head = Head(Discrete(len(chain.output.bias)), "logits" if role == "policy" else "q_values")
        return dataclasses.replace(actor, head=head)
    if is_described:
        return actor
    # What a model's own code does to its last layer's outputs is in no file. A Gaussian's mean is
    # mostly left as it is, whereas DDPG and TD3 are written either way.
    return dataclasses.replace(actor, boundings=("clip", "tanh"), needs_bounding=log_std is None)


def _module(name: str) -> str:
    """The layer that an array belongs to, or the `Sequential` that holds it."""
    return re.sub(r"(\.\d+)?\.\w+$", "", name)


def _without_value(weights: Weights) -> Weights:
    kept = {k: x for k, x in weights.items() if not any(map(_VALUE.search, k.split(".")))}
    # Under any other name, a head is plain to see if it alone gives one number.
    last = {_module(k): x for k, x in kept.items() if x.ndim == 2 and not _LOG_STD.search(k)}
    single = [name for name, kernel in last.items() if len(kernel) == 1]
    if len(kept) == len(weights) and len(last) == 3 and len(single) == 1:
        return {name: array for name, array in kept.items() if _module(name) != single[0]}
    return kept


def _take_log_std(weights: Weights) -> np.ndarray | Linear | None:
    names = [name for name in weights if _LOG_STD.search(name)]
    if len(names) == 1 and not names[0].endswith(".weight"):
        return weights.pop(names[0]).ravel()
    return layers.take_linear(weights, names[0].rpartition(".")[0]) if names else None


def _take_chain(weights: Weights, activation: str | None) -> list[Layer]:
    """In the order that the model defines its layers, with the activation between linear ones."""
    modules = dict.fromkeys(_module(name) for name in weights if ".weight" in name)
    require_within("layers", len(modules), layers.MAX_LAYERS)
    chain: list[Layer] = []
    for name in modules:
        found: list[Layer] = [*layers.take_recurrences(weights, name)]
        found = found or layers.take_sequential(weights, name, activation)
        if all(isinstance(layer, Linear) for layer in found) and len(found) > 1:  # A ModuleList.
            found = [x for layer in found for x in (layer, Activation(activation))][:-1]
        if not found and isinstance(alone := layers.take_layer(weights, name), Linear):
            found = [alone]
        if not found or isinstance(found[-1], layers.Norm | layers.Affine):
            raise InputError(
                f"it does not record whether {name} comes before an activation. {PASS_IT_LIVE}"
            )
        chain += [Activation(activation)] if chain and isinstance(chain[-1], Linear) else []
        chain += found
        require_within("layers", len(chain), 2 * layers.MAX_LAYERS)
    return chain


def _as_described(chain: Chain, own: Settings, activation: str | None) -> Chain:
    """With the activations and the ending that skrl's model instantiator gave it."""
    blocks, output = _blocks_and_output(own)
    parts = _OUTPUT.fullmatch(output.replace(" ", "").replace("Shape.", ""))
    if parts is None or parts[3] not in ("ACTIONS", blocks[-1]["name"]):
        raise own.error(f"has the output {output!r}, which pdjax cannot follow", PASS_IT_LIVE)
    factor, last_activation = float(parts[1] or 1) * float(parts[4] or 1), parts[2]
    listed = [pair for block in blocks for pair in _listed_layers(block)]
    listed += [(None, "")] if parts[3] == "ACTIONS" else []  # It adds that layer itself.
    dense = [layer for layer in chain.layers if isinstance(layer, Linear)]
    others = [type(x).__name__ for x in chain.layers if not isinstance(x, Linear | Activation)]
    own.require_same("the other kinds of layer", [], others)
    found = layers.widths(dense)
    stated = [width for width, _ in listed[:-1]]
    if len(stated) != len(found) - 1 or None not in stated:
        own.require_same("the layers", stated, found[:-1])

    def bend(name: Any, given: str | None = None) -> list[Layer]:
        is_known = str(name).lower() in _KNOWN
        return [Activation(given or activations.named(name))] if is_known else []

    hidden: list[Layer] = []
    for layer, (_, name) in zip(dense[:-1], listed, strict=False):
        hidden += [layer, *bend(name, activation)]
    ending = *bend(listed[-1][1]), *bend(last_activation)
    return Chain(hidden, dense[-1], ending).times(factor)


def _blocks_and_output(own: Settings) -> tuple[list[dict[str, Any]], str]:
    blocks, output = own.get("network"), str(own.get("output", ""))
    if not blocks:  # As releases before 1.3 wrote them.
        block = {"name": "net", "input": own.get("input_shape", "STATES")}
        blocks = [
            block | {"layers": own.get("hiddens"), "activations": own.get("hidden_activation")}
        ]
        last = own.get("output_activation") or "none"
        output = f"{own.number('output_scale', 1)}*{last}(ACTIONS)"
    allowed = ["STATES", "OBSERVATIONS"]
    for block in blocks:
        if (read := str(block["input"]).removeprefix("Shape.")) not in allowed:
            fault = f"feeds {block['name']} with {read}, unlike a plain chain"
            raise own.error(fault, PASS_IT_LIVE)
        allowed = [block["name"]]
    return blocks, output


def _listed_layers(block: dict[str, Any]) -> list[tuple[int | None, str]]:
    """Each one's width and activation. One activation stands for all."""
    names = block.get("activations") or [""]
    names = [names] if isinstance(names, str) else names
    return list(zip(map(_width, block["layers"]), itertools.cycle(names)))


def _width(layer: Any) -> int | None:
    """None if it is given by a word, such as ACTIONS."""
    if isinstance(layer, dict):
        layer = layer.get("linear")
    if isinstance(layer, dict):
        layer = layer.get("out_features", layer.get("features"))
    layer = layer[0] if isinstance(layer, list) else layer
    return int(layer) if isinstance(layer, int | float) else None


def _statistics(checkpoint: Checkpoint, actor: Actor, own: Settings) -> Statistics | None:
    """From 2.0 on, a policy reads observations, and "state" means what its critic may read."""
    agent, names = actor.settings.part("agent"), ("observation_preprocessor", "state_preprocessor")
    saved = [name for name in names if checkpoint.names(name)]
    stated = names[names[0] not in agent.values]
    if names[0] in agent.values:
        reads_states = own.get("network") and own.get("network")[0]["input"] == "STATES"
        stated = names[bool(reads_states)]
        saved = [name for name in saved if name == stated]
    if not saved:
        agent.require_same(stated, agent.get(stated), None)
        return None
    weights = checkpoint.weights(saved[0])
    moments = take_moments(weights, "", "running_mean", "running_variance", "current_count")
    layers.require_all_taken(weights)
    assert moments is not None
    options = agent.part(f"{stated}_kwargs")
    std = np.sqrt(moments[1]) + options.number("epsilon", 1e-8, least=0)
    return Statistics(moments[0], std, options.number("clip_threshold", 5.0, least=0))
