"""The checkpoints of rl_games' PPO and SAC, read as its players act."""

import dataclasses
import itertools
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
from pdjax.formats.torch.layers import (
    PASS_IT_LIVE,
    Activation,
    Chain,
    JoinInputs,
    Layer,
    Linear,
    Weights,
)
from pdjax.policy.heads import Head
from pdjax.policy.networks import TANH_LOG_STD_RANGE
from pdjax.policy.spaces import Discrete

NAME = "rl_games"
_EPSILON, _LIMIT = 1e-5, 5.0
# The last two are the discriminator and the encoder that AMP and ASE train beside the policy.
_NOT_THE_ACTOR = re.compile(r"value|critic_|c_rnn\.|c_layer_norm\.|_disc_|_enc")
_OWN_NETWORKS = ("actor_critic", "soft_actor_critic", "amp")


def wrote(checkpoint: Checkpoint) -> bool:
    is_ppo = any(name.startswith("a2c_network.") for name in checkpoint.names("model"))
    return is_ppo or ("trunk.0.weight" in checkpoint.names("actor") and _is_sac(checkpoint))


def _is_sac(checkpoint: Checkpoint) -> bool:
    return "Q1.0.weight" in checkpoint.names("critic_target")


def are_its(settings: Settings) -> bool:
    return bool(_params(settings).part("network").values)


def _params(settings: Settings) -> Settings:
    """IsaacGymEnvs keeps them under `train`."""
    return (settings.part("train") if settings.get("train") else settings).part("params")


def read(checkpoint: Checkpoint, settings: Settings, activation: str | None) -> Actor:
    params, is_sac = _params(settings), _is_sac(checkpoint)
    network, config, wrapper = (params.part(x) for x in ("network", "config", "env"))
    saved = checkpoint.weights("actor" if is_sac else "model")
    weights = {name.removeprefix("a2c_network."): array for name, array in saved.items()}
    weights = {name: array for name, array in weights.items() if not _NOT_THE_ACTOR.match(name)}
    if checkpoint.names("running_mean_std"):  # From SAC, and from PPO in the early releases.
        apart = checkpoint.weights("running_mean_std")
        weights |= {f"running_mean_std.{name}": array for name, array in apart.items()}
    moments = take_moments(weights, "running_mean_std.", "running_mean", "running_var", "count")
    statistics = None
    if moments is not None:
        statistics = Statistics(moments[0], np.sqrt(moments[1] + _EPSILON), _LIMIT)
    require_normalizer(config, "normalize_input", statistics)
    if (kind := network.get("name", _OWN_NETWORKS[0])) not in _OWN_NETWORKS:
        raise network.error(f"names the network {kind}, which may act in its own way", PASS_IT_LIVE)

    activation = activation or network.part("mlp").activation("activation")
    dense = layers.take_sequential(weights, "trunk" if is_sac else "actor_mlp", activation)
    counts: list[int] = []
    if is_sac:
        if not isinstance(output := dense.pop(), Linear):
            raise InputError(f"its actor does not end in a linear layer. {PASS_IT_LIVE}")
    else:
        dense += [Activation(activation)] if dense and isinstance(dense[-1], Linear) else []
        output, counts = _take_output(weights)
    if any(name.startswith(("actor_cnn.", "actor_mlp.")) for name in weights):
        layers.require_all_taken(weights)
    network.require_same(
        "the hidden layers", network.part("mlp").get("units"), layers.widths(dense)
    )
    if network.values:
        has_cell = any(".weight_ih_l0" in name for name in weights)
        stated_cell = network.part("rnn").get("name") in ("gru", "lstm")
        network.require_same("whether it has an rnn", stated_cell, has_cell)
    inputs = None if statistics is None else len(statistics.mean)
    chain = Chain(_with_memory(weights, dense, output, inputs, network.part("rnn")), output)

    limit = wrapper.number("clip_observations", math.inf, least=0)
    groups = tuple(map(str, wrapper.part("obs_groups").get("obs", ())))
    actor = Actor(chain, real_head(chain), statistics, settings, (), limit, groups)
    if is_sac:
        actor = _squashed(actor, network)
    elif counts:
        space = Discrete(tuple(counts) if "a2c_network.logits.0.weight" in saved else counts[0])
        actor = dataclasses.replace(actor, head=Head(space, "logits"))
    else:
        actor = _scaled(actor, _with_gaussian(chain, weights, params), params)
    layers.require_all_taken(weights)
    return actor


