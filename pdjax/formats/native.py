"""pdjax's own file: safetensors arrays, with a JSON description in the metadata."""

import dataclasses
import json
import typing
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from pdjax.core.config import hashable
from pdjax.errors import InputError, require_choice
from pdjax.formats.files import PathLike, replacing
from pdjax.policy.encoders import Encoders
from pdjax.policy.heads import Bounding, Head, Kind
from pdjax.policy.multi_task import MultiTaskPolicy
from pdjax.policy.networks import ACTIVATIONS, CNN, MLP, FeedForward, Norm, Spread
from pdjax.policy.normalizer import Normalizer
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import GATES, Recurrent
from pdjax.policy.spaces import Box, Discrete, Group, Image, Space
from pdjax.policy.task import Task
from pdjax.policy.team import Team
from pdjax.policy.view import Sensors, View

FORMAT_VERSION = 2  # Only teams need it. Other files say 1, so that more releases read them.
Saved = Policy | MultiTaskPolicy | Team
METADATA_KEY = "pdjax"
_KEPT, _ENTRY_BYTES = "_kept", 100  # The header takes about this much for each array.
_NETWORKS = {"mlp": MLP, "cnn": CNN, "encoders": Encoders}


def save(policy: Saved, path: PathLike) -> None:
    """Write `policy` atomically: a failure leaves an existing file as it was."""
    data = file_bytes(policy)
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def file_bytes(policy: Saved) -> bytes:
    if isinstance(policy, MultiTaskPolicy):
        description = {"tasks": [[name, _describe(own)] for name, own in policy.own.items()]}
        tasks = {str(index): _tree(own) for index, own in enumerate(policy.own.values())}
        tree = {"shared": policy.shared, "tasks": tasks}
    elif isinstance(policy, Team):
        description, tree = _team_parts(policy)
    elif isinstance(policy, Policy):
        description, tree = _describe(policy), _tree(policy)
    else:
        raise InputError(
            f"save takes a Policy, such as result.policy, or a Team, not {type(policy).__name__}."
        )
    arrays = {name: np.array(x, np.float32, order="C") for name, x in _named(tree).items()}
    _require_finite(arrays)
    if isinstance(policy, Policy) and policy.is_pruned and "conv_0" not in policy.params:
        arrays = _packed(arrays)
    versioned = {"version": FORMAT_VERSION if isinstance(policy, Team) else 1, **description}
    text = json.dumps(versioned, default=np.generic.item, allow_nan=False)
    return safetensors.numpy.save(arrays, {METADATA_KEY: text})


def _team_parts(team: Team) -> tuple[dict[str, Any], dict[str, Any]]:
    description: dict[str, Any] = {"team": [[name, _describe(x)] for name, x in team.items()]}
    tree = {"team": {str(index): _tree(policy) for index, policy in enumerate(team.values())}}
    if team.worker is not None:
        description["worker"], tree["worker"] = _describe(team.worker), _tree(team.worker)
    return description, tree


def _describe(policy: Policy) -> dict[str, Any]:
    module = getattr(policy.network, "module", None)
    kind = next((name for name, cls in _NETWORKS.items() if type(module) is cls), None)
    if kind is None:
        part = (
            f"Flax module {type(module).__name__}" if module else "wrapped function or ONNX graph"
        )
        raise InputError(
            f"This policy's network is a {part}, which cannot be saved. "
            "Distil it into a built-in network and save that."
        )
    description = {
        "observation_space": describe_space(policy.observation_space),
        "network": {"type": kind} | {name: getattr(module, name) for name in _fields(kind)},
        "head": vars(policy.head) | {"space": describe_space(policy.action_space)},
        "task": policy.task and dataclasses.asdict(policy.task),
        "view": vars(policy.view),
        "sensors": vars(policy.sensors),
    }
    if isinstance(policy.network, Recurrent):
        description["memory"] = {"cell": policy.network.cell, "units": policy.network.units}
    return description


