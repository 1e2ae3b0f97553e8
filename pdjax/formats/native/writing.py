"""Writing pdjax's own file: safetensors arrays, with a JSON description in the metadata."""

import dataclasses
import json
from typing import Any

import numpy as np
import safetensors.numpy

from pdjax.errors import InputError
from pdjax.formats.checks import array_tree, by_name, require_finite
from pdjax.formats.descriptions import METADATA_KEY, describe_space, describe_task
from pdjax.formats.graph.policy import GraphNetwork
from pdjax.formats.native.graphs import describe_graph
from pdjax.policy.encoders import Encoders
from pdjax.policy.multi_task import MultiTaskPolicy
from pdjax.policy.networks import CNN, MLP
from pdjax.policy.policy import Policy
from pdjax.policy.recurrent import Recurrent
from pdjax.policy.team import Team

# A file says the oldest version that holds it, so that more releases read it.
FORMAT_VERSION = 3  # For graphs. Teams need 2.
Saved = Policy | MultiTaskPolicy | Team
NETWORKS = {"mlp": MLP, "cnn": CNN, "encoders": Encoders}
KEPT = "_kept"
MAX_PACKED = 2**27  # Bytes of the bits that mark weights. Unpacked, they take 32 times as much.
_ENTRY_BYTES = 100  # The header takes about this much for each array.


def file_bytes(policy: Saved) -> bytes:
    version, graph = 1, dict[str, np.ndarray]()
    if isinstance(policy, MultiTaskPolicy):
        description = {"tasks": [[name, _describe(own)] for name, own in policy.own.items()]}
        tasks = {str(index): array_tree(own) for index, own in enumerate(policy.own.values())}
        tree = {"shared": policy.shared, "tasks": tasks}
    elif isinstance(policy, Team):
        version, (description, tree) = 2, _team_parts(policy)
    elif isinstance(policy, Policy) and isinstance(policy.network, GraphNetwork):
        network, graph = describe_graph(policy.network, policy.params)
        version, description = 3, _describe(policy, network)
        tree = array_tree(policy.replace(params={}))
    elif isinstance(policy, Policy):
        description, tree = _describe(policy), array_tree(policy)
    else:
        raise InputError(
            f"save takes a Policy, such as result.policy, or a Team, not {type(policy).__name__}."
        )
    arrays = {name: np.array(x, np.float32, order="C") for name, x in by_name(tree).items()}
    require_finite(arrays)
    if isinstance(policy, Policy) and policy.is_pruned and "conv_0" not in policy.params:
        arrays = _packed(arrays)
    versioned = {"version": version, **description}
    text = json.dumps(versioned, default=np.generic.item, allow_nan=False)
    return safetensors.numpy.save(arrays | graph, {METADATA_KEY: text})


def _team_parts(team: Team) -> tuple[dict[str, Any], dict[str, Any]]:
    description: dict[str, Any] = {"team": [[name, _describe(x)] for name, x in team.items()]}
    tree = {"team": {str(index): array_tree(policy) for index, policy in enumerate(team.values())}}
    if team.worker is not None:
        description["worker"], tree["worker"] = _describe(team.worker), array_tree(team.worker)
    return description, tree


def _describe_module(policy: Policy) -> dict[str, Any]:
    module = getattr(policy.network, "module", None)
    kind = next((name for name, cls in NETWORKS.items() if type(module) is cls), None)
    if kind is None:
        part = f"Flax module {type(module).__name__}" if module else "wrapped function"
        part = "graph in a team" if isinstance(policy.network, GraphNetwork) else part
        raise InputError(
            f"This policy's network is a {part}, which cannot be saved. "
            "Distil it into a built-in network and save that."
        )
    return {"type": kind} | {name: getattr(module, name) for name in network_fields(kind)}


def _describe(policy: Policy, graph: dict[str, Any] | None = None) -> dict[str, Any]:
    description = {
        "observation_space": describe_space(policy.observation_space),
        "network": graph or _describe_module(policy),
        "head": vars(policy.head) | {"space": describe_space(policy.action_space)},
        "task": describe_task(policy.task),
        # Without terms that it lacks, more releases read it.
        "view": {name: x for name, x in vars(policy.view).items() if x != ()},
        "sensors": vars(policy.sensors),
    }
    if policy.reading.is_open:
        description["reading"] = {x: getattr(policy.reading, x) for x in ("groups", "boundings")}
    if isinstance(policy.network, Recurrent):
        description["memory"] = {x: getattr(policy.network, x) for x in ("cell", "units", "skip")}
    return description


def _packed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where it is smaller, a kernel becomes its weights and one bit for each of its places."""
    packed = dict(arrays)
    for name, array in arrays.items():
        saved = 4 * np.sum(array == 0) - array.size / 8 - _ENTRY_BYTES
        if name.endswith("/kernel") and saved > 0:
            packed[name], packed[name + KEPT] = array[array != 0], np.packbits(array != 0, axis=0)
    return packed if sum(x.size for k, x in packed.items() if KEPT in k) <= MAX_PACKED else arrays


def network_fields(kind: str) -> list[str]:
    return [f.name for f in dataclasses.fields(NETWORKS[kind]) if f.name not in ("name", "parent")]