def _take_output(weights: Weights) -> tuple[Linear, list[int]]:
    """The last layer, and for discrete actions the count of each choice."""
    if "mu.weight" in weights:
        return layers.take_linear(weights, "mu"), []
    listed = layers.take_sequential(weights, "logits", None)
    parts = [x for x in listed if isinstance(x, Linear)] or [layers.take_linear(weights, "logits")]
    kernels, biases = zip(*parts, strict=True)
    return Linear(np.hstack(kernels), np.hstack(biases)), layers.widths(parts)


def _with_memory(
    weights: Weights, dense: list[Layer], output: Linear, inputs: int | None, stated: Settings
) -> list[Layer]:
    """The shapes of the weights mostly show where the cell sits, and what joins it."""
    names = ("rnn", "a_rnn", "rnn.rnn", "a_rnn.rnn")
    cells: list[Layer] = [x for name in names for x in layers.take_recurrences(weights, name)]
    if not cells:
        return dense
    norms = (name for name in ("layer_norm", "a_layer_norm") if f"{name}.weight" in weights)
    cells += [layers.take_layer(weights, name) for name in norms]
    join: list[Layer] = [JoinInputs()]
    fitting = {}
    for is_first, joins_input, joins_output in itertools.product((False, True), repeat=3):
        if is_first and joins_input:  # It ignores that setting then.
            continue
        memory = join * joins_input + cells + join * joins_output
        hidden = memory + dense if is_first else dense + memory
        if _is_chain([*hidden, output], inputs):
            fitting[is_first or not dense, joins_input, joins_output] = hidden
    if stated.values:
        is_first = bool(stated.get("before_mlp"))
        joins = bool(stated.get("concat_input")) and not is_first, bool(stated.get("concat_output"))
        # Earlier releases ignore the second join, or both.
        keys = [(is_first or not dense, *x) for x in (joins, (joins[0], False), (False, False))]
        fitting = {key: fitting[key] for key in keys if key in fitting}
        if not fitting:
            raise stated.contradiction("puts its rnn where the checkpoint's weights do not fit")
    elif len(fitting) > 1:
        raise InputError(
            "it does not record whether its rnn comes before or after its MLP. To name the run's "
            f"YAML, {advice()}."
        )
    return next(iter(fitting.values()), cells + dense)


def _is_chain(chain: list[Layer], inputs: int | None) -> bool:
    try:
        return bool(list(layers.sizes(chain, inputs or layers.input_size(chain[0]))))
    except InputError:
        return False


def _with_gaussian(chain: Chain, weights: Weights, params: Settings) -> Chain:
    space = params.part("network").part("space").part("continuous")
    if (ending := space.activation("mu_activation")) not in (None, "identity"):
        chain = chain._replace(ending=(Activation(ending),))
    is_constant = "sigma" in weights
    log_std = weights.pop("sigma") if is_constant else layers.take_linear(weights, "sigma")
    # The other models make the std in their own ways, which do not change the action.
    is_log = params.part("model").get("name") in (None, "continuous_a2c_logstd", "continuous_amp")
    if not is_log or space.activation("sigma_activation") not in (None, "identity"):
        return chain
    return chain._replace(spread="constant" if is_constant else "layer", log_std=log_std)


def _scaled(actor: Actor, chain: Chain, params: Settings) -> Actor:
    """Unless told not to, a player stretches [-1, 1] over the bounds that its task declares."""
    if not params.values:
        return dataclasses.replace(
            actor, chain=chain, head=real_head(chain), boundings=("scale", "clip")
        )
    # Isaac Lab's wrapper declares these bounds in place of the task's, and clips to them.
    limit = params.part("env").number("clip_actions", math.inf, least=0)
    if params.part("config").get("clip_actions", True):
        if math.isinf(limit):
            head = real_head(chain, 1, "scale")
            return dataclasses.replace(actor, chain=chain, head=head, boundings=("scale",))
        chain = chain.times(limit)
    return dataclasses.replace(
        actor, chain=chain, head=real_head(chain, limit), boundings=("clip",)
    )


def _squashed(actor: Actor, network: Settings) -> Actor:
    mean, noise = actor.chain.output.halves()
    chain = actor.chain._replace(output=mean)
    if network.range("log_std_bounds", TANH_LOG_STD_RANGE) == TANH_LOG_STD_RANGE:
        chain = chain._replace(spread="tanh", log_std=noise)
    return dataclasses.replace(actor, chain=chain, head=real_head(chain, 1, "tanh"))
