"""Telling a graph's learned weights from its other constants, such as a normaliser's."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pdjax.errors import InputError
from pdjax.formats.graph.cells import STATES
from pdjax.formats.graph.program import MAX_TOTAL_SIZE, Node, Place, Program
from pdjax.formats.limits import require_within

Weights = dict[Place, np.ndarray]  # By place, since exporters store equal arrays only once.

_LAYERS = ("Conv", "Gemm", "MatMul", *STATES)
_LEARNED_POSITIONS = {
    **dict.fromkeys(_LAYERS, (0, 1, 2)),
    **dict.fromkeys(STATES, (1, 2, 3)),
    **dict.fromkeys(("BatchNormalization", "LayerNormalization", "RMSNormalization"), (1, 2)),
    "Gather": (0,),  # An embedding.
    "PRelu": (1,),
}


def separate(program: Program) -> tuple[Program, Weights]:
    """A folded program without its weights and biases, and those that its output needs."""
    uses = (x for node in program.nodes for x in node.inputs if x in program.constants)
    require_within(
        "numbers in its weights, at each use", sum(map(program.size, uses)), MAX_TOTAL_SIZE
    )
    learned, weights, constants = set(_learned_places(program)), {}, {}
    for index, node in enumerate(program.nodes):
        for position, name in enumerate(node.inputs):
            if (array := program.constants.get(name)) is None:
                continue
            is_weight = (index, position) in learned and array.dtype == np.float32
            # Infinity is a proper bound or mask.
            if np.isnan(array).any() or (is_weight and np.isinf(array).any()):
                raise InputError(
                    f"{name} holds NaN or infinity. Export a policy from before it diverged."
                )
            if is_weight:
                weights[index, position] = array
            else:
                constants[name] = array
    for name in (program.output, *(state.next for state in program.states)):
        if name in program.constants:
            constants[name] = program.constants[name]
    nodes = tuple(_cut_unused_units(program, weights))
    bare = dataclasses.replace(program, nodes=nodes, constants=constants)
    if any(cut is not node for cut, node in zip(nodes, program.nodes, strict=True)):
        bare = dataclasses.replace(
            bare, types={**bare.types, **joined(bare, weights).folded().types}
        )
    return bare, weights


def joined(program: Program, weights: Mapping[Place, Any]) -> Program:
    """The inverse of `separate`. A weight that was shared gets a name for each further place."""
    nodes, constants = list(program.nodes), dict(program.constants)
    for (index, position), array in sorted(weights.items()):
        inputs = list(nodes[index].inputs)
        while inputs[position] in constants:
            inputs[position] += f"#{index}"
        constants[inputs[position]] = np.asarray(array, np.float32)
        nodes[index] = nodes[index]._replace(inputs=tuple(inputs))
    return dataclasses.replace(program, nodes=tuple(nodes), constants=constants)


def _learned_places(program: Program) -> Iterator[Place]:
    """Beside the obvious: a layer's separate bias, and a norm that is spelt out between layers."""
    after_a_layer: set[str] = set()
    before_a_layer: set[str] = set()
    for node in program.nodes:
        if node.operator in _LAYERS or after_a_layer.intersection(node.inputs):
            after_a_layer.update(node.outputs)
    for node in reversed(program.nodes):
        if node.operator in _LAYERS or before_a_layer.intersection(node.outputs):
            before_a_layer.update(node.inputs)

    for index, node in enumerate(program.nodes):
        yield from ((index, i) for i in _LEARNED_POSITIONS.get(node.operator, ()))
        if node.operator in ("Add", "Mul"):
            hidden = node.outputs[0] in after_a_layer and node.outputs[0] in before_a_layer
            for position, name in enumerate(node.inputs):
                if name in program.constants and (
                    (hidden and program.constants[name].size > 1) or _biased_layer(program, node)
                ):
                    yield index, position


def _biased_layer(program: Program, node: Node) -> Node | None:
    """The layer without a bias of its own whose result `node` adds to."""
    sources = map(program.source, node.inputs if node.operator == "Add" else ())
    return next((s for s in sources if s.operator in _LAYERS and not any(s.inputs[2:])), None)


def _cut_unused_units(program: Program, weights: Weights) -> Iterator[Node]:
    """The nodes, where one that drops some of a dense layer's units cuts `weights` instead.

    brax's last layer gives means and spreads side by side, and the action needs only the means.
    """
    uses = collections.Counter([program.output, *(x for n in program.nodes for x in n.inputs)])
    uses.update(state.next for state in program.states)
    makers = {name: index for index, node in enumerate(program.nodes) for name in node.outputs}

    def unit_axes(name: str) -> dict[Place, int]:
        """Of the dense layer that gives `name` and nothing else; empty if there is none."""
        index = makers.get(name)
        if index is None or uses[name] > 1:
            return {}
        node = program.nodes[index]
        if node.operator == "Add" and (index, 1) in weights:
            layer = unit_axes(node.inputs[0])
            return layer and layer | {(index, 1): -1}
        places = [(index, i) for i, x in enumerate(node.inputs) if i and x]
        if node.operator not in ("Gemm", "MatMul") or not all(p in weights for p in places):
            return {}
        return dict(zip(places, (0 if node.attributes.get("transB") else -1, -1), strict=False))

    for node in program.nodes:
        used = tuple(name for name in node.outputs if name and uses[name])
        if node.operator in ("Slice", "Split") and len(used) == 1:
            axes, whole = unit_axes(node.inputs[0]), program.types[node.inputs[0]]
            if {weights[p].shape[axis:][:1] for p, axis in axes.items()} == {(whole.size,)}:
                units = node.run(jnp.asarray(np.arange(whole.size).reshape(whole.shape)))[used[0]]
                for place, axis in axes.items():
                    weights[place] = weights[place].take(np.ravel(units), axis)
                node = Node("Identity", node.inputs, used, {})
        yield node
