"""brax's PPO and SAC checkpoint folders: orbax arrays, and the network's settings as JSON."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdjax.errors import InputError
from pdjax.formats.activations import from_jax
from pdjax.formats.checks import check_arrays
from pdjax.formats.files import read_input
from pdjax.formats.limits import read_json
from pdjax.policy.heads import Head
from pdjax.policy.networks import LOG_STD, MLP, FeedForward, LogStd, Params
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box, Group, Space

_DEFAULT_ACTIVATIONS = {"ppo_network_config.json": "swish", "sac_network_config.json": "relu"}
_SETTINGS = tuple(_DEFAULT_ACTIVATIONS)
_MARKER = "_METADATA"  # Of any orbax checkpoint.
_MAX_SETTINGS_BYTES, _MAX_ARRAY_BYTES = 2**20, 2**30
_WRAP_IT = "Wrap brax's inference function with pdjax.from_function."


def find(folder: Path) -> Path | None:
    """The checkpoint that is `folder`, or else its latest finished step."""
    if any((folder / name).is_file() for name in (_MARKER, *_SETTINGS)):
        return folder
    steps = [s for s in folder.iterdir() if s.name.isdecimal() and (s / _MARKER).is_file()]
    return max(steps, key=lambda s: (bool(_settings_file(s)), int(s.name)), default=None)


def read(folder: Path) -> Policy:
    file = _settings_file(folder)
    if file is None:
        raise InputError(
            f"it has no {' or '.join(_SETTINGS)}, so its activation and normaliser are unknown. "
            "Use a checkpoint that brax's PPO or SAC saved."
        )
    settings = read_json(read_input(file, _MAX_SETTINGS_BYTES).decode("utf-8-sig"))
    options = settings["network_factory_kwargs"]
    # Up to 0.13.0 brax leaves out the activation, having checked that it is the factory's default.
    if options.keys() & {"hidden_layer_sizes", "policy_hidden_layer_sizes"}:
        options = {"activation": _DEFAULT_ACTIVATIONS[file.name]} | options
    statistics, actor = _restore(folder)
    module, params = _network(actor["params"], options)
    mean, std, key = statistics["mean"], statistics["std"], options.get("policy_obs_key", "state")
    space: Space
    if isinstance(mean, dict):  # The policy reads one part of the observation.
        mean, std = mean[key], std[key]
        space = Group.of({key: Box(mean.shape)})
    else:
        space = Box(mean.shape)
    normalizer = None
    if settings["normalize_observations"]:
        normalizer = Normalizer.from_float64(
            mean.astype(float), std.astype(float), float(np.finfo(np.float32).max)
        )
    shape = (int(settings["action_size"]),)
    if module.spread == "softplus":
        head = Head(Box.between(-1, 1, shape), "gaussian", "tanh")
    else:  # brax does not bound these actions.
        head = Head(Box(shape), "gaussian" if module.spread else "deterministic")
    policy = Policy(jax.tree.map(jnp.asarray, params), normalizer, FeedForward(module), head, space)
    check_arrays(policy)
    return policy


def _settings_file(folder: Path) -> Path | None:
    return next((folder / name for name in _SETTINGS if (folder / name).is_file()), None)


def _restore(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    import orbax.checkpoint as ocp  # Slow to import.

    checkpointer, path = ocp.PyTreeCheckpointer(), folder.resolve()
    described = checkpointer.metadata(path).item_metadata.tree
    sizes = (math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(described))
    if sum(sizes) > _MAX_ARRAY_BYTES:
        raise InputError(f"its arrays are over the limit of {_MAX_ARRAY_BYTES:,} bytes.")
    # As NumPy, so that the devices that it was saved from need not exist.
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), described)
    statistics, actor, *_ = checkpointer.restore(path, restore_args=as_numpy)
    return statistics, actor


def _network(weights: dict[str, Any], options: dict[str, Any]) -> tuple[MLP, Params]:
    unused = dict(weights)
    trunk = dict(unused.pop("MLP_0")) if "Dense_0" in unused and "MLP_0" in unused else unused
    layers, norms = (_take_numbered(trunk, prefix) for prefix in ("hidden", "LayerNorm"))
    log_std_kind: LogStd | None
    if layers and trunk is unused:
        halves = {name: np.split(x, 2, axis=-1) for name, x in layers.pop().items()}
        last, noise = ({name: pair[i] for name, pair in halves.items()} for i in (0, 1))
        log_std_kind = "softplus"
    else:
        last = unused.pop("Dense_0", None)
        log_std_kind, noise = _take_std(unused, options)
    if trunk or unused or last is None:
        raise InputError(f"its policy is not a plain MLP, as with vision networks. {_WRAP_IT}")
    if (name := options.get("activation")) is None:
        raise InputError(
            f"its settings name no activation, as with a network factory of your own. {_WRAP_IT}"
        )
    if (activation := from_jax(name)) is None:
        raise InputError(f"its activation is {name}, which pdjax does not have. {_WRAP_IT}")
    limit = None if log_std_kind == "softplus" else options.get("mean_clip_scale")
    module = MLP(
        hidden=tuple(layer["kernel"].shape[1] for layer in layers),
        outputs=last["kernel"].shape[1],
        activation=activation,
        spread=log_std_kind,
        norm="layer" if norms else None,
        soft_limit=None if limit is None else float(limit),
    )
    params = {f"layer_{index}": layer for index, layer in enumerate([*layers, last])}
    params |= {f"norm_{index}": norm for index, norm in enumerate(norms)}
    return module, params | ({LOG_STD: noise} if log_std_kind else {})


def _take_numbered(weights: dict[str, Any], prefix: str) -> list[Params]:
    taken: list[Params] = []
    while (name := f"{prefix}_{len(taken)}") in weights:
        taken.append(weights.pop(name))
    return taken


def _take_std(weights: dict[str, Any], options: dict[str, Any]) -> tuple[LogStd | None, Params]:
    if "std_logparam" in weights:
        return "constant", weights.pop("std_logparam")["log_value"]
    if "std_param" in weights:
        return "constant", np.log(np.maximum(np.abs(weights.pop("std_param")["value"]), 1e-8))
    layer = weights.pop("Dense_1", None)
    # A layer that gives the std itself, of either sign, has no counterpart here.
    return ("layer", layer) if options.get("noise_std_type") == "log" else (None, None)
