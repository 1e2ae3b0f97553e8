"""Tensors that stand for values of a graph, with torch's views and writes in place."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdjax.errors import InputError, for_interface
from pdjax.formats.graph.program import Builder, Node, checked_total
from pdjax.formats.limits import require_within
from pdjax.policy.spaces import Shape

MAX_STEPS = 500_000


class UnsupportedError(InputError):
    """The code does something that pdjax cannot turn into a graph, whatever its input."""

    def __init__(self, what: str) -> None:
        way = for_interface("pdjax.distill(module, env)", "--teacher file.py:name")
        super().__init__(
            f"it {what}, which pdjax cannot read as data. Pass the live module instead, as in "
            f"{way}."
        )


class SizeError(ValueError):
    """`tensor` has `found` numbers where `wanted` belong, or has not the `shape` that it needs."""

    def __init__(
        self, tensor: "Tensor", found: int, wanted: int, shape: Shape | None = None
    ) -> None:
        super().__init__(f"a tensor of shape {tensor.shape} does not fit {shape or wanted}")
        self.sources, self.found, self.wanted, self.shape = tensor.sources, found, wanted, shape


@dataclasses.dataclass
class Budget:
    """What all the traces of one file have used."""

    steps: int = 0
    numbers: int = 0

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        require_within("steps of its code", self.steps, MAX_STEPS)

    def allocate(self, shape: Sequence[int]) -> None:
        self.numbers = checked_total({"in its code": shape}, self.numbers)


@dataclasses.dataclass(eq=False)
class Storage:
    value: str  # What it holds now. A write in place gives it another.
    reach: int = 0  # How far from its start it has been read.


@dataclasses.dataclass(eq=False)
class Tensor:
    trace: "Trace"
    storage: Storage
    view: np.ndarray | None = None  # Where its elements lie in the storage, if it is not all of it.
    _read: tuple[str, str] | None = None  # The storage's value, and what the view was then.

    @property
    def shape(self) -> Shape:
        whole: Shape = self.trace.builder.types[self.storage.value].shape
        return whole if self.view is None else self.view.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.trace.builder.types[self.storage.value].dtype)

    @property
    def sources(self) -> frozenset[str]:
        """The inputs that it depends on."""
        return self.trace.sources.get(self.storage.value, frozenset())

    @property
    def is_known(self) -> bool:
        return self.storage.value in self.trace.builder.constants

    def known(self, use: str) -> np.ndarray:
        if not self.is_known:
            raise UnsupportedError(f"lets the observation or its memory decide {use}")
        return self.trace.builder.constants[self.value]

    @property
    def places(self) -> np.ndarray:
        if self.view is not None:
            return self.view
        self.trace.budget.allocate(self.shape)
        return np.arange(self.size, dtype=np.int32).reshape(self.shape)

    @property
    def value(self) -> str:
        """Its name in the graph."""
        if self.view is None:
            self.storage.reach = self.size
            return self.storage.value
        if self._read is None or self._read[0] != self.storage.value:
            self.trace.budget.allocate(self.shape)
            self.storage.reach = max(self.storage.reach, int(self.view.max(initial=-1)) + 1)
            self._read = self.storage.value, self.trace.take(self.storage.value, self.view)
        return self._read[1]

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """`move` is NumPy's form of the operation, which gives a view just where torch does."""
        before = self.places
        moved = Tensor(self.trace, self.storage, after := move(before))
        return moved if np.may_share_memory(before, after) else moved.copy()

    def become(self, view: "Tensor") -> "Tensor":
        """As `unsqueeze_` changes the shape in place."""
        self.storage, self.view, self._read = view.storage, view.view, None
        return self

    def copy(self) -> "Tensor":
        return Tensor(self.trace, Storage(self.value))

    def cast(self, dtype: Any) -> "Tensor":
        return self if self.dtype == dtype else self.trace.emit("Cast", self, to=np.dtype(dtype))

    def expand(self, shape: Sequence[int]) -> "Tensor":
        require_broadcast(self, tuple(shape))
        self.trace.budget.allocate(shape)
        return self.rearranged(lambda x: np.broadcast_to(x, shape))

    def write(self, source: "Tensor") -> "Tensor":
        """As `copy_` does."""
        source = source.cast(self.dtype)
        extra = max(source.ndim - self.ndim, 0)
        source = source.rearranged(lambda x: x.reshape(x.shape[extra:])).expand(self.shape)
        whole = Tensor(self.trace, self.storage)
        picks = whole.places + whole.size
        picks.ravel()[self.places.ravel()] = np.arange(self.size)
        if self.size < whole.size:
            flat = (x.rearranged(np.ravel) for x in (source, whole))
            source = self.trace.emit("Concat", *flat, axis=0)
            picks = np.where(picks < self.size, picks, picks - whole.size + self.size)
        self.storage.value = self.trace.take(source.value, picks)
        return self


