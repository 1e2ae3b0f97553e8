"""A graph as plain data: running it in JAX, and working out its constants beforehand."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.errors import InputError
from pdjax.formats.graph.cells import STATES
from pdjax.formats.graph.operators import OPERATORS, STATIC_INPUTS
from pdjax.formats.limits import MAX_RANK, require_within
from pdjax.policy.spaces import Shape

MAX_ARRAY_SIZE, MAX_TOTAL_SIZE = 2**26, 2**28  # In numbers, for one observation.
MAX_WORK = 2**35  # In products, for one observation.
MAX_NODES = 10_000
MAX_STATIC_SIZE, _MAX_WINDOW = 1024, 2**16
# Their work is not bounded by their sizes, so loading never does it.
_NEVER_FOLDED = ("AveragePool", "Conv", "Gemm", "MatMul", "MaxPool", *STATES)
RESHAPING = {"Cast", "Dropout", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}

Place = tuple[int, int]  # A node's index, and a position among its inputs.
Guard = tuple[str, bool]  # The condition of an If, and the truth that leads to a branch.


class MisfitError(InputError):
    """A node cannot be evaluated on inputs of these shapes."""


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]  # An optional input that is left out is "".
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    guards: tuple[Guard, ...] = ()  # Outermost first. Folding keeps only the branches taken.

    def run(self, *arguments: Any) -> dict[str, Any]:
        with jax.numpy_rank_promotion("allow"):  # As ONNX broadcasts.
            results = OPERATORS[self.operator](*arguments, **self.attributes)
        listed = results if isinstance(results, list | tuple) else [results]
        return dict(zip(self.outputs, listed, strict=False))


class Input(NamedTuple):
    name: str
    batch_shape: Shape  # `(1,)`, unless the file fixed another batch or has no batch axis.
    shape: Shape
    dtype: np.dtype[Any]


class State(NamedTuple):
    """A value that is zero at an episode's start, and then what `next` was at the step before."""

    name: str
    shape: Shape  # With any batch axis.
    dtype: np.dtype[Any]
    next: str


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Nodes in the order that they run. It hashes by identity."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, np.ndarray]
    output: str
    states: tuple[State, ...] = ()  # Memory holds them flat, one after another.
    keys: tuple[str, ...] = ()  # For each input, its part of a dict observation. They are sorted.
    types: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Once folded.

    @property
    def rows(self) -> int:
        return max(math.prod(each.batch_shape) for each in self.inputs)

    @property
    def memory_size(self) -> int:
        return sum(math.prod(state.shape) for state in self.states)

    @property
    def reads(self) -> set[str]:
        """The names of the values that it needs."""
        return needed_for([self.output, *(state.next for state in self.states)], self.nodes)[1]

    def with_constants(self, constants: Mapping[str, np.ndarray]) -> Self:
        reads = self.reads
        return dataclasses.replace(
            self, constants={k: x for k, x in constants.items() if k in reads}
        )

    def size(self, name: str) -> int:
        return int(self.types[name].size)

    def run(
        self, weights: Mapping[Place, Array], inputs: Sequence[Array], memory: Any, output: str
    ) -> tuple[Array, Any]:
        """The flat `output` and next memory for one observation, which fills a fixed batch."""
        values = {name: jnp.asarray(constant) for name, constant in self.constants.items()}
        for (name, batch_shape, shape, dtype), flat in zip(self.inputs, inputs, strict=True):
            values[name] = jnp.broadcast_to(flat.reshape(shape), batch_shape + shape).astype(dtype)
        for name, shape, dtype, _ in self.states:
            flat, memory = jnp.split(memory, [math.prod(shape)])
            values[name] = flat.reshape(shape).astype(dtype)
        for index, node in enumerate(self.nodes):
            arguments = (weights.get((index, i), values.get(x)) for i, x in enumerate(node.inputs))
            values |= node.run(*arguments)
        kept = [values[state.next].ravel().astype(jnp.float32) for state in self.states]
        return values[output].reshape(self.rows, -1)[0], jnp.concatenate(kept) if kept else ()

    def source(self, name: str) -> Node:
        """The node that gave a value its numbers, looking past mere changes of shape or type."""
        for node in reversed(self.nodes):
            if name in node.outputs:
                if node.operator not in RESHAPING or self.size(node.inputs[0]) != self.size(name):
                    return node
                name = node.inputs[0]
        return Node("", (), (name,), {})

    def folded(self) -> Self:
        """With every shape known and checked, and only the nodes that need the observation."""
        builder = Builder()
        for name, constant in self.constants.items():
            builder.add_constant(name, constant)
        for name, batch_shape, shape, dtype in self.inputs:
            builder.declare(name, batch_shape + shape, dtype)
        for name, shape, dtype, _ in self.states:
            builder.declare(name, shape, dtype)
        for node in self.nodes:
            if all(_holds(guard, builder.constants) for guard in node.guards):
                builder.add(node._replace(guards=()))
        for state in self.states:
            if (found := builder.types[state.next]).size != math.prod(state.shape):
                raise InputError(
                    f"{state.next}, of shape {found.shape}, cannot be the next {state.name}, of "
                    f"shape {state.shape}. Export it with a state that keeps its shape."
                )
        return dataclasses.replace(
            self, nodes=tuple(builder.nodes), constants=builder.constants, types=builder.types
        ).pruned()

    def pruned(self) -> Self:
        """With only what the output needs, at this step or a later one."""
        makers = {name: node for node in self.nodes for name in node.outputs}
        feeds = {state.name: state.next for state in self.states}
        _, needed = needed_for([self.output], self.nodes)
        waiting = [feeds[name] for name in needed & feeds.keys()]
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                waiting += [feeds[name]] if name in feeds else []
                waiting += _reads(makers[name]) if name in makers else []
        states = tuple(state for state in self.states if state.name in needed)
        nodes, needed = needed_for([self.output, *(state.next for state in states)], self.nodes)
        return dataclasses.replace(
            self,
            nodes=tuple(nodes),
            constants={name: x for name, x in self.constants.items() if name in needed},
            states=states,
        )


