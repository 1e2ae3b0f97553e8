"""A graph as a policy, and what its inputs and output mean once the task is known."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.errors import InputError, option
from pdjax.formats.graph.layers import describe_layers
from pdjax.formats.graph.memory import unique_pairs
from pdjax.formats.graph.program import Input, Node, Place, Program
from pdjax.formats.graph.readings import boundings
from pdjax.formats.graph.wiring import ask
from pdjax.policy.heads import Bounding, Head, Kind
from pdjax.policy.networks import Memory, Params
from pdjax.policy.policy import Policy
from pdjax.policy.reading import Reading
from pdjax.policy.spaces import ActionSpace, Box, Discrete, Group, Shape, Space
from pdjax.policy.wrap import unflatten

_SOFTMAXES = ("LogSoftmax", "Softmax")


@dataclasses.dataclass(frozen=True)
class GraphNetwork:
    """Runs `program` as far as the value `output`. Its params are the weights, by place."""

    program: Program
    output: str
    observation_space: Space
    bounding: Bounding | None  # As the user stated it.
    choices: Discrete | None = None  # The output is one of these, which the head reads one-hot.
    knows_spaces: bool = False

    def initial_memory(self, batch_shape: Shape) -> Memory:
        size = self.program.memory_size
        return jnp.zeros((*batch_shape, size), jnp.float32) if self.program.states else ()

    def apply(self, params: Params, inputs: Array, memory: Memory) -> tuple[Array, Memory]:
        if inputs.ndim > 1:
            return jax.vmap(self.apply, (None, 0, 0))(params, inputs, memory)
        outputs, memory = self.program.run(params, self.feed(inputs), memory, self.output)
        if self.choices is not None:
            outputs = self.choices.flatten(outputs.astype(jnp.int32).reshape(self.choices.shape))
        return outputs.astype(jnp.float32), memory

    def feed(self, flat: Array) -> list[Array]:
        """A policy's flat input has discrete parts one-hot, where a graph may want their index."""
        inputs, space = self.program.inputs, self.observation_space
        parts = [space]
        if isinstance(space, Group) and len(inputs) > 1:
            parts = [part for _, part in space.parts]
        pieces = jnp.split(flat, np.cumsum([part.size for part in parts[:-1]], dtype=int))
        return [
            piece if piece.size == math.prod(each.shape) else _with_indices(part, piece)
            for each, part, piece in zip(inputs, parts, pieces, strict=True)
        ]

    def layers(self) -> list[str]:
        """A line for each node that has weights or bends values, in the order that they run."""
        return describe_layers(self.program)


def _with_indices(space: Space, flat: Array) -> Array:
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves(unflatten(space, flat))])


