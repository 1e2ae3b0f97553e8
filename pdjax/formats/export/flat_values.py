"""Tensors as places in flat vectors, and the operations of a `Flow` that compute them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.export import steps as ir

MAX_PLACES = 2**26  # In all the tables of places of one export.


@dataclasses.dataclass(frozen=True)
class Value:
    """Flags and whole numbers are floats too. Rearranging it costs nothing until it is used."""

    register: int
    places: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.places.shape

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Self:
        return dataclasses.replace(self, places=np.asarray(move(self.places)))

    def reshape(self, *shape: int) -> Self:
        return self.moved(lambda places: places.reshape(shape))

    def __getitem__(self, key: Any) -> Self:
        return self.moved(lambda places: places[key])


Operand = Value | np.ndarray | float


def shape_of(x: Operand) -> tuple[int, ...]:
    return x.shape if isinstance(x, Value) else np.shape(x)


class FlowBuilder:
    def __init__(self, inputs: int, memory: int) -> None:
        self.operations: list[ir.Operation] = []
        self._sizes, self._places = [inputs, memory], 0
        self.inputs, self.memory = (Value(i, np.arange(n)) for i, n in enumerate(self._sizes))

    def require_room(self, shape: Sequence[int]) -> None:
        self._places += math.prod(shape)
        if self._places > MAX_PLACES:
            raise InputError(
                f"Cannot export this graph: its steps pass the limit of {MAX_PLACES:,} values. "
                "Distil it into a built-in network and export that."
            )

    def _add(self, kind: Any, operands: Sequence[Any], shape: Sequence[int]) -> Value:
        self.require_room(shape)
        self.operations.append(ir.Operation(kind, tuple(operands), math.prod(shape)))
        self._sizes.append(math.prod(shape))
        return Value(len(self._sizes) - 1, np.arange(math.prod(shape)).reshape(shape))

    def value(self, x: Operand) -> Value:
        if isinstance(x, Value):
            return x
        return self._add("Constant", [np.ravel(x).astype(np.float32)], np.shape(x))

    def span(self, x: Operand) -> ir.Span:
        """Its elements side by side."""
        x = self.value(x)
        places = x.places.ravel()
        if not np.array_equal(places, places[0] + np.arange(places.size)):
            whole = ir.Span(x.register, 0, self._sizes[x.register])
            return self.span(self._add(ir.Gather(places), [whole], places.shape))
        return ir.Span(x.register, int(places[0]), places.size)

    def step(self, step: ir.Step, x: Operand, shape: Sequence[int] | None = None) -> Value:
        return self._add(step, [self.span(x)], shape_of(x) if shape is None else shape)

    def __call__(self, operator: str, *operands: Operand) -> Value:
        """One of `ir.ELEMENTWISE`, with broadcasting."""
        shape = np.broadcast_shapes(*map(shape_of, operands))
        self.require_room(shape)
        if not any(isinstance(x, Value) for x in operands):
            operands = (self.value(operands[0]), *operands[1:])
        return self._add(operator, [self._spread(x, shape) for x in operands], shape)

    def _spread(self, x: Operand, shape: tuple[int, ...]) -> ir.Span | np.ndarray:
        if isinstance(x, Value):
            return self.span(x.moved(lambda places: np.broadcast_to(places, shape)))
        values = np.asarray(x, np.float32)
        return values.reshape(()) if values.size == 1 else np.broadcast_to(values, shape).ravel()

    def joined(self, operands: Sequence[Operand]) -> list[Value]:
        """The same values, in one register."""
        values = [self.value(x) for x in operands if math.prod(shape_of(x))]
        if len({x.register for x in values}) == 1 and len(values) == len(operands):
            return values
        whole = self._add("Join", [*map(self.span, values)], [sum(x.places.size for x in values)])
        ends = np.cumsum([math.prod(shape_of(x)) for x in operands])
        parts = zip(np.split(whole.places, ends[:-1]), operands, strict=True)
        return [Value(whole.register, places.reshape(shape_of(x))) for places, x in parts]

    def reduce(self, operator: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
        """One of `ir.REDUCTIONS`."""
        axes = sorted(axis % len(x.shape) for axis in axes)
        last = x.moved(lambda places: np.moveaxis(places, axes, range(-len(axes), 0)))
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes]
        return self._add(operator, [self.span(last)], shape)

    def dense(self, x: Operand, kernel: np.ndarray, bias: np.ndarray | None = None) -> Value:
        """Along the last axis."""
        layer, (*rows, size) = ir.Dense(np.ascontiguousarray(kernel), bias), shape_of(x)
        each = ir.Convolution(layer, (math.prod(rows), 1, size), False, 1, 1)
        return self.step(each if math.prod(rows) > 1 else layer, x, (*rows, kernel.shape[1]))

    def flow(self, result: Operand, memory: Sequence[Operand], offset: int) -> ir.Flow:
        """Memory is read until the end, so its next values are copied first."""
        copies = [self.span(self._copy(parts)) for parts in ([result], memory) if parts]
        needed = {span.register for span in copies}
        kept: dict[int, ir.Operation] = {}
        for register, operation in reversed(list(enumerate(self.operations, 2))):
            if register in needed:
                kept[register] = operation
                needed.update(x.register for x in operation.operands if isinstance(x, ir.Span))
        following = copies[1].register if memory else None
        operations = dict(reversed(kept.items()))
        return ir.Flow(operations, copies[0].register, following, offset, *self._sizes[:2])

    def _copy(self, parts: Sequence[Operand]) -> Value:
        spans = [self.span(x) for x in parts if math.prod(shape_of(x))]
        return self._add("Join", spans, [sum(span.size for span in spans)])
