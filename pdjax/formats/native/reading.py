"""Reading pdjax's own file, with every field of its description checked before it is used."""

import math
import typing
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util

from pdjax.core.config import hashable
from pdjax.errors import InputError, require_between, require_choice, require_count
from pdjax.formats.checks import check_arrays
from pdjax.formats.descriptions import (
    METADATA_KEY,
    read_action_space,
    read_pairs,
    read_space,
    read_task,
    read_text,
    require_version,
)
from pdjax.formats.limits import MAX_SPACE_SIZE, read_json, require_within
from pdjax.formats.native.graphs import GRAPH, read_graph
from pdjax.formats.native.writing import (
    FORMAT_VERSION,
    KEPT,
    MAX_PACKED,
    NETWORKS,
    Saved,
    network_fields,
)
from pdjax.policy.encoders import Encoders
from pdjax.policy.heads import Bounding, Head, Kind
from pdjax.policy.multi_task import TASK_INPUT, MultiTaskPolicy
from pdjax.policy.networks import ACTIVATIONS, CNN, MLP, FeedForward, LogStd, Network, Norm
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.reading import Reading
from pdjax.policy.recurrent import GATES, Recurrent
from pdjax.policy.team import Team
from pdjax.policy.view import Sensors, View

MAX_LAYERS, MAX_MAP_SIZE = 10_000, 2**28
Tree = dict[str, Any]


def read(path: Path) -> Saved:
    with safetensors.safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            raise InputError("it holds tensors, but pdjax did not save it. Use pdjax.save.")
        description = read_json(text)
        require_version(description["version"], FORMAT_VERSION)
        _check_layer_count(description)
        require_within("arrays", len(file.keys()), 10 * MAX_LAYERS)
        arrays = file.get_tensors()
    _check_types(arrays)
    tree = traverse_util.unflatten_dict(arrays, sep="/")
    if "team" in description:
        members = _listed(description["team"], tree["team"])
        worker = None
        if "worker" in description or "worker" in tree:
            worker = _checked(_assemble(description["worker"], tree["worker"]))
        return Team({name: _checked(policy) for name, policy in members.items()}, worker)
    if "tasks" not in description:
        return _checked(_assemble(description, tree))
    student = MultiTaskPolicy(
        jax.device_put(tree["shared"]), _listed(description["tasks"], tree["tasks"])
    )
    for name in student.tasks:
        check_arrays(student.for_task(name))
    return student


def _check_layer_count(description: Tree) -> None:
    listed = description.get("team") or description.get("tasks") or [("", description)]
    policies = [*(described for _, described in listed), description.get("worker")]
    networks = [described["network"] for described in policies if described]
    lists = (each.get(x, ()) for each in networks for x in ("hidden", "convolutions", "images"))
    require_within("layers", len(networks) + sum(map(len, lists)), MAX_LAYERS)


