"""A policy's deterministic action as a list of plain steps, each from flat floats to flat floats.

Every export is written from this list, so no writer knows about networks or heads.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pdjax.formats.export.layout import Field
from pdjax.policy.recurrent import Cell
from pdjax.policy.spaces import Discrete

NORM_EPSILON = 1e-6  # Flax's.
# By ONNX's names. A comparison gives 0 or 1.
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
ELEMENTWISE = (
    *("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Where", *COMPARISONS),
    *("Abs", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Round", "Sign", "Sin"),
    "Sqrt",
)
REDUCTIONS = ("ArgMax", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum")


@dataclasses.dataclass(frozen=True)
class Gather:
    indices: np.ndarray


@dataclasses.dataclass(frozen=True)
class OneHot:
    """Copies real fields and codes each choice; a number that is no choice gives zeros."""

    fields: list[Field]


@dataclasses.dataclass(frozen=True)
class Affine:
    """`(x - center) * scale + offset`."""

    center: ArrayLike = 0.0
    scale: ArrayLike = 1.0
    offset: ArrayLike = 0.0

    def terms(self) -> list[tuple[str, np.ndarray]]:
        """The operators that change anything, in order, with their operands."""
        return _unless_neutral(("-", self.center, 0), ("*", self.scale, 1), ("+", self.offset, 0))


@dataclasses.dataclass(frozen=True)
class Clip:
    low: ArrayLike
    high: ArrayLike

    def terms(self) -> list[tuple[str, np.ndarray]]:
        """As for `Affine`; "<" replaces whatever is less than its operand."""
        return _unless_neutral(("<", self.low, -np.inf), (">", self.high, np.inf))


@dataclasses.dataclass(frozen=True)
class Dense:
    """`((x * input_scales) @ kernel) * scales + bias`. Only an int8 kernel has scales."""

    kernel: np.ndarray
    bias: np.ndarray | None = None
    scales: np.ndarray | None = None
    input_scales: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Convolution:
    """`dense` on each `[side, side, channels]` patch. The result has its channels last."""

    dense: Dense
    image: tuple[int, int, int]  # Height, width and channels, however they are stored.
    channels_first: bool
    side: int
    stride: int

    @property
    def result(self) -> tuple[int, int, int]:
        height, width = ((length - self.side) // self.stride + 1 for length in self.image[:2])
        return height, width, self.dense.kernel.shape[1]


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str


@dataclasses.dataclass(frozen=True)
class Norm:
    """Divides by the root mean square, after subtracting the mean if `centered`."""

    centered: bool


@dataclasses.dataclass(frozen=True)
class Leading:
    """Applies `steps` to the first `size` values; the rest follow the result unchanged."""

    size: int
    steps: list["Step"]


@dataclasses.dataclass(frozen=True)
class Choose:
    """For each choice, the number of the first of its highest scores."""

    space: Discrete


@dataclasses.dataclass(frozen=True)
class History:
    """The latest frames of `size` values, oldest first. It keeps them at the start of memory."""

    frames: int
    size: int
    padding: np.ndarray | None  # All the earlier frames at an episode's start; None for its first.


@dataclasses.dataclass(frozen=True)
class Recur:
    """A cell's output, then its inputs. Its state lies in memory from `offset`."""

    cell: Cell
    units: int
    offset: int
    from_input: Dense
    from_state: Dense


class Span(NamedTuple):
    register: int
    start: int
    size: int


class Operation(NamedTuple):
    """It gives `size` values.

    Its kind is a step; "Constant"; "Join", which sets its operands side by side; one of
    `ELEMENTWISE`; or one of `REDUCTIONS`, over equal runs of its operand.
    """

    kind: "Step | str"
    operands: tuple[Span | np.ndarray, ...]
    size: int


@dataclasses.dataclass(frozen=True)
class Flow:
    """Steps that branch and join. Each operation fills the register that is its key.

    Register 0 is the input, and 1 is the memory from `offset` on, which `next_memory` replaces.
    """

    operations: dict[int, Operation]
    result: int
    next_memory: int | None
    offset: int
    input_size: int
    memory_size: int


Step = (
    Gather
    | Flow
    | OneHot
    | History
    | Affine
    | Clip
    | Recur
    | Dense
    | Convolution
    | Activation
    | Norm
    | Leading
    | Choose
)


def _unless_neutral(*terms: tuple[str, ArrayLike, float]) -> list[tuple[str, np.ndarray]]:
    """An operand that is the same everywhere becomes a scalar."""
    kept: list[tuple[str, Any]] = []
    for operator, operand, neutral in terms:
        values = np.asarray(operand, np.float32)
        if (values != neutral).any():
            kept.append((operator, values if len(np.unique(values)) > 1 else values.ravel()[0]))
    return kept
