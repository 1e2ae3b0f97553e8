"""From what `torch.save` wrote to a policy: which library it was, and the actor that it holds."""

import dataclasses
import math
from pathlib import Path
from types import ModuleType

import numpy as np

from pdjax.errors import InputError, for_interface, option
from pdjax.formats.archives import MAX_MEMBER_BYTES
from pdjax.formats.checkpoints import rl_games, rsl_rl, settings, skrl
from pdjax.formats.checkpoints.actor import Actor, Checkpoint, Statistics, real_head
from pdjax.formats.checkpoints.network import as_network
from pdjax.formats.checks import check_arrays
from pdjax.formats.files import read_input
from pdjax.formats.torch import layers
from pdjax.formats.torch.state_dict import TorchFile, is_mapping, records_in
from pdjax.policy.heads import Bounding
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.reading import Reading
from pdjax.policy.spaces import Box

_LIBRARIES = (rsl_rl, rl_games, skrl)
_LARGEST = float(np.finfo(np.float32).max)


def read(
    path: Path, activation: str | None, choice: settings.Choice, bounding: Bounding | None
) -> Policy:
    library, actor = read_actor(path, activation, choice)
    if any(isinstance(x, layers.Activation) and x.name is None for x in actor.chain.layers):
        stated = for_interface(
            'Load it with activation="elu", or whichever it was trained with',
            "Pass --activation elu, or whichever it was trained with (--teacher-activation in a "
            "command that trains a policy, where --activation is the new policy's)",
        )
        raise InputError(
            f"{library} does not record the activation, and no settings beside it name one. "
            f"{stated}; or to name the run's YAML, {settings.advice()}."
        )
    if bounding is None and actor.needs_bounding:
        raise InputError(
            "it does not record what the model does after its last layer. If that is a tanh, "
            f"stretched over the task's bounds, load it with {option('bounding', 'tanh')}. If its "
            f"outputs are the actions, use {option('bounding', 'clip')}."
        )
    if bounding is not None and actor.boundings:
        limit = math.inf if bounding == "clip" else 1
        head = real_head(actor.chain, limit, bounding)
        actor = dataclasses.replace(actor, head=head, boundings=(bounding,))
    return _as_policy(actor)


def read_actor(path: Path, activation: str | None, choice: settings.Choice) -> tuple[str, Actor]:
    """With the name of the library. An activation that nothing states is left as None."""
    checkpoint = Checkpoint(_opened(path))
    library = _library_of(checkpoint)
    with np.errstate(all="ignore"):  # What is not finite is refused below.
        actor = library.read(checkpoint, settings.find(path, choice, library.are_its), activation)
    chain = actor.chain
    list(layers.sizes(chain.layers, actor.inputs))
    noise = chain.log_std.kernel if isinstance(chain.log_std, layers.Linear) else chain.log_std
    if noise is not None and noise.shape not in (
        chain.output.kernel.shape,
        chain.output.bias.shape,
    ):
        raise InputError(f"its std does not fit its actions. {layers.PASS_IT_LIVE}")
    if actor.statistics is not None and len(actor.statistics.mean) != actor.inputs:
        raise InputError(
            f"its normaliser has {len(actor.statistics.mean)} inputs, but its network has "
            f"{actor.inputs}. {layers.PASS_IT_LIVE}"
        )
    return library.NAME, actor


def _opened(path: Path) -> TorchFile:
    return TorchFile.of(read_input(path, MAX_MEMBER_BYTES))


def array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Of the tensors in its dicts, other than an optimiser's."""
    return {name: x for name, x in _opened(path).shapes().items() if "optimizer" not in name}


def _library_of(checkpoint: Checkpoint) -> ModuleType:
    for library in _LIBRARIES:
        if library.wrote(checkpoint):
            return library
    for record in records_in(checkpoint.file.saved):
        if isinstance(record.state, dict) and "_modules" in record.state:
            name = f" ({record.name})" if record.name else ""
            live = for_interface("pdjax.distill(module, env)", "--teacher file.py:name")
            raise InputError(
                f"it holds a whole pickled module{name}, which only running its code could "
                "rebuild. If you trust the file, open it with torch.load(path, weights_only=False) "
                f"and pass the live module, as in {live}; or export it to ONNX."
            )
    names = checkpoint.names()
    if any(name.startswith(("mlp_extractor.", "actor.latent_pi.", "q_net.")) for name in names):
        raise InputError(
            "it holds only the weights of a Stable-Baselines3 agent. Pass the zip that "
            "model.save() wrote."
        )
    held = f"{', '.join(names[:5])}{' and more' * (len(names) > 5)}"
    if not is_mapping(checkpoint.file.saved) or not names:
        held = "no named weights"
    raise InputError(
        f"torch wrote it, and it holds {held}. That is not a whole checkpoint of rsl_rl, rl_games "
        "or one skrl agent, and weights alone do not say how they are used. " + layers.PASS_IT_LIVE
    )


def _as_policy(actor: Actor) -> Policy:
    normalizer, shift = _normalizer(actor)
    network, params = as_network(actor.chain, actor.inputs, shift)
    reading = Reading(True, actor.groups, actor.boundings)
    policy = Policy(params, normalizer, network, actor.head, Box((actor.inputs,)), reading=reading)
    check_arrays(policy)
    return policy


def _normalizer(actor: Actor) -> tuple[Normalizer | None, np.ndarray | None]:
    """And what the network must add to its result.

    Clipping raw inputs is clipping normalised ones off centre. A `Normalizer` clips about zero, so
    it moves them there, and the network moves them back.
    """
    edge, statistics = actor.observation_limit, actor.statistics
    if statistics is None and math.isinf(edge):
        return None, None
    mean, std, limit = statistics or Statistics(np.zeros(actor.inputs), np.ones(actor.inputs))
    if not np.all(np.isfinite(mean) & np.isfinite(std) & (std > 1 / _LARGEST)):
        raise InputError("its normaliser holds NaN or infinity. Use an earlier checkpoint.")
    low, high = (np.clip((x - mean) / std, -limit, limit) for x in (-edge, edge))
    if np.all(low == -limit) and np.all(high == limit):
        return Normalizer.from_float64(mean, std, min(limit, _LARGEST)), None
    middle = (low + high) / 2
    found = Normalizer.from_float64(mean + middle * std, std, (high - low) / 2)
    return found, middle.astype(np.float32)