class Builder:
    """Takes nodes in order, within the limits. Those that need no observation become constants."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.types: dict[str, Any] = {}
        self._total = self._work = self._count = 0

    def declare(self, name: str, shape: Shape, dtype: Any) -> None:
        if name and name in self.types:
            raise ValueError(f"{name} is defined twice")
        self._total = checked_total({name: shape}, self._total)
        self.types[name] = jax.ShapeDtypeStruct(shape, dtype)

    def add_constant(self, name: str, value: np.ndarray) -> None:
        self.declare(name, value.shape, value.dtype)
        self.constants[name] = value

    def add(self, original: Node) -> None:
        constants, types = self.constants, self.types
        self._count += 1
        require_within("nodes", self._count, MAX_NODES)
        try:
            node = _with_static_inputs(original, constants, types)
            results = jax.eval_shape(node.run, *(types[x] if x else None for x in node.inputs))
        except Exception as error:  # JAX has many types of error for inputs that do not fit.
            cause = str(error).strip().partition("\n")[0]
            raise MisfitError(
                f"its {original.operator} node that gives {', '.join(original.outputs)} cannot "
                f"be evaluated ({cause}). Export the policy without that step."
            ) from None
        for name, result in results.items():
            self.declare(name, result.shape, result.dtype)
        if node.operator in _NEVER_FOLDED:
            self._work += _work(node, types)
            require_within("products for one observation", self._work, MAX_WORK)
        if node.operator == "Shape":
            constants |= node.run(types[node.inputs[0]])
        elif node.operator in _NEVER_FOLDED or any(x not in constants for x in node.inputs if x):
            self.nodes.append(node)
        else:
            known = node.run(*(jnp.asarray(constants[x]) if x else None for x in node.inputs))
            constants |= {name: np.asarray(value) for name, value in known.items()}


def _reads(node: Node) -> list[str]:
    return [*filter(None, node.inputs), *(name for name, _ in node.guards)]


def needed_for(outputs: Collection[str], nodes: Sequence[Node]) -> tuple[list[Node], set[str]]:
    """The nodes that `outputs` depend on, and the names of the values that they do."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(_reads(node))
    return kept[::-1], needed