def require_broadcast(x: Tensor, shape: Shape) -> None:
    for found, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        if found not in (1, wanted):
            raise SizeError(x, found, wanted, shape)


class Trace:
    """The graph so far."""

    def __init__(self, budget: Budget) -> None:
        self.builder, self.budget = Builder(), budget
        self.sources: dict[str, frozenset[str]] = {}
        self._numbers = itertools.count()

    def input(self, name: str, shape: Shape, dtype: Any = np.float32) -> Tensor:
        self.builder.declare(name, shape, dtype)
        self.sources[name] = frozenset([name])
        return Tensor(self, Storage(name))

    def constant(self, value: Any, name: str = "constant") -> Tensor:
        array = np.asarray(value)
        narrow = {"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"it has a {type(value).__name__} where a tensor belongs")
        with np.errstate(over="ignore"):
            array = array.astype(narrow, copy=False)
        self.builder.add_constant(name := self.new_name(name), array)
        return Tensor(self, Storage(name))

    def new_name(self, stem: str) -> str:
        return f"{stem.partition('#')[0]}#{next(self._numbers)}"

    def tensor(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else self.constant(value)

    def emit(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.emit_several(1, operator, *inputs, **attributes)[0]

    def emit_several(
        self, count: int, operator: str, *inputs: Any, **attributes: Any
    ) -> list[Tensor]:
        names = tuple("" if x is None else self.tensor(x).value for x in inputs)
        return [Tensor(self, Storage(x)) for x in self._add(count, operator, names, attributes)]

    def _add(
        self, count: int, operator: str, inputs: tuple[str, ...], attributes: dict[str, Any]
    ) -> tuple[str, ...]:
        self.budget.spend(50)  # A node takes far longer than a statement.
        outputs = tuple(self.new_name(operator) for _ in range(count))
        self.builder.add(Node(operator, inputs, outputs, attributes))
        if outputs[0] in self.builder.constants:
            self.budget.allocate(self.builder.types[outputs[0]].shape)
        sources = frozenset[str]().union(*(self.sources.get(x, ()) for x in inputs))
        self.sources |= dict.fromkeys(outputs, sources)
        return outputs

    def take(self, value: str, places: np.ndarray) -> str:
        """The elements of `value` at flat `places`, through the simplest nodes that give them."""
        if value in self.builder.constants:
            return self.constant(self.builder.constants[value].ravel()[places], value).value
        whole, flat = self.builder.types[value], places.ravel()
        start = int(flat[0]) if flat.size else 0
        if not np.array_equal(flat, np.arange(start, start + flat.size)):
            indices = self.constant(places).value
            return self._add(1, "Gather", (self._reshape(value, (whole.size,)), indices), {})[0]
        if flat.size < whole.size:
            row = value if whole.shape[-1] == whole.size else self._reshape(value, (whole.size,))
            span = {"starts": (start,), "ends": (start + flat.size,), "axes": (-1,)}
            (value,) = self._add(1, "Slice", (row,), span)
        return self._reshape(value, places.shape)

    def _reshape(self, value: str, shape: Shape) -> str:
        if self.builder.types[value].shape == shape:
            return value
        return self._add(1, "Reshape", (value,), {"shape": shape, "allowzero": 1})[0]
