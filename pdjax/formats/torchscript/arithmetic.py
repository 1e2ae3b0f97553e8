"""torch's elementwise operations and reductions, as ONNX's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdjax.formats.torchscript.tensors import SizeError, Tensor, Trace, UnsupportedError

Operation = Callable[..., Any]  # It takes the trace, then torch's arguments.
Axes = int | Sequence[int] | None
_TYPES = {0: np.uint8, 11: np.bool_}
_TYPES |= dict.fromkeys((1, 2, 3, 4), np.int32) | dict.fromkeys((5, 6, 7, 15), np.float32)


def type_of(code: int) -> Any:
    """By torch's number for it."""
    return _TYPES[code]


def code_of(dtype: np.dtype[Any]) -> int:
    return {"b": 11, "u": 0, "i": 4, "f": 6}[dtype.kind]


def alike(g: Trace, *values: Any, least: Any = np.bool_) -> list[Tensor]:
    """As tensors of one type, which broadcast."""
    tensors = [g.tensor(value) for value in values]
    for x in sorted(tensors, key=lambda x: not x.sources):
        for other in tensors:
            for found, wanted in zip(x.shape[::-1], other.shape[::-1], strict=False):
                if found != wanted and 1 not in (found, wanted):
                    raise SizeError(max(x, other, key=_blame), *_sizes(x, other, found, wanted))
    dtype = max([np.dtype(least), *(x.dtype for x in tensors)], key=lambda x: "buif".index(x.kind))
    return [x.cast(dtype) for x in tensors]


def _blame(x: Tensor) -> tuple[bool, int]:
    """An input whose size is not yet known is tried with a large one."""
    return bool(x.sources), x.size


def _sizes(x: Tensor, other: Tensor, own: int, others: int) -> tuple[int, int]:
    return (own, others) if _blame(x) >= _blame(other) else (others, own)


def _direct(operator: str, least: Any = np.bool_, **attributes: Any) -> Operation:
    return lambda g, *values: g.emit(operator, *alike(g, *values, least=least), **attributes)


def _real(operator: str, **attributes: Any) -> Operation:
    return _direct(operator, np.float32, **attributes)


def _logical(operator: str) -> Operation:
    return lambda g, *values: g.emit(operator, *(g.tensor(x).cast(np.bool_) for x in values))


def _bitwise(operator: str) -> Operation:
    def operation(g: Trace, *values: Any) -> Tensor:
        if any(g.tensor(x).dtype != np.bool_ for x in values):
            raise UnsupportedError("works on the bits of integers")
        return g.emit(operator, *values)

    return operation


def _rounding(operator: str) -> Operation:
    return lambda g, x: g.emit(operator, x) if x.dtype == np.float32 else x.copy()


multiply, _divide = _direct("Mul"), _real("Div")


def add(g: Trace, a: Any, b: Any, alpha: float = 1) -> Tensor:
    return g.emit("Add", *alike(g, a, b if alpha == 1 else multiply(g, b, alpha)))


def subtract(g: Trace, a: Any, b: Any, alpha: float = 1) -> Tensor:
    return g.emit("Sub", *alike(g, a, b if alpha == 1 else multiply(g, b, alpha)))


def _truncate(g: Trace, x: Tensor) -> Tensor:
    return g.emit("Mul", g.emit("Sign", x), _rounding("Floor")(g, g.emit("Abs", x)))