def as_policy(program: Program, weights: Mapping[Place, Any], bounding: Bounding | None) -> Policy:
    """A policy that acts as the file does, with only the spaces that the graph itself shows."""
    boxes: dict[str, Space] = {key: Box(each.shape) for key, each in _by_key(program).items()}
    observed = Group.of(boxes) if len(boxes) > 1 else boxes[program.keys[0]]
    output, last = program.output, program.source(program.output)
    shape = program.types[output].shape
    batched = any(each.batch_shape for each in program.inputs) and shape[:1] == (program.rows,)
    if not math.prod(shape) or (program.rows > 1 and not batched):
        raise InputError(f"its output, of shape {shape}, is not an action for each observation.")
    head = Head(Box(shape[batched:]), bounding=bounding or "clip")
    # The scores behind a choice teach more than the choice does.
    if last.operator == "ArgMax" and _is_over_a_row(program, last, default_axis=0):
        output, kind = _scores(program, last.inputs[0])
        head = Head(Discrete(program.size(output) // program.rows), kind)
    network = GraphNetwork(program, output, observed, bounding)
    return Policy(jax.tree.map(jnp.asarray, weights), None, network, head, observed)


def _by_key(program: Program) -> dict[str, Input]:
    return dict(zip(program.keys, program.inputs, strict=True))


def _is_over_a_row(program: Program, node: Node, default_axis: int) -> bool:
    """Whether a node works along an axis that holds all of one observation's numbers."""
    scores = program.types[node.inputs[0]]
    length = scores.shape[node.attributes.get("axis", default_axis)]
    return length * program.rows == scores.size and not node.attributes.get("select_last_index")


def _scores(program: Program, name: str) -> tuple[str, Kind]:
    """Only a softmax, or the name, shows that scores stand for a distribution."""
    last = program.source(name)
    if last.operator in _SOFTMAXES:
        if _is_over_a_row(program, last, default_axis=-1):
            return last.inputs[0], "logits"
        if last.operator == "LogSoftmax":
            return name, "logits"
    return name, "logits" if "logit" in name.lower() else "q_values"


def fitted(policy: Policy, observed: Space, actions: ActionSpace) -> Policy:
    """A graph with a task's spaces for its own, as far as it fits them. Others are kept."""
    network = policy.network
    if not isinstance(network, GraphNetwork) or network.knows_spaces:
        return policy
    head, reading = policy.head, policy.reading
    if policy.view.history == 1:  # Or else it reads a stack, and the policy has fitted a frame.
        network, note = _fit_observations(network, observed)
        policy = policy.replace(observation_space=network.observation_space)
        reading = Reading(input_note=note)
    if isinstance(actions, Discrete):
        network, head = _fit_choices(network, head, actions)
    elif isinstance(head.space, Box) and head.space.size == actions.size:
        head, reading = _fit_real_actions(network, actions, reading)
    network = dataclasses.replace(network, knows_spaces=True)
    return policy.replace(network=network, head=head, reading=reading)


def _fit_observations(network: GraphNetwork, given: Space) -> tuple[GraphNetwork, str]:
    inputs = _by_key(network.program)
    parts = dict(given.parts) if isinstance(given, Group) else {}
    if all(key in parts and _can_feed(parts[key], each) for key, each in inputs.items()):
        named = Group.of({key: parts[key] for key in inputs})
        return dataclasses.replace(network, observation_space=named), ""
    first, *others = inputs.values()
    if not others and (found := fitting_part(given, lambda space: _can_feed(space, first))):
        return dataclasses.replace(network, observation_space=found[0]), found[1]
    options = {
        x.name: [k for k, part in parts.items() if _can_feed(part, x)] for x in inputs.values()
    }
    if not all(options.values()):
        return network, ""
    chosen = unique_pairs(options)
    if len(chosen) < len(options):
        name = next(name for name in options if name not in chosen)
        raise InputError(
            f"The policy's input {name} could be fed {' or '.join(map(str, options[name]))}, of "
            f"the task's {given}. Name the part for each input, as in "
            f"{ask('input_keys', {name: str(options[name][0])})}."
        )
    space = Group(tuple((key, parts[key]) for key in chosen.values()))  # In the inputs' order.
    fed = ", ".join(f"{name} is fed {key}" for name, key in chosen.items())
    return dataclasses.replace(network, observation_space=space), f"By their sizes, {fed}."


def fitting_part(given: Space, fits: Callable[[Space], bool]) -> tuple[Space, str] | None:
    """For a network with one input: all of `given`, or the only part that `fits`; and a note."""
    parts = dict(given.parts) if isinstance(given, Group) else {}
    fitting = {key: part for key, part in parts.items() if fits(part)}
    if not (fits(given) or len(fitting) == 1):
        return None
    space = given if fits(given) else Group.of(fitting)
    return space, f"The policy's one input is fed {space}." if len(parts) > 1 else ""


def _can_feed(space: Space, wanted: Input) -> bool:
    """An image must have the same layout. A vector takes anything of its size, flattened."""
    if sum(length > 1 for length in wanted.shape) > 1:
        return space == Box(wanted.shape)
    flat = jax.ShapeDtypeStruct((space.size,), np.float32)
    with_indices = jax.eval_shape(lambda flat: _with_indices(space, flat), flat)
    return math.prod(wanted.shape) in (space.size, with_indices.size)


def _fit_choices(network: GraphNetwork, head: Head, actions: Discrete) -> tuple[GraphNetwork, Head]:
    program = network.program
    if isinstance(head.space, Discrete):
        same = head.space.count == actions.count
        return network, dataclasses.replace(head, space=actions) if same else head
    # Stable-Baselines3 gives binary choices as rounded floats.
    rounded = program.source(program.output).operator in ("ArgMax", "Round")
    if rounded or program.types[program.output].dtype != np.float32:
        if head.space.size == math.prod(actions.shape):
            return dataclasses.replace(network, choices=actions), Head(actions)
    elif head.space.size == actions.size:
        output, kind = _scores(program, program.output)
        return dataclasses.replace(network, output=output), Head(actions, kind)
    return network, head


def _fit_real_actions(
    network: GraphNetwork, actions: Box, reading: Reading
) -> tuple[Head, Reading]:
    if network.bounding:
        return Head(actions, bounding=network.bounding), reading
    usual, *others = boundings(network.program, network.output, actions)
    note = ""
    if usual != "clip":
        ending = "ends in a tanh" if usual == "scale" else "is given the tanh that its export lacks"
        note = (
            f"The policy {ending}, and [-1, 1] is stretched over the task's actions, "
            f"{actions}. If its outputs are actions as they stand, load it with "
            f"{option('bounding', 'clip')}."
        )
    heads = tuple(Head(actions, bounding=bounding) for bounding in others)
    reading = dataclasses.replace(reading, other_heads=heads, bounding_note=note)
    return Head(actions, bounding=usual), reading