def _check_types(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        wanted = np.dtype(np.uint8 if name.endswith(KEPT) else np.float32)
        if array.dtype != wanted and not name.startswith(f"{GRAPH}/"):
            raise InputError(f"{name} holds {array.dtype} in place of {wanted}. Use pdjax.save.")
        # A task's policy is built from these before its shapes can be checked.
        if name.endswith(("/bias", TASK_INPUT)) and array.ndim != 1:
            raise InputError(f"{name} has shape {array.shape} in place of a vector's.")
    bits = 8 * sum(array.size for name, array in arrays.items() if name.endswith(KEPT))
    require_within("places in pruned kernels", bits, 8 * MAX_PACKED)


def _listed(pairs: list[Any], trees: Tree) -> dict[str, Policy]:
    if len(pairs) != len(trees):
        raise ValueError(f"it describes {len(pairs)} policies, but has arrays for {len(trees)}")
    return {
        str(name): _assemble(described, trees[str(index)])
        for index, (name, described) in enumerate(read_pairs(pairs).items())
    }


def _checked(policy: Policy) -> Policy:
    check_arrays(policy)
    return policy


def _assemble(description: Tree, tree: Tree) -> Policy:
    space = read_space(description["observation_space"])
    view = View.of(space, **description.get("view", vars(View())))
    inputs = view.space(space).size * view.history
    require_count("the number of its inputs", inputs, most=MAX_SPACE_SIZE)
    network: Network
    if description["network"]["type"] == GRAPH:
        network, tree["params"] = read_graph(description["network"], tree.pop(GRAPH, {}))
    else:
        module = _read_network(description["network"], inputs)
        _unpack(tree["params"], [inputs, *module.hidden])
        network = _with_memory(module, description.get("memory"))
    tree = jax.device_put(tree)
    policy = Policy(
        params=tree["params"],
        normalizer=Normalizer(**tree["normalizer"]) if "normalizer" in tree else None,
        network=network,
        head=_read_head(description["head"]),
        observation_space=space,
        task=read_task(description["task"]),
        view=view,
        sensors=Sensors(**{k: hashable(x) for k, x in description.get("sensors", {}).items()}),
        reading=_read_reading(description.get("reading")),
    )
    policy.sensors.check(policy.seen_space.size)
    return policy


def _read_reading(described: Tree | None) -> Reading:
    if described is None:
        return Reading()
    for bounding in (boundings := tuple(dict.fromkeys(described["boundings"]))):
        require_choice("bounding", bounding, typing.get_args(Bounding))
    return Reading(True, tuple(map(read_text, described["groups"])), boundings)


def _unpack(params: Tree, sizes: list[int]) -> None:
    """`sizes` are the counts of inputs of the dense layers."""
    for index, size in enumerate(sizes):
        layer = params.get(f"layer_{index}", {})
        if (bits := layer.pop("kernel" + KEPT, None)) is not None:
            kept = np.unpackbits(bits, axis=0)[:size].astype(bool)
            if layer["kernel"].shape != (kept.sum(),):
                raise ValueError(f"layer_{index} does not have a weight for each place it keeps")
            weights, layer["kernel"] = layer["kernel"], np.zeros(kept.shape, np.float32)
            layer["kernel"][kept] = weights


def _read_network(described: Tree, inputs: int) -> MLP:
    require_choice("network", described["type"], NETWORKS)
    require_choice("activation", described["activation"], ACTIVATIONS)
    names = described.keys() & network_fields(described["type"])  # Any other keeps its default.
    fields = {name: hashable(described[name]) for name in names}
    for name, choices in (("spread", LogStd), ("norm", Norm)):
        if described[name] is not None:
            require_choice(name, described[name], typing.get_args(choices))
    for name in names & {"use_bias", "pruned", "channels_first"}:
        require_count(name, fields[name], 0, 1)
    for name in names & {"hidden", "outputs", "image", "convolutions", "frames", "images"}:
        for count in jax.tree.leaves(fields[name], is_leaf=lambda x: x is None):
            require_count(f"each number in {name}", count, least=0 if name == "images" else 1)
    if fields.get("soft_limit") is not None:
        require_between("soft_limit", fields["soft_limit"], -1e38, 1e38)
    module = NETWORKS[described["type"]](**fields)
    _check_images(module, inputs)
    return module


def _check_images(module: MLP, inputs: int) -> None:
    """Unlike dense layers, convolutions can need far more memory than their weights take."""
    if isinstance(module, Encoders):
        pixels = sum(height * width * channels for _, height, width, channels, _ in module.images)
        if pixels * module.frames > inputs:
            raise ValueError("its images are larger than its observation")
    if isinstance(module, CNN):
        sides = module.image[1:] if module.channels_first else module.image[:-1]
        for channels, side, stride in module.convolutions:
            sides = (*sides[:-2], *((length - side) // stride + 1 for length in sides[-2:]))
            work = math.prod(sides) * max(channels, side * side)
            require_within("numbers in a convolution", work, MAX_MAP_SIZE)


def _with_memory(module: MLP, described: Tree | None) -> FeedForward | Recurrent:
    if described is None:
        return FeedForward(module)
    require_choice("memory", described["cell"], GATES)
    require_count("units", described["units"])
    require_count("skip", skip := described.get("skip", True), 0, 1)
    return Recurrent(module, described["cell"], int(described["units"]), bool(skip))


def _read_head(described: Tree) -> Head:
    require_choice("head", described["kind"], typing.get_args(Kind))
    require_choice("bounding", described["bounding"], typing.get_args(Bounding))
    if described.get("mean_limit") is not None:
        require_between("mean_limit", described["mean_limit"])
    fields: Tree = described | {"space": read_action_space(described["space"])}
    return Head(**fields)