def divide(g: Trace, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    quotient: Tensor = _divide(g, a, b)
    if rounding_mode is None:
        return quotient
    whole = g.emit("Floor", quotient) if rounding_mode == "floor" else _truncate(g, quotient)
    return whole.cast(alike(g, a, b)[0].dtype)


def _remainder(mode: str) -> Operation:
    return lambda g, a, b: subtract(g, a, multiply(g, divide(g, a, b, mode), b))


def _clamp(g: Trace, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None and max is not None:
        return g.emit("Clip", *alike(g, x, min, max))
    return g.emit("Max" if max is None else "Min", *alike(g, x, min if max is None else max))


def where(g: Trace, condition: Tensor, a: Any, b: Any) -> Tensor:
    alike(g, condition, a, b)
    return g.emit("Where", condition.cast(np.bool_), *alike(g, a, b))


def _above(g: Trace, x: Tensor, limit: float) -> Tensor:
    return g.emit("Greater", x, float(limit))


def _elu(g: Trace, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if (scale, input_scale) != (1, 1):
        raise UnsupportedError("scales an ELU")
    return g.emit("Elu", x, alpha=float(alpha))


def _softplus(g: Trace, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    scaled = x if beta == 1 else multiply(g, x, beta)
    smooth = g.emit("Softplus", scaled)
    smooth = smooth if beta == 1 else divide(g, smooth, beta)
    # From 20 on, float32 cannot tell the two apart.
    return smooth if threshold >= 20 else where(g, _above(g, scaled, threshold), x, smooth)


def _prelu(g: Trace, x: Tensor, slopes: Tensor) -> Tensor:
    return g.emit("PRelu", x, slopes.rearranged(lambda s: s.reshape(-1, *[1] * (x.ndim - 2))))


def _rrelu(
    g: Trace, x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> Tensor:
    require_evaluation(training)
    return g.emit("LeakyRelu", x, alpha=(lower + upper) / 2)


def require_evaluation(training: Any) -> None:
    if training:
        raise UnsupportedError("was traced in training mode, without model.eval()")


def _dropout(g: Trace, x: Tensor, p: float, train: bool) -> Tensor:
    require_evaluation(train and p)
    return x


def _nan_to_num(
    g: Trace, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Tensor:
    largest = float(np.finfo(np.float32).max)
    for sign, value in ((1, posinf), (-1, neginf)):
        is_infinite = g.emit("Equal", x, sign * math.inf)
        x = where(g, is_infinite, sign * largest if value is None else value, x)
    return where(g, g.emit("IsNaN", x), nan or 0.0, x)


def _atan2(g: Trace, y: Tensor, x: Tensor) -> Tensor:
    turn = where(g, g.emit("Less", y, 0.0), -math.pi, math.pi)
    angle = g.emit("Atan", where(g, g.emit("Equal", y, 0.0), 0.0, divide(g, y, x)))
    return where(g, g.emit("Less", x, 0.0), add(g, angle, turn), angle)


def reduce(
    operator: str, g: Trace, x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    x = x.cast(type_of(dtype)) if dtype is not None else alike(g, x, least=np.int32)[0]
    return g.emit(operator, x, axes=_axes(dim), keepdims=int(keepdim))


def _axes(dim: Axes) -> tuple[int, ...]:
    return (dim,) if isinstance(dim, int) else tuple(dim or ())


def _argmax(g: Trace, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x = x.rearranged(np.ravel) if dim is None else x
    return g.emit("ArgMax", x, axis=dim or 0, keepdims=int(keepdim))


def _extreme(name: str) -> Operation:
    def operation(g: Trace, x: Tensor, other: Any = None, keepdim: bool = False) -> Any:
        if isinstance(other, Tensor):
            return g.emit(name, *alike(g, x, other))
        found = reduce(f"Reduce{name}", g, x, other, keepdim)
        if other is None:
            return found
        return found, _argmax(g, x if name == "Max" else g.emit("Neg", x), other, keepdim)

    return operation


def _norm(
    g: Trace, x: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if p in (2, None):
        return reduce("ReduceL2", g, x, dim, keepdim)
    sizes = g.emit("Abs", x)
    if p == math.inf:
        return reduce("ReduceMax", g, sizes, dim, keepdim)
    total = reduce("ReduceSum", g, g.emit("Pow", sizes, float(p)), dim, keepdim)
    return g.emit("Pow", total, 1 / p)


def _matrix_or_vector_norm(g: Trace, x: Tensor, p: Any = None, dim: Axes = None, *rest: Any) -> Any:
    if p is not None and len(_axes(dim) or x.shape) > 1:
        raise UnsupportedError("takes the norm of a matrix")
    return _norm(g, x, p, dim, *rest)


def variance(
    g: Trace,
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Tensor:
    if type(dim) is bool:  # The form without axes.
        return variance(g, x, None, dim)
    centred = subtract(g, x, reduce("ReduceMean", g, x, dim, True))
    total = reduce("ReduceSumSquare", g, centred, dim, keepdim)
    return divide(g, total, x.size / total.size - (unbiased if correction is None else correction))


def _truth(operator: str) -> Operation:
    return lambda g, x, *over: reduce(operator, g, x.cast(np.bool_), *over).cast(np.bool_)


def _softmax(operator: str) -> Operation:
    return lambda g, x, dim, dtype=None: g.emit(operator, x, axis=dim)


def _power(g: Trace, x: Any, exponent: Any) -> Tensor:
    x, exponent = alike(g, x, exponent)
    return g.emit("Pow", x, exponent)


_REAL = "Atan Cos Erf Exp Log Mish Reciprocal Selu Sigmoid Sin Sqrt Tanh"
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual"}
_REDUCTIONS = {"amax": "Max", "amin": "Min", "logsumexp": "LogSumExp", "mean": "Mean"}
_REDUCTIONS |= {"prod": "Prod", "sum": "Sum"}
OPERATIONS: dict[str, Operation] = {
    **{name.lower(): _real(name) for name in _REAL.split()},
    **{name.lower(): _direct(name) for name in ("Abs", "Neg", "Relu", "Sign")},
    **{name.lower(): _rounding(name) for name in ("Ceil", "Floor", "Round")},
    **{name: _direct(operator) for name, operator in (_COMPARISONS | {"lt": "Less"}).items()},
    **{name: functools.partial(reduce, f"Reduce{x}") for name, x in _REDUCTIONS.items()},
    **{f"logical_{name.lower()}": _logical(name) for name in ("And", "Not", "Or")},
    **{f"bitwise_{name.lower()}": _bitwise(name) for name in ("And", "Not", "Or")},
    **{f"__{name.lower()}__": _bitwise(name) for name in ("And", "Or")},
    **dict.fromkeys(("alpha_dropout", "dropout", "feature_dropout"), _dropout),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("div", "divide", "true_divide"), divide),
    **dict.fromkeys(("mul", "multiply"), multiply),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("sub", "subtract"), subtract),
    "add": add,
    "all": _truth("ReduceMin"),
    "any": _truth("ReduceMax"),
    "argmax": _argmax,
    "argmin": lambda g, x, *over: _argmax(g, g.emit("Neg", x), *over),
    "atan2": _atan2,
    "celu": lambda g, x, alpha=1: g.emit("Celu", x, alpha=float(alpha)),
    "clamp_max": lambda g, x, limit: _clamp(g, x, max=limit),
    "clamp_min": _clamp,
    "elu": _elu,
    "expm1": lambda g, x: subtract(g, g.emit("Exp", x), 1),
    "floor_divide": lambda g, a, b: divide(g, a, b, "floor"),
    "fmod": _remainder("trunc"),
    "frobenius_norm": lambda g, x, *over: _norm(g, x, 2, *over),
    "gelu": lambda g, x, approximate="none": g.emit("Gelu", x, approximate=approximate),
    "hardshrink": lambda g, x, by=0.5: where(g, _above(g, g.emit("Abs", x), by), x, 0),
    "hardsigmoid": _real("HardSigmoid", alpha=1 / 6),
    "hardswish": _real("HardSwish"),
    "hardtanh": lambda g, x, low=-1, high=1: _clamp(g, x, low, high),
    "isnan": _real("IsNaN"),
    "leaky_relu": lambda g, x, slope=0.01: g.emit("LeakyRelu", x, alpha=float(slope)),
    "lerp": lambda g, a, b, share: add(g, a, multiply(g, subtract(g, b, a), share)),
    "linalg_norm": _matrix_or_vector_norm,
    "log1p": lambda g, x: g.emit("Log", add(g, x, 1.0)),
    "log_sigmoid": lambda g, x: g.emit("Neg", g.emit("Softplus", g.emit("Neg", x))),
    "log_softmax": _softmax("LogSoftmax"),
    "masked_fill": lambda g, x, mask, value: where(g, mask, value, x),
    "max": _extreme("Max"),
    "maximum": _direct("Max"),
    "min": _extreme("Min"),
    "minimum": _direct("Min"),
    "nan_to_num": _nan_to_num,
    "ne": lambda g, a, b: g.emit("Not", g.emit("Equal", *alike(g, a, b))),
    "pow": _power,
    "prelu": _prelu,
    "relu6": lambda g, x: _clamp(g, x, 0, 6),
    "remainder": _remainder("floor"),
    "rrelu": _rrelu,
    "rsqrt": lambda g, x: g.emit("Reciprocal", g.emit("Sqrt", x)),
    "rsub": lambda g, a, b, alpha=1: subtract(g, b, a, alpha),
    "silu": _real("Swish"),
    "softmax": _softmax("Softmax"),
    "softplus": _softplus,
    "softshrink": lambda g, x, by=0.5: subtract(g, x, _clamp(g, x, -by, by)),
    "square": lambda g, x: multiply(g, x, x),
    "std": lambda g, *values, **named: g.emit("Sqrt", variance(g, *values, **named)),
    "threshold": lambda g, x, limit, value: where(g, _above(g, x, limit), x, value),
    "trunc": _truncate,
    "var": variance,
    "where": where,
}
