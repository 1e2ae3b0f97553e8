"""torch's layers, as ONNX's."""

import functools
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from pdjax.formats.torchscript.arithmetic import (
    Operation,
    add,
    divide,
    multiply,
    reduce,
    require_evaluation,
    where,
)
from pdjax.formats.torchscript.layout import concatenate, reshape
from pdjax.formats.torchscript.tensors import SizeError, Tensor, Trace, UnsupportedError

Ints = Sequence[int]
# For each cell: its operator, its attributes, and torch's gates in ONNX's order.
_CELLS: dict[str, tuple[str, dict[str, Any], list[int]]] = {
    "gru": ("GRU", {"linear_before_reset": 1}, [1, 0, 2]),
    "lstm": ("LSTM", {}, [0, 3, 1, 2]),
    "rnn_relu": ("RNN", {"activations": ("Relu",)}, [0]),
    "rnn_tanh": ("RNN", {}, [0]),
}


def _require_size(x: Tensor, axis: int, wanted: int) -> None:
    if x.shape[axis] != wanted:
        raise SizeError(x, x.shape[axis], wanted)


def _linear(g: Trace, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_size(x, -1, weight.shape[1])
    rows = reshape(g, x, [x.size // x.shape[-1], x.shape[-1]])
    result = g.emit("Gemm", rows, weight, *filter(None, [bias]), transB=1)
    return reshape(g, result, [*x.shape[:-1], weight.shape[0]])


def _matmul(g: Trace, a: Tensor, b: Tensor) -> Tensor:
    inner = -min(b.ndim, 2)
    _require_size(*((a, -1, b.shape[inner]) if a.sources else (b, inner, a.shape[-1])))
    return g.emit("MatMul", a, b)


def _addmm(g: Trace, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    _require_size(a, -1, b.shape[0])
    return g.emit("Gemm", a, b, c, alpha=float(alpha), beta=float(beta))


def _einsum(g: Trace, equation: str, tensors: Sequence[Tensor], path: Any = None) -> Tensor:
    """As a product over all the letters, summed."""
    given, arrow, kept = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow or "." in given or any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError(f"has the einsum {equation}")
    letters = [*dict.fromkeys(kept + "".join(terms))]

    def aligned(term: str, places: np.ndarray) -> np.ndarray:
        ordered = places.transpose([term.index(x) for x in letters if x in term])
        return np.expand_dims(ordered, [i for i, x in enumerate(letters) if x not in term])

    pairs = zip(terms, tensors, strict=True)
    factors = [x.rearranged(functools.partial(aligned, term)) for term, x in pairs]
    product = functools.reduce(functools.partial(multiply, g), factors)
    summed = range(len(kept), len(letters))
    return reduce("ReduceSum", g, product, summed) if summed else product


def _each(value: int | Ints, rank: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values


def _convolve(
    g: Trace,
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None = None,
    stride: int | Ints = 1,
    padding: int | Ints | str = 0,
    dilation: int | Ints = 1,
    groups: int = 1,
) -> Tensor:
    if x.ndim != kernel.ndim:
        raise ValueError(f"a convolution needs {kernel.ndim} axes, and is given {x.shape}")
    _require_size(x, 1, kernel.shape[1] * groups)
    rank = x.ndim - 2
    window: dict[str, Any] = {"strides": _each(stride, rank), "dilations": _each(dilation, rank)}
    if isinstance(padding, str):
        window["auto_pad"] = {"same": "SAME_UPPER", "valid": "VALID"}[padding]
    else:
        window["pads"] = 2 * _each(padding, rank)
    return g.emit("Conv", x, kernel, *filter(None, [bias]), group=groups, **window)


def _traced_convolution(g: Trace, *arguments: Any) -> Tensor:
    x, kernel, bias, stride, padding, dilation, transposed, _, groups = arguments[:9]
    if transposed:
        raise UnsupportedError("has a transposed convolution")
    return _convolve(g, x, kernel, bias, stride, padding, dilation, groups)


def _window(rank: int, size: Ints, stride: Ints, padding: Ints, ceil_mode: bool) -> dict[str, Any]:
    if ceil_mode:
        raise UnsupportedError("pools with ceil_mode")
    steps = _each(stride or size, rank)
    return {"kernel_shape": _each(size, rank), "strides": steps, "pads": 2 * _each(padding, rank)}


def _max_pool(
    g: Trace,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    window = _window(x.ndim - 2, size, stride, padding, ceil_mode)
    return g.emit("MaxPool", x, dilations=_each(dilation, x.ndim - 2), **window)


def _average_pool(
    g: Trace,
    x: Tensor,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    if divisor is not None:
        raise UnsupportedError("pools with a divisor_override")
    window = _window(x.ndim - 2, size, stride, padding, ceil_mode)
    return g.emit("AveragePool", x, count_include_pad=int(count_include_pad), **window)


def _adaptive(pool: Operation) -> Operation:
    def operation(g: Trace, x: Tensor, sizes: int | Ints) -> Any:
        pairs = list(zip(x.shape[2:], _each(sizes, x.ndim - 2), strict=True))
        if any(length % size for length, size in pairs):
            raise ValueError("pdjax pools adaptively only over windows of one size")
        return pool(g, x, [length // size for length, size in pairs])

    return operation


def _scaled(g: Trace, operator: str, x: Tensor, shape: Ints, *terms: Any, epsilon: float) -> Tensor:
    for axis, wanted in enumerate(shape, -len(shape)):
        _require_size(x, axis, wanted)
    scale, *bias = terms
    scale = np.ones(()) if scale is None else scale
    given = filter(None, bias)
    return g.emit(operator, x, scale, *given, axis=-len(shape), epsilon=float(epsilon))


def _layer_norm(
    g: Trace,
    x: Tensor,
    shape: Ints,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _scaled(g, "LayerNormalization", x, shape, scale, bias, epsilon=eps)


def _rms_norm(g: Trace, x: Tensor, shape: Ints, scale: Any = None, eps: Any = None) -> Tensor:
    epsilon = np.finfo(np.float32).eps if eps is None else eps
    return _scaled(g, "RMSNormalization", x, shape, scale, epsilon=float(epsilon))


def _group_norm(
    g: Trace,
    x: Tensor,
    groups: int,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    grouped = reshape(g, x, [x.shape[0], groups, -1])
    result = reshape(g, _layer_norm(g, grouped, grouped.shape[-1:], eps=eps), x.shape)
    for combine, term in ((multiply, scale), (add, bias)):
        if term is not None:
            result = combine(g, result, reshape(g, term, [-1, *[1] * (x.ndim - 2)]))
    return result


def _batch_norm(g: Trace, x: Tensor, *arguments: Any) -> Tensor:
    scale, bias, mean, variance, training, _, eps = arguments[:7]
    require_evaluation(training)
    _require_size(x, 1, mean.size)
    terms = np.ones(mean.size) if scale is None else scale, bias or np.zeros(mean.size)
    return g.emit("BatchNormalization", x, *terms, mean, variance, epsilon=float(eps))


def _attention(
    g: Trace,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    require_evaluation(dropout)
    scores = _matmul(g, query, key.rearranged(lambda x: x.swapaxes(-1, -2)))
    scores = divide(g, scores, math.sqrt(query.shape[-1]) if scale is None else 1 / scale)
    if is_causal:
        mask = g.constant(np.tril(np.ones(scores.shape[-2:], bool)))
    if mask is not None:
        is_flags = mask.dtype == np.bool_
        scores = where(g, mask, scores, -math.inf) if is_flags else add(g, scores, mask)
    return _matmul(g, g.emit("Softmax", scores, axis=-1), value)


def _layer(
    g: Trace, cell: str, x: Tensor, states: Sequence[Tensor], ways: Sequence[Sequence[Tensor]]
) -> list[Tensor]:
    """The outputs and the last states. Each direction in `ways` has two weights, then biases."""
    operator, attributes, order = _CELLS[cell]

    def table(*positions: int) -> Tensor:
        parts = [way[i].known("a cell's weights") for way in ways for i in positions]
        g.budget.allocate([len(parts), parts[0].size])
        gates = np.stack([part.reshape(len(order), -1)[order] for part in parts])
        return g.constant(gates.reshape(len(ways), -1, *parts[0].shape[1:]), "cell")

    _require_size(x, -1, ways[0][0].shape[1])
    tables = table(0), table(1), table(2, 3) if len(ways[0]) > 2 else None
    direction = "bidirectional" if len(ways) > 1 else "forward"
    y, *last = g.emit_several(
        1 + len(states), operator, x, *tables, None, *states, direction=direction, **attributes
    )
    return [y.rearranged(lambda y: y.swapaxes(1, 2).reshape(*x.shape[:2], -1)), *last]


def _require_states(states: Sequence[Tensor], shape: tuple[int, ...]) -> None:
    for state in states:
        if state.shape != shape:
            raise SizeError(state, state.size, math.prod(shape), shape)


def _recurrent(cell: str, g: Trace, x: Tensor, given: Any, *arguments: Any) -> tuple[Tensor, ...]:
    weights, has_biases, depth, dropout, train, bidirectional, batch_first = arguments
    require_evaluation(train and dropout and depth > 1)
    states, count, each = list(given) if cell == "lstm" else [given], 1 + bidirectional, 2
    each += 2 * has_biases
    if len(weights) != depth * count * each:
        raise UnsupportedError("has an LSTM with a proj_size")
    if x.ndim != 3:
        raise ValueError(f"a recurrent layer needs 3 axes, and is given {x.shape}")
    _require_size(x, -1, weights[0].shape[1])
    x = x.rearranged(lambda x: x.swapaxes(0, 1)) if batch_first else x
    _require_states(states, (depth * count, x.shape[1], weights[1].shape[1]))
    lasts = []
    for first in range(0, depth * count, count):
        own = [h.rearranged(itemgetter(slice(first, first + count))) for h in states]
        ways = [weights[i * each : (i + 1) * each] for i in range(first, first + count)]
        x, *last = _layer(g, cell, x, own, ways)
        lasts.append(last)
    x = x.rearranged(lambda x: x.swapaxes(0, 1)) if batch_first else x
    return x, *(concatenate(g, h) if depth > 1 else h[0] for h in zip(*lasts, strict=True))


def _cell(cell: str, g: Trace, x: Tensor, given: Any, *weights: Tensor | None) -> Any:
    states, tables = list(given) if cell == "lstm" else [given], [w for w in weights if w]
    _require_size(x, -1, tables[0].shape[1])
    _require_states(states, (x.shape[0], tables[1].shape[1]))
    x, *states = (each.rearranged(lambda x: x[None]) for each in (x, *states))
    last = [h.rearranged(lambda h: h[0]) for h in _layer(g, cell, x, states, [tables])[1:]]
    return tuple(last) if cell == "lstm" else last[0]


def _glu(g: Trace, x: Tensor, dim: int = -1) -> Tensor:
    a, b = (Tensor(g, x.storage, half) for half in np.split(x.places, 2, dim))
    return g.emit("Mul", a, g.emit("Sigmoid", b))


OPERATIONS: dict[str, Operation] = {
    **{name: functools.partial(_recurrent, name) for name in _CELLS},
    **{f"{name}_cell": functools.partial(_cell, name) for name in _CELLS},
    **dict.fromkeys(("bmm", "matmul", "mm", "mv"), _matmul),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "_convolution_mode"), _convolve),
    **dict.fromkeys(("convolution", "_convolution"), _traced_convolution),
    **dict.fromkeys(("avg_pool1d", "avg_pool2d"), _average_pool),
    **dict.fromkeys(("max_pool1d", "max_pool2d"), _max_pool),
    **dict.fromkeys(("adaptive_avg_pool1d", "adaptive_avg_pool2d"), _adaptive(_average_pool)),
    **dict.fromkeys(  # Their indices are seldom used.
        ("adaptive_max_pool1d", "adaptive_max_pool2d"),
        lambda g, x, sizes: (_adaptive(_max_pool)(g, x, sizes), None),
    ),
    "addmm": _addmm,
    "batch_norm": _batch_norm,
    "einsum": _einsum,
    "glu": _glu,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
}
