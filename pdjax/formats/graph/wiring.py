"""What a graph's inputs and outputs are for: observations, the action, memory and a start flag."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pdjax.errors import InputError, for_interface, option, require_choice, require_count
from pdjax.formats.files import read_input
from pdjax.formats.graph.memory import Flows, stem, unique_pairs
from pdjax.formats.graph.program import Input, Node, Program, State
from pdjax.formats.limits import MAX_RANK, read_json, require_within
from pdjax.policy.spaces import Shape

MAX_PORTS, MAX_SETTINGS_BYTES = 256, 2**20
SETTINGS_SUFFIX = ".pdjax.json"
_ACTION_NAME = re.compile("((deterministic|continuous|discrete)_)*actions?", re.I)
_SIDE_OUTPUT_NAME = re.compile(r"values?|vf?|log_?probs?|(log_?)?(std|sigma)s?", re.I)
_START_FLAG_NAME = re.compile("episode_starts?|is_(init|first)", re.I)


class Port(NamedTuple):
    """An input or an output."""

    name: str
    value: str  # Its name in the graph.
    shape: tuple[int | None, ...] | None  # As far as the file says.
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return self.name if self.shape is None else f"{self.name} {self.shape}"


@dataclasses.dataclass(frozen=True)
class Wiring:
    """What the user says that the file does not. An output goes by its name or its position."""

    action_output: str | int | None = None
    state: Mapping[str, str | int] | None = None  # For each input of memory, the output it takes.
    start_flag: str | None = None
    input_shapes: Mapping[str, Sequence[int]] | None = None
    input_keys: Mapping[str, str] | None = None  # For each input, its part of a dict observation.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind: Any = {"action_output": str | int, "start_flag": str}.get(name, Mapping)
            if value is not None and not isinstance(value, kind):
                wanted = "a dict by the names of inputs" if kind is Mapping else "a name"
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
        for name, shape in (self.input_shapes or {}).items():
            lengths = shape if isinstance(shape, list | tuple) else [shape]
            require_within("axes in an array", len(lengths), MAX_RANK)
            for length in lengths:
                require_count(f"each length in input_shapes[{name!r}]", length)
        if not all(isinstance(key, str) for key in (self.input_keys or {}).values()):
            raise InputError(f"input_keys must give a key for each input, not {self.input_keys}.")

    @property
    def shapes(self) -> dict[str, Shape]:
        given = (self.input_shapes or {}).items()
        return {name: tuple(map(int, np.ravel(x))) for name, x in given}

    def with_settings_beside(self, path: Path) -> Self:
        """`policy.pdjax.json` says for `policy.onnx` what was not passed."""
        file = path.with_suffix(SETTINGS_SUFFIX)
        settings = read_settings(file)
        for name in settings:
            require_choice(f"setting in {file.name}:", name, vars(self))
        return type(self)(**settings | {k: x for k, x in vars(self).items() if x is not None})


def read_settings(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not file.is_file():
        return {}
    data = read_input(file, MAX_SETTINGS_BYTES)
    try:
        return {**read_json(data.decode(json.detect_encoding(data)))}
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is not a JSON object ({error}). Correct it.") from None


def ask(name: str, example: Any) -> str:
    """How the user can state a part of the wiring."""
    in_file = f"{json.dumps({name: example})} in NAME{SETTINGS_SUFFIX}, beside NAME.onnx or NAME.pt"
    return for_interface(f"pdjax.load(path, {option(name, example)})", in_file)


def connect(
    nodes: Sequence[Node],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    wiring: Wiring,
    buffers: Sequence[State] = (),
) -> Program:
    """The part of a graph that gives the action, as yet without its constants."""
    require_within("inputs and outputs", len(inputs) + len(outputs), MAX_PORTS)
    names = [port.name for port in inputs]
    keys = wiring.input_keys or {}
    for name in (*(wiring.state or ()), *wiring.shapes, *keys, *filter(None, [wiring.start_flag])):
        require_choice("input", name, names)
    flows = Flows(nodes)
    reached = {name: flows.onward([name]) for name in (*names, *(x.name for x in buffers))}
    if wiring.state is None:
        nexts = _next_values(flows, inputs, outputs, reached)
    else:
        nexts = {name: _output(outputs, chosen).value for name, chosen in wiring.state.items()}
    if wiring.action_output is None:
        action = _action(outputs, set(nexts.values()), set[str]().union(*reached.values()))
    else:
        action = _output(outputs, wiring.action_output)
    explicit = [
        State(x.name, _state_shape(x, wiring), x.dtype, nexts[x.name])
        for x in inputs
        if x.name in nexts
    ]
    program = Program((), tuple(nodes), {}, action.value, (*buffers, *explicit)).pruned()
    needed = program.reads - nexts.keys()
    read = [x for x in inputs if x.name in needed]
    flag = _start_flag(read, wiring, bool(program.states))
    observed = [x for x in read if x is not flag]
    if wiring.state is None:
        taken = {action.value, *nexts.values()}
        _refuse_unpaired(flows, observed, [x for x in outputs if x.value not in taken], reached)
    if not observed:
        raise InputError(f"its output {action.name} reads no observation. Export the policy again.")
    fed = {keys.get(x.name, x.name): _input(x, wiring) for x in observed}
    if len(fed) < len(observed):
        raise InputError("input_keys gives two inputs the same key. Give each its own.")
    ordered = tuple(fed[key] for key in sorted(fed))
    program = dataclasses.replace(program, inputs=ordered, keys=tuple(sorted(fed)))
    return program if flag is None else _with_flag(program, flag, wiring)


def _output(outputs: Sequence[Port], chosen: str | int) -> Port:
    if isinstance(chosen, int):
        require_count("the position of an output", chosen, 0, len(outputs) - 1)
        return outputs[chosen]
    require_choice("output", chosen, by_name := {port.name: port for port in outputs})
    return by_name[chosen]


def _may_feed(output: Port, fed: Port) -> bool:
    if output.shape is None or fed.shape is None:
        return True
    sizes = [math.prod(length or 1 for length in x.shape or ()) for x in (output, fed)]
    return sizes[0] == sizes[1] or (None in output.shape and sizes[1] % sizes[0] == 0)


def _next_values(
    flows: Flows, inputs: Sequence[Port], outputs: Sequence[Port], reached: Mapping[str, set[str]]
) -> dict[str, str]:
    """By the way through a recurrent cell, and else by names such as `h_in` and `h_out`."""
    found: dict[str, str] = {}

    def pair(holders: Mapping[str, set[str]]) -> None:
        left = [x for x in outputs if x.value not in found.values()]
        options = {
            x.name: {y.value for y in left if y.value in holders[x.name] and _may_feed(y, x)}
            for x in inputs
            if x.name in holders and x.name not in found
        }
        found.update(unique_pairs(options))

    if len(inputs) < 2:
        return found
    pair({x.name: flows.after_cell(x.name) for x in inputs})
    for_memory = [x for x in outputs if not _ACTION_NAME.fullmatch(x.name)]
    pair({x.name: {y.value for y in for_memory if _is_named_next(y, x)} for x in inputs})
    gated = {x.name: flows.after_gate(x.name) for x in inputs}
    pair(gated)
    for cell in [x for x in inputs if x.name in found]:
        shown = flows.after_output_gate(gated[cell.name])
        pair({x.name: shown & reached[x.name] for x in inputs if x.shape == cell.shape})
    return found


def _is_named_next(output: Port, fed: Port) -> bool:
    """torch adds `.1` to an input that has the name of an output. A model may predict `obs`."""
    words = stem(fed.name)
    is_observation = any(word.startswith("obs") for word in words)
    is_same = bool(words) and words == stem(output.name)
    return not is_observation and (is_same or fed.name == f"{output.name}.1")


def _is_wide(port: Port) -> bool:
    return bool(set((port.shape or ())[1:]) - {1})


def _action(outputs: Sequence[Port], nexts: set[str], varying: set[str]) -> Port:
    """The one that is named as an action, or that alone is no memory, value or log-probability."""
    if not outputs:
        raise InputError("it gives no tensor. Export a module that returns the action.")
    named = [x for x in outputs if _ACTION_NAME.fullmatch(x.name)]
    others = [x for x in outputs if x.value not in nexts] or outputs
    left = [x for x in others if not _SIDE_OUTPUT_NAME.fullmatch(x.name)] or others
    left = [x for x in left if x.value in varying] or left
    not_scalar = [x for x in left if _is_wide(x) or x.dtype.kind != "f"]
    # Stable-Baselines3 gives the action, a column of values and a vector of log-probabilities.
    like_sb3 = [len(x.shape or ()) for x in others[1:]] == [2, 1]
    left = named or not_scalar or (left[:1] if like_sb3 else left)
    if len({x.value for x in left}) > 1:
        listed = "; ".join(f"{outputs.index(x)}: {x}" for x in dict.fromkeys(left))
        raise InputError(
            f"it does not say which of its outputs is the action ({listed}). Give that one's name "
            f"or position. For the first, that is {ask('action_output', outputs.index(left[0]))}."
        )
    return left[0]


def _start_flag(read: Sequence[Port], wiring: Wiring, has_memory: bool) -> Port | None:
    if wiring.start_flag is not None or not has_memory:
        return next((x for x in read if x.name == wiring.start_flag), None)
    for port in read:
        if _START_FLAG_NAME.fullmatch(port.name):
            return port
    for port in read:
        if port.dtype == np.bool_ and not _is_wide(port) and wiring.state is None:
            raise InputError(
                f"it has memory, and does not say what its input {port.name} means. If that is "
                f"true at an episode's first step, say so with {ask('start_flag', port.name)}. "
                "If it is part of the observation, name the inputs that are memory with state."
            )
    return None


def _refuse_unpaired(
    flows: Flows, observed: Sequence[Port], left: Sequence[Port], reached: Mapping[str, set[str]]
) -> None:
    """An output that has an input's shape, and mixes it with others, may be its next value."""
    for port in observed if len(observed) > 1 else ():
        others = set[str]().union(*(x for name, x in reached.items() if name != port.name))
        mixed = [x for x in left if x.value in reached[port.name] and x.value in others]
        alike = [x for x in mixed if _is_wide(port) and _may_feed(x, port)]
        alike = [x for x in alike if not _SIDE_OUTPUT_NAME.fullmatch(x.name)]
        if alike or flows.after_cell(port.name):
            example = {port.name: alike[0].name if alike else "the output"}
            raise InputError(
                f"its input {port} may be memory, but it does not say which output is its next "
                f"value. Name that output for each such input, as in {ask('state', example)}, or "
                "give an empty dict if it has no memory."
            )


