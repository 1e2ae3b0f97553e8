"""One call of a module's `forward`, traced for inputs of given shapes."""

import ast
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pdjax.formats.graph.program import State
from pdjax.formats.graph.wiring import MAX_PORTS, Port
from pdjax.formats.limits import require_within
from pdjax.formats.torchscript.archive import Module, Script
from pdjax.formats.torchscript.interpreter import Interpreter, Record
from pdjax.formats.torchscript.tensors import Budget, Tensor, Trace, UnsupportedError
from pdjax.policy.spaces import Shape

_RESETS = ("reset", "reset_memory", "reset_hidden", "reset_hidden_state", "reset_state")


@dataclasses.dataclass(frozen=True)
class _Parts:
    """An argument that is a list or a dict of tensors. Each part that is read becomes an input."""

    make: Callable[[Any], Tensor]

    def __getitem__(self, key: Any) -> Tensor:
        return self.make(key)

    def __iter__(self) -> Iterator[Tensor]:
        raise UnsupportedError("loops over a list or a dict of inputs")


class Step:
    """`buffers` are the tensors of the module that stand for memory, by their paths.

    The others are taken for constants, and `changed` then says whether they were.
    """

    def __init__(self, script: Script, budget: Budget, buffers: Mapping[str, Any]) -> None:
        self.trace, self._buffers = Trace(budget), buffers
        self.inputs: dict[str, Tensor] = {}
        self.shapes: dict[str, Shape] = {}  # Of the inputs, as they were given.
        self.outputs: list[Port] = []
        self.states: list[State] = []
        self.changed: list[str] = []
        self._made: dict[int, Any] = {}
        self._module = self._instance(script.module, "self")
        self._constants = self._instance(script.constants, "CONSTANTS")
        self._interpreter = Interpreter(script, self.trace, self._constants)

    def _instance(self, value: Any, path: str) -> Any:
        """A copy that the code may change, in evaluation mode."""
        self.trace.budget.spend()
        if isinstance(value, dict):
            return {key: self._instance(x, f"{path}.{key}") for key, x in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._instance(x, f"{path}.{i}") for i, x in enumerate(value))
        if not isinstance(value, Module | np.ndarray):
            return value
        if id(value) not in self._made:
            if isinstance(value, Module):
                attributes = self._instance(value.attributes | {"training": False}, path)
                self._made[id(value)] = Module(value.kind, attributes)
            else:
                self._made[id(value)] = self.trace.constant(value, path)
        return self._made[id(value)]

    def held(self) -> dict[str, Any]:
        """All that the module holds, by path."""
        return dict(self._leaves({"self": self._module, "CONSTANTS": self._constants}))

    def _leaves(self, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        self.trace.budget.spend()
        value = value.attributes if isinstance(value, Module) else value
        if isinstance(value, Record):
            value = dict(zip(value.fields, value, strict=True))
        if not isinstance(value, dict | list | tuple):
            yield path, value
            return
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from self._leaves(part, f"{path}.{key}" if path else str(key))

    def reset(self) -> set[str]:
        """Follow the module's own method for a new episode, and give the paths that it sets."""
        before = self._snapshot()
        for name in _RESETS:
            method = self._interpreter.member(self._module, name)
            definition = getattr(method, "definition", None)
            if definition and len(definition.args.args) == len(definition.args.defaults) + 1:
                self._interpreter.call(method, [], {})
        return {path for path, now in self._snapshot().items() if now != before.get(path)}

    def _snapshot(self) -> dict[str, Any]:
        return {
            path: (x.storage.value, id(x.view)) if isinstance(x, Tensor) else repr(x)
            for path, x in self.held().items()
        }

    def run(self, shape_of: Callable[[str], Shape]) -> None:
        interpreter, module = self._interpreter, self._module
        for hooks in ("__forward_hooks__", "__forward_pre_hooks__"):
            if interpreter.member(module, hooks) not in (NotImplemented, []):
                raise UnsupportedError("has a forward hook")
        if (forward := interpreter.member(module, "forward")) is NotImplemented:
            raise UnsupportedError("has no forward method")
        names = self._recall()
        before, signature = self._snapshot(), forward.definition.args
        arguments, first_default = {}, len(signature.args) - len(signature.defaults)
        # An optional argument can be memory only if more than the action comes back.
        gives_more = ast.unparse(forward.definition.returns) != "Tensor"
        for position, parameter in enumerate(signature.args[1:], 1):
            may_be_memory = gives_more and "Tensor" in ast.unparse(parameter.annotation)
            if position < first_default or may_be_memory:
                arguments[parameter.arg] = self._argument(
                    parameter.arg, parameter.annotation, shape_of
                )
        result = interpreter.call(forward, [], arguments)
        if interpreter.raised is not None:
            raise ValueError(f"its code raises an error: {interpreter.raised}")
        self._remember(before, names)
        named = isinstance(result, dict | Record)
        for name, x in self._leaves(result, "" if named else "output"):
            if isinstance(x, Tensor):
                self.outputs.append(Port(name, x.value, x.shape, x.dtype))

    def _argument(self, name: str, kind: ast.expr, shape_of: Callable[[str], Shape]) -> Any:
        match kind:
            case ast.Name("Tensor"):
                if name not in self.inputs:
                    require_within("inputs and outputs", len(self.inputs) + 1, MAX_PORTS)
                    self.shapes[name] = shape_of(name)
                    self.inputs[name] = self.trace.input(name, self.shapes[name])
                return self.inputs[name]
            case ast.Subscript(ast.Name("Optional"), inner):
                return self._argument(name, inner, shape_of)
            case ast.Subscript(ast.Name("Tuple"), inner):
                kinds = enumerate(inner.elts if isinstance(inner, ast.Tuple) else [inner])
                return tuple(self._argument(f"{name}.{i}", x, shape_of) for i, x in kinds)
            case ast.Subscript(ast.Name("List"), inner):
                return _Parts(lambda index: self._argument(f"{name}.{index}", inner, shape_of))
            case ast.Subscript(ast.Name("Dict"), ast.Tuple([_, inner])):
                return _Parts(lambda key: self._argument(str(key), inner, shape_of))
        raise UnsupportedError(f"takes an argument {name} of the type {ast.unparse(kind)}")

    def _recall(self) -> dict[str, State]:
        """Memory starts from zeros, so a buffer that starts otherwise waits for a second step."""
        held, states, started = self.held(), {}, None
        for path, first in self._buffers.items():
            states[path] = State(path, first.shape, first.dtype, "")
            value = self.trace.input(path, first.shape, first.dtype)
            if first.any():
                if started is None:
                    started = self.trace.input("self#started", (), np.bool_)
                    true = self.trace.constant(True).value
                    self.states.append(State(started.value, (), started.dtype, true))
                value = self.trace.emit("Where", started, value, first)
            held[path].storage.value = value.value
        self.trace.sources.clear()  # No input's size is to blame for memory.
        return states

    def _remember(self, before: dict[str, Any], states: dict[str, State]) -> None:
        after, held = self._snapshot(), self.held()
        for path in sorted(before.keys() | after.keys()):
            if before.get(path) != after.get(path):
                if not (isinstance(before.get(path), tuple) and isinstance(after.get(path), tuple)):
                    raise UnsupportedError(f"keeps memory in {path}, and not in a tensor buffer")
                self.changed.append(path)
        for path, state in states.items():
            if held[path].shape != state.shape or held[path].dtype != state.dtype:
                raise ValueError(f"{path} changes from the shape {state.shape} or its type")
            self.states.append(state._replace(next=held[path].value))
