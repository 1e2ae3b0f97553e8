"""rsl_rl's checkpoints, from the release that legged_gym uses on.

Before 4.0 one state dict holds the actor with its critic, or the student with its teacher. From
then on each has its own. Before 3.0 the normaliser is saved apart from them.
"""

import dataclasses
import math
import re

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.checkpoints.actor import (
    Actor,
    Checkpoint,
    Statistics,
    real_head,
    require_normalizer,
    take_moments,
)
from pdjax.formats.checkpoints.settings import Settings, advice
from pdjax.formats.torch import layers
from pdjax.formats.torch.layers import PASS_IT_LIVE, Activation, Chain, Layer, Linear, Weights
from pdjax.policy.heads import Head
from pdjax.policy.networks import TANH_LOG_STD_RANGE
from pdjax.policy.spaces import Box

NAME = "rsl_rl"
_PARTS = ("student_state_dict", "actor_state_dict", "model_state_dict")
_EPSILON, _STD_RANGE = 1e-2, (1e-6, 1e6)
_NOT_THE_ACTOR = re.compile(r"critic|teacher|memory_[ct]\.")
_LATER_NAMES = {
    r"(actor|student)\.": "mlp.",
    r"(actor|student)_obs_normalizer\.": "obs_normalizer.",
    r"memory_[as]\.": "rnn.",
    r"(log_std|std)$": r"distribution.\1_param",
}
_OWN_CLASSES = re.compile(r"(.*\W)?((ActorCritic|StudentTeacher)(Recurrent)?|(MLP|RNN)Model)")


def wrote(checkpoint: Checkpoint) -> bool:
    return any(map(checkpoint.names, _PARTS))


def are_its(settings: Settings) -> bool:
    return any(settings.part(role).values for role in ("actor", "student", "policy"))


def read(checkpoint: Checkpoint, settings: Settings, activation: str | None) -> Actor:
    part = next(filter(checkpoint.names, _PARTS))
    is_student = part == _PARTS[0] or "student.0.weight" in checkpoint.names(part)
    role, is_joint = "student" if is_student else "actor", part == _PARTS[-1]
    own = settings.part(*(("policy", role) if is_joint else (role, "policy")))
    weights = {
        _later_name(name): array
        for name, array in checkpoint.weights(part).items()
        if not _NOT_THE_ACTOR.match(name)
    }
    statistics = _take_statistics(checkpoint, weights)
    for name in ("obs_normalization", f"{role}_obs_normalization"):
        require_normalizer(own, name, statistics)
    if is_joint and own.get(f"{role}_obs_normalization") is None:
        require_normalizer(settings, "empirical_normalization", statistics)

    hidden: list[Layer] = [*layers.take_recurrences(weights, "rnn.rnn")]
    if "mlp.input_layer.weight" in weights:
        chain = Chain(
            hidden + _take_residual(weights), layers.take_linear(weights, "mlp.output_layer")
        )
    else:
        dense = layers.take_sequential(weights, "mlp", activation or own.activation("activation"))
        if not dense or not isinstance(output := dense.pop(), Linear):
            raise InputError(f"its {role} is not rsl_rl's MLP. {PASS_IT_LIVE}")
        stated = own.get(f"{role}_hidden_dims", own.get("hidden_dims"))
        if stated is not None and -1 not in stated:  # That stands for the count of inputs.
            own.require_same("the hidden layers", stated, layers.widths(dense))
        chain = Chain(hidden + dense, output)

    named = settings.part("obs_groups")
    groups = tuple(map(str, named.get(role, named.get("policy", ()))))
    actor = Actor(chain, real_head(chain), statistics, settings, groups=groups)
    actor = _with_distribution(actor, weights, own, is_joint)
    layers.require_all_taken(weights)
    if not _OWN_CLASSES.fullmatch(kind := str(own.get("class_name", "MLPModel"))):
        raise own.error(f"names the class {kind}, which may act in its own way", PASS_IT_LIVE)
    return _clipped(actor, settings.number("clip_actions", math.inf, least=0))


def _later_name(name: str) -> str:
    for earlier, later in _LATER_NAMES.items():
        name = re.sub("^" + earlier, later, name)
    return name