def _state_shape(port: Port, wiring: Wiring) -> Shape:
    """Its one free axis is the batch."""
    if port.shape is not None and port.shape.count(None) <= 1:
        return tuple(length or 1 for length in port.shape)
    return _stated_shape(port, wiring)


def _stated_shape(port: Port, wiring: Wiring) -> Shape:
    if port.name not in wiring.shapes:
        raise InputError(
            f"the size of its input {port.name} is not fixed. State its shape without the batch "
            f"axis, as in {ask('input_shapes', {port.name: [48]})}."
        )
    return wiring.shapes[port.name]


def _input(port: Port, wiring: Wiring) -> Input:
    """The first axis is the batch, except in a lone vector of several numbers."""
    batch, *shape = port.shape or [None]
    if port.shape is None or None in shape:
        return Input(port.name, (batch or 1,), _stated_shape(port, wiring), port.dtype)
    unbatched = not port.shape or (not shape and batch not in (None, 1))
    sizes = tuple(filter(None, port.shape if unbatched else shape))
    return Input(port.name, () if unbatched else (batch or 1,), sizes, port.dtype)


def _with_flag(program: Program, flag: Port, wiring: Wiring) -> Program:
    """It is the opposite of a state that is always true at the next step."""
    shape, boolean = _state_shape(flag, wiring), np.dtype(np.bool_)
    started, true, first = (f"{flag.name}#{part}" for part in ("started", "true", "first"))
    nodes = (
        Node("ConstantOfShape", (), (true,), {"shape": shape, "value": np.ones(1, bool)}),
        Node("Not", (started,), (first,), {}),
        Node("Cast", (first,), (flag.name,), {"to": flag.dtype}),
    )
    states = (*program.states, State(started, shape, boolean, true))
    return dataclasses.replace(program, nodes=(*nodes, *program.nodes), states=states)