def checked_total(shapes: Mapping[str, Collection[int]], total: int = 0) -> int:
    """`total` plus the sizes of some named arrays, before anything is allocated for them."""
    for name, shape in shapes.items():
        require_within("axes in an array", len(shape), MAX_RANK)
        size = math.prod(max(abs(length), 1) for length in shape)  # An empty one can be summed.
        total += size
        if size > MAX_ARRAY_SIZE or total > MAX_TOTAL_SIZE:
            raise InputError(
                f"its array {name}, of shape {tuple(shape)}, passes the limit of "
                f"{MAX_ARRAY_SIZE:,} numbers in one array or {MAX_TOTAL_SIZE:,} in all. "
                "Check that it is the right file, exported for a batch of 1."
            )
    return total


def _work(node: Node, types: Mapping[str, Any]) -> int:
    """The products that a layer takes. The size of its padded input is checked on the way."""
    first, output = types[node.inputs[0]], types[node.outputs[0]]
    if node.operator in STATES:
        steps, (ways, gates, _) = math.prod(first.shape[:2]), types[node.inputs[1]].shape
        checked_total({node.inputs[0]: (steps, ways, gates)})
        return int(steps * sum(types[x].size for x in node.inputs[1:3]))
    if node.operator in ("Gemm", "MatMul"):
        return int(output.size * first.shape[0 if node.attributes.get("transA") else -1])
    window = node.attributes.get("kernel_shape", ())
    if node.operator == "Conv":
        window = types[node.inputs[1]].shape[1:]
    for name in ("dilations", "kernel_shape", "pads", "strides"):
        for length in node.attributes.get(name, ()):
            require_within(f"in a layer's {name}", abs(length), _MAX_WINDOW)
    margin = 2 * max(node.attributes.get("pads") or [0])
    checked_total({node.inputs[0]: [*first.shape[:2], *(n + margin for n in first.shape[2:])]})
    return int(output.size * math.prod(window))


def _holds(guard: Guard, constants: Mapping[str, np.ndarray]) -> bool:
    condition, truth = guard
    if condition not in constants:
        raise InputError(
            f"the observation decides which branch of an If runs, through {condition}. Export it "
            "with a Where in that place."
        )
    return bool(constants[condition].item()) == truth


def _with_static_inputs(
    node: Node, constants: Mapping[str, np.ndarray], types: Mapping[str, Any]
) -> Node:
    if missing := [name for name in node.inputs if name and name not in types]:
        raise ValueError(f"nothing that pdjax computes gives its input {missing[0]}")
    if node.operator == "CastLike":  # Only the type of its second input matters.
        return Node("Cast", node.inputs[:1], node.outputs, {"to": types[node.inputs[1]].dtype})
    attributes = dict(node.attributes)
    static = {k: x for k, x in STATIC_INPUTS.get(node.operator, {}).items() if x not in attributes}
    for position, name in enumerate(node.inputs):
        if name and position in static:
            if name not in constants:
                raise ValueError(f"the observation decides its {static[position]}")
            if constants[name].size > MAX_STATIC_SIZE:
                raise ValueError(f"its {static[position]} has over {MAX_STATIC_SIZE:,} entries")
            value = constants[name].tolist()
            attributes[static[position]] = tuple(value) if isinstance(value, list) else value
    inputs = tuple(name for position, name in enumerate(node.inputs) if position not in static)
    return node._replace(inputs=inputs, attributes=attributes)
