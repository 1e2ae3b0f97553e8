"""A live onnxruntime session: observations and any state in, the action and the next state out."""

import dataclasses
import math
import sys
from typing import Any

import numpy as np

from pdjax.core.python.adapted import Adapted, Reading, offers_by_size, only_fitting, parts_of
from pdjax.errors import InputError
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import Group, Observation, Shape, Space
from pdjax.policy.wrap import HasSpaces

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}
_ACTION_NAMES = ("action", "actions", "continuous_actions")


def is_session(value: Any) -> bool:
    runtime = sys.modules.get("onnxruntime")
    return runtime is not None and isinstance(value, runtime.InferenceSession)


@dataclasses.dataclass(frozen=True)
class _Run:
    session: Any
    inputs: list[tuple[Any, Reading]]
    states: list[Any]
    outputs: list[str]  # The action, then the next states.

    def __call__(self, obs: Observation, *memory: Memory) -> Any:
        given = [(port, reading.of(obs)) for port, reading in self.inputs]
        given += zip(self.states, memory[0] if memory else (), strict=True)
        count = len(given[0][1])
        feeds = {x.name: value.reshape(_shape(x, count)).astype(_dtype(x)) for x, value in given}
        action, *states = (x.reshape(count, -1) for x in self.session.run(self.outputs, feeds))
        return (action, tuple(states)) if memory else action


def adapt(session: Any, env: HasSpaces, name: str, offers: str | None) -> Adapted:
    space, inputs, states = _inputs(session.get_inputs(), env.observation_space, name)
    outputs = session.get_outputs()
    fitting = [x for x in outputs if offers_by_size(math.prod(_shape(x)), env.action_space)]
    named = [x for x in outputs if x.name in _ACTION_NAMES]
    if len(actions := outputs if len(outputs) == 1 else named or fitting) != 1:
        raise _unclear(name, "which of its outputs is the action", outputs)
    others = [x for x in outputs if x is not actions[0]]
    later = [x for x in others if _shape(x) in map(_shape, states)]
    if list(map(_shape, later)) != list(map(_shape, states)):
        raise _unclear(name, "what to give some of its inputs", states)
    by_name = {x.name: x for x in later}
    later = [
        by_name.get(x.name.replace("_in", "_out"), y) for x, y in zip(states, later, strict=True)
    ]
    offers = offers or offers_by_size(math.prod(_shape(actions[0])), env.action_space)
    run = _Run(session, inputs, states, [x.name for x in (*actions, *later)])
    batched = not states and all(not isinstance(x.shape[0], int) for x, _ in inputs)
    memory = tuple(np.zeros(math.prod(_shape(x)), np.float32) for x in states)
    return Adapted(run, space, batched, offers or "deterministic", memory, one_row=True)


def _inputs(
    ports: list[Any], space: Space, name: str
) -> tuple[Space, list[tuple[Any, Reading]], list[Any]]:
    """What it reads, the inputs that take observations, and the others."""
    parts = {x.key: x for x in parts_of(space)}
    if named := [(x, parts[x.name]) for x in ports if x.name in parts]:
        read = Group.of({x.name: reading.space[x.name] for x, reading in named})  # type: ignore[index]
        return read, named, [x for x in ports if x.name not in parts]
    size = math.prod(_shape(ports[0]))
    fitting = {x: x.space for x in parts.values() or [Reading(space)] if x.space.size == size}
    if not fitting:
        raise InputError(f"{name} reads {size} numbers, but the task gives {space} observations.")
    reading, _ = only_fitting(fitting, name)
    return reading.space, [(ports[0], reading)], ports[1:]


def _shape(port: Any, count: int = 1) -> Shape:
    """An axis without a size is the batch's."""
    sizes = enumerate(port.shape)
    return tuple(x if isinstance(x, int) else 1 if axis else count for axis, x in sizes)


def _dtype(port: Any) -> Any:
    return _DTYPES.get(port.type) or port.type.removeprefix("tensor(").removesuffix(")")


def _unclear(name: str, what: str, ports: list[Any]) -> InputError:
    return InputError(
        f"{name} does not say {what} ({', '.join(x.name for x in ports)}). Call the session in a "
        "function of your own, and pass that to pdjax.from_python."
    )
