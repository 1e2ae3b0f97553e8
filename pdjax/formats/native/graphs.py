"""An imported graph in pdjax's own file: its nodes in the description, its constants as arrays."""

import math
import typing
from typing import Any

import numpy as np

from pdjax.errors import require_choice, require_count
from pdjax.formats.descriptions import describe_space, read_action_space, read_space, read_text
from pdjax.formats.graph.operators import OPERATORS
from pdjax.formats.graph.policy import GraphNetwork
from pdjax.formats.graph.program import MAX_NODES, MAX_STATIC_SIZE, Input, Node, Program, State
from pdjax.formats.graph.weights import joined, separate
from pdjax.formats.limits import MAX_PARTS, checked_shape, require_within
from pdjax.policy.heads import Bounding
from pdjax.policy.networks import Params
from pdjax.policy.spaces import Discrete

GRAPH = "graph"  # As the type of a network, and as the start of its arrays' names.
_TYPES = ("bool", "float32", "int8", "int16", "int32", "uint8", "uint16")
Tree = dict[str, Any]


def describe_graph(network: GraphNetwork, params: Params) -> tuple[Tree, dict[str, np.ndarray]]:
    """Arrays go by their position in the list of constants, whose names can be any text."""
    program = joined(network.program, params)
    description = {
        "type": GRAPH,
        "inputs": [[*each[:3], each.dtype.name] for each in program.inputs],
        "states": [[*each[:2], each.dtype.name, each.next] for each in program.states],
        "keys": program.keys,
        "constants": list(program.constants),
        "nodes": [
            [*node[:3], {name: _plain(x) for name, x in node.attributes.items()}]
            for node in program.nodes
        ],
        "last": program.output,
        "output": network.output,
        "observation_space": describe_space(network.observation_space),
        "bounding": network.bounding,
        "choices": network.choices and describe_space(network.choices),
        "knows_spaces": network.knows_spaces,
    }
    arrays = enumerate(program.constants.values())
    return description, {f"{GRAPH}/{index}": np.array(x, order="C") for index, x in arrays}


def _plain(value: Any) -> Any:
    """JSON has neither types nor infinity."""
    if isinstance(value, np.dtype):
        return {"type": value.name}
    if isinstance(value, tuple):
        return [*map(_plain, value)]
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def read_graph(described: Tree, arrays: Tree) -> tuple[GraphNetwork, Params]:
    """It passes the same checks as a graph from any other file."""
    require_within("inputs", len(described["inputs"]) + len(described["states"]), MAX_PARTS)
    nodes = described["nodes"]
    require_within("nodes", sum(max(len(node[2]), 1) for node in nodes), 2 * MAX_NODES)
    require_within("inputs of nodes", sum(len(node[1]) for node in nodes), 10 * MAX_NODES)
    constants = {read_text(x): arrays[str(i)] for i, x in enumerate(described["constants"])}
    for array in constants.values():
        _read_type(array.dtype.name)
    parsed = Program(
        tuple(
            Input(read_text(name), checked_shape(batch), checked_shape(shape), _read_type(kind))
            for name, batch, shape, kind in described["inputs"]
        ),
        tuple(_read_node(*node) for node in nodes),
        constants,
        described["last"],
        tuple(
            State(name, checked_shape(shape), _read_type(kind), following)
            for name, shape, kind, following in described["states"]
        ),
        tuple(map(read_text, described["keys"])),
    )
    if len(parsed.keys) != len(parsed.inputs) and not described["knows_spaces"]:
        raise ValueError("it has not a key for each input")
    program, weights = separate(parsed.folded())
    if described["output"] not in program.reads:
        raise ValueError("its output is no value of its graph")
    if (bounding := described["bounding"]) is not None:
        require_choice("bounding", bounding, typing.get_args(Bounding))
    choices = described["choices"] and read_action_space(described["choices"])
    if not isinstance(choices, Discrete | None):
        raise ValueError("its choices are not discrete")
    require_count("knows_spaces", knows := described["knows_spaces"], 0, 1)
    space = read_space(described["observation_space"])
    return GraphNetwork(
        program, described["output"], space, bounding, choices, bool(knows)
    ), weights


def _read_type(name: Any) -> np.dtype[Any]:
    require_choice("type", name, _TYPES)
    return np.dtype(str(name))


def _read_node(operator: str, inputs: Any, outputs: Any, attributes: Tree) -> Node:
    require_choice("operator", operator, OPERATORS)
    values = {name: _read_value(x) for name, x in attributes.items()}
    return Node(operator, tuple(map(read_text, inputs)), tuple(map(read_text, outputs)), values)


def _read_value(value: Any, is_entry: bool = False) -> Any:
    if isinstance(value, dict):
        return _read_type(value["type"]) if "type" in value else float(value["float"])
    if isinstance(value, list):
        require_within(
            "entries in a node's attribute", len(value), 0 if is_entry else MAX_STATIC_SIZE
        )
        return tuple(_read_value(x, is_entry=True) for x in value)
    return value