def _packed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where it is smaller, a kernel becomes its weights and one bit for each of its places."""
    packed = dict(arrays)
    for name, array in arrays.items():
        saved = 4 * np.sum(array == 0) - array.size / 8 - _ENTRY_BYTES
        if name.endswith("/kernel") and saved > 0:
            packed[name], packed[name + _KEPT] = array[array != 0], np.packbits(array != 0, axis=0)
    return packed


def _unpacked(arrays: dict[str, np.ndarray], sizes: list[int]) -> dict[str, np.ndarray]:
    """`sizes` are the counts of inputs of the dense layers."""
    for index, size in enumerate(sizes):
        name = f"params/layer_{index}/kernel"
        if (bits := arrays.pop(name + _KEPT, None)) is not None:
            kept = np.unpackbits(bits, axis=0)[:size].astype(bool)
            weights, arrays[name] = arrays[name], np.zeros(kept.shape, np.float32)
            arrays[name][kept] = weights
    return arrays


def read(path: Path) -> Saved:
    with safetensors.safe_open(path, "numpy") as file:
        text = (file.metadata() or {}).get(METADATA_KEY)
        if text is None:
            raise InputError("it holds tensors, but pdjax did not save it. Use pdjax.save.")
        description = json.loads(text)
        if description["version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(needs_upgrade(description["version"], FORMAT_VERSION))
        arrays = file.get_tensors()
    if "team" in description:
        members = {
            str(name): _checked(described, _under(f"team/{index}/", arrays))
            for index, (name, described) in enumerate(description["team"])
        }
        worker = description.get("worker")
        return Team(members, worker and _checked(worker, _under("worker/", arrays)))
    if "tasks" not in description:
        return _checked(description, arrays)
    own = {
        str(name): _assemble(described, _under(f"tasks/{index}/", arrays))
        for index, (name, described) in enumerate(description["tasks"])
    }
    student = MultiTaskPolicy(_nested(_under("shared/", arrays)), own)
    for name in student.tasks:
        check_arrays(student.for_task(name))
    return student


def _checked(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Policy:
    policy = _assemble(description, arrays)
    check_arrays(policy)
    return policy


def _under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}


def _nested(arrays: dict[str, np.ndarray]) -> Any:
    return traverse_util.unflatten_dict({k: jnp.asarray(x) for k, x in arrays.items()}, sep="/")


def _assemble(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Policy:
    module, space = (
        _read_network(description["network"]),
        read_space(description["observation_space"]),
    )
    view = View.of(space, **description.get("view", vars(View())))
    tree = _nested(_unpacked(arrays, [view.space(space).size * view.history, *module.hidden]))
    policy = Policy(
        params=tree["params"],
        normalizer=Normalizer(**tree["normalizer"]) if "normalizer" in tree else None,
        network=_with_memory(module, description.get("memory")),
        head=_read_head(description["head"]),
        observation_space=space,
        task=read_task(description["task"]),
        view=view,
        sensors=Sensors(**{k: hashable(x) for k, x in description.get("sensors", {}).items()}),
    )
    policy.sensors.check(policy.seen_space.size)
    return policy


def needs_upgrade(found: object, known: int) -> str:
    return f"it has format version {found}, and this pdjax reads version {known}. Upgrade pdjax."


def check_arrays(policy: Policy) -> None:
    """Refuse a built-in network whose arrays are not finite, or not as its description says."""
    network, size = policy.network, policy.seen_space.size
    assert isinstance(network, FeedForward | Recurrent)

    def variables_and_outputs(inputs: jax.Array) -> tuple[Any, jax.Array]:
        params = network.init(jax.random.key(0), inputs.shape[1])
        return {"params": params}, network.apply(params, inputs, network.initial_memory((1,)))[0]

    inputs = jax.ShapeDtypeStruct((1, size * policy.view.history), np.float32)
    variables, outputs = jax.eval_shape(variables_and_outputs, inputs)
    wanted = {k: x.shape for k, x in traverse_util.flatten_dict(variables, sep="/").items()}
    if policy.normalizer is not None:
        allowed = (), (size,), (policy.view.history, size)
        for name, field in policy.normalizer._asdict().items():
            wanted[f"normalizer/{name}"] = (
                np.shape(field) if np.shape(field) in allowed else (size,)
            )
    arrays = _named(_tree(policy))
    _require_finite(arrays)
    found = {name: array.shape for name, array in arrays.items()}
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            raise InputError(f"{name} has shape {found.get(name)} in place of {wanted.get(name)}.")
    if outputs.shape[-1] != policy.head.input_size:
        raise InputError(
            f"its {outputs.shape[-1]} outputs do not fit {policy.action_space} actions."
        )


def _tree(policy: Policy) -> dict[str, Any]:
    normalizer = policy.normalizer._asdict() if policy.normalizer is not None else {}
    return {"params": policy.params, "normalizer": normalizer}


def _named(tree: dict[str, Any]) -> dict[str, Any]:
    return dict(traverse_util.flatten_dict(tree, sep="/"))


def _require_finite(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise InputError(f"{name} holds NaN or infinity. Use a policy from before it diverged.")


def describe_space(space: Space) -> dict[str, Any]:
    if isinstance(space, Group):
        return {"type": "group", "parts": [[k, describe_space(part)] for k, part in space.parts]}
    if isinstance(space, Discrete):
        return {"type": "discrete", **vars(space)}
    low, high = ([x if np.isfinite(x) else None for x in b] for b in (space.low, space.high))
    kind = "image" if isinstance(space, Image) else "box"
    return {"type": kind, "shape": space.shape, "low": low, "high": high}


def read_space(described: dict[str, Any]) -> Space:
    require_choice("space", described["type"], ("box", "discrete", "group", "image"))
    if described["type"] == "group":
        return Group.of({key: read_space(part) for key, part in described["parts"]})
    if described["type"] == "discrete":
        count = described["count"]
        count = tuple(map(int, count)) if isinstance(count, list) else int(count)
        return Discrete(count, int(described["start"]))
    low, high = (
        tuple(unbounded if x is None else float(x) for x in described[name])
        for name, unbounded in (("low", -np.inf), ("high", np.inf))
    )
    box = (Image if described["type"] == "image" else Box)(
        tuple(map(int, described["shape"])), low, high
    )
    if not {len(low), len(high)} <= {1, box.size}:
        raise InputError(f"its bounds do not have the shape {box.shape}.")
    return box


def read_task(described: dict[str, Any] | None) -> Task | None:
    if described is None:
        return None
    wrappers = tuple(map(str, described["wrappers"]))
    return Task.of(str(described["id"]), Task(**described).kwargs, wrappers)


def _fields(kind: str) -> list[str]:
    return [f.name for f in dataclasses.fields(_NETWORKS[kind]) if f.name not in ("name", "parent")]


def _read_network(described: dict[str, Any]) -> MLP:
    require_choice("network", described["type"], _NETWORKS)
    require_choice("activation", described["activation"], ACTIVATIONS)
    require_choice("spread", described["spread"] or "layer", typing.get_args(Spread))
    require_choice("norm", described["norm"] or "layer", typing.get_args(Norm))
    names = described.keys() & _fields(described["type"])  # Any other keeps its default.
    fields = {name: hashable(described[name]) for name in names}
    return _NETWORKS[described["type"]](**fields)


def _with_memory(module: MLP, described: dict[str, Any] | None) -> FeedForward | Recurrent:
    if described is None:
        return FeedForward(module)
    require_choice("memory", described["cell"], GATES)
    return Recurrent(module, described["cell"], int(described["units"]))


def _read_head(described: dict[str, Any]) -> Head:
    require_choice("head", described["kind"], typing.get_args(Kind))
    require_choice("bounding", described["bounding"], typing.get_args(Bounding))
    fields: dict[str, Any] = described | {"space": read_space(described["space"])}
    return Head(**fields)