def _take_statistics(checkpoint: Checkpoint, weights: Weights) -> Statistics | None:
    for part in checkpoint.names():
        if part == "obs_norm_state_dict":
            weights |= {f"obs_normalizer.{k}": x for k, x in checkpoint.weights(part).items()}
        elif re.match(r"(actor_|policy_|student_)?(obs\w*_)?norm", part):
            raise InputError(f"its {part} is not a normaliser of rsl_rl's. {PASS_IT_LIVE}")
    moments = take_moments(weights, "obs_normalizer.", "_mean", "_std", "_var", "count")
    return None if moments is None else Statistics(moments[0], moments[1] + _EPSILON)


def _take_residual(weights: Weights) -> list[Layer]:
    """Its `ResidualMLP`, whose activation is always a ReLU."""
    found: list[Layer] = [layers.take_layer(weights, f"mlp.input_{x}") for x in ("norm", "layer")]
    for index in range(layers.MAX_LAYERS):
        if f"mlp.blocks.{index}.linear1.weight" not in weights:
            break
        block: list[Layer] = []
        for half in "12":
            names = (f"mlp.blocks.{index}.{x}{half}" for x in ("linear", "norm"))
            block += [*(layers.take_layer(weights, name) for name in names), Activation("relu")]
        found.append(layers.Residual(block))
    (scale,) = layers.take_vectors(weights, "mlp.output_norm", "weight")
    return [*found, layers.Norm(scale, None, 1e-6)]


def _with_distribution(actor: Actor, weights: Weights, own: Settings, is_joint: bool) -> Actor:
    chain, options = actor.chain, own.part("distribution_cfg")
    std = weights.pop("distribution.std_param", None)
    if (log_std := weights.pop("distribution.log_std_param", None)) is not None:
        std = np.exp(np.minimum(log_std, 80))
    kind = re.split(r"\W", str(options.get("class_name", "")))[-1].removesuffix("Distribution")
    if "distribution.range_scale" in weights:
        return _squashed(actor, weights, options)
    if std is not None and kind in ("", "Gaussian"):
        low, high = options.range("std_range", _STD_RANGE)
        chain = chain._replace(
            spread="constant", log_std=np.log(np.clip(std, max(low, 1e-6), high))
        )
    elif kind == "Beta":
        low, high = options.range("action_range", (-1, 1))
        space = Box.between(low, high, chain.output.halves()[0].bias.shape)
        chain = chain._replace(ending=(layers.BetaMean(),))
        head = Head(space, bounding="scale")
        return dataclasses.replace(actor, chain=chain, head=head, boundings=())
    elif kind == "HeteroscedasticGaussian" or own.get("state_dependent_std", is_joint):
        mean, noise = chain.output.halves()
        chain = chain._replace(output=mean)
        # A layer that gives the std itself, of either sign, has no counterpart here.
        if options.get("std_type", own.get("noise_std_type")) == "log":
            chain = chain._replace(spread="layer", log_std=noise)
    elif kind:
        raise own.error(f"names the distribution {kind}, which pdjax lacks", PASS_IT_LIVE)
    elif not own.values and not len(chain.output.bias) % 2:
        raise InputError(
            "it does not record whether its outputs are actions, means with their std, or a Beta "
            f"distribution's parameters. To name the run's agent.yaml, {advice()}."
        )
    return dataclasses.replace(actor, chain=chain, head=real_head(chain))


def _squashed(actor: Actor, weights: Weights, options: Settings) -> Actor:
    mean, noise = actor.chain.output.halves()
    chain = actor.chain._replace(output=mean)
    usual = math.exp(TANH_LOG_STD_RANGE[0]), math.exp(TANH_LOG_STD_RANGE[1])
    ranges = options.range("std_range", usual), options.range("log_std_range", TANH_LOG_STD_RANGE)
    if np.allclose(ranges, (usual, TANH_LOG_STD_RANGE)):
        chain = chain._replace(spread="tanh", log_std=noise)
    radius, center = (weights.pop(f"distribution.range_{x}") for x in ("scale", "offset"))
    space = Box.between(center - radius, center + radius, mean.bias.shape)
    head = dataclasses.replace(real_head(chain, bounding="tanh"), space=space)
    return dataclasses.replace(actor, chain=chain, head=head, boundings=())


def _clipped(actor: Actor, limit: float) -> Actor:
    """The wrappers of Isaac Lab and mjlab clip actions on their way to the task."""
    if actor.boundings:
        return dataclasses.replace(actor, head=real_head(actor.chain, limit))
    space = actor.head.space
    assert isinstance(space, Box)
    if np.max(np.abs(space.bounds)) > limit:
        raise actor.settings.error(f"clips actions that span {space} at {limit:g}", PASS_IT_LIVE)
    return actor
