"""From an imported graph to a `Flow`, in which each operator is spelt out on flat vectors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

from pdjax.errors import InputError
from pdjax.formats.export import steps as ir
from pdjax.formats.export.flat_values import FlowBuilder, Operand, Value, shape_of
from pdjax.formats.graph.cells import STATES
from pdjax.formats.graph.operators import along, padding_of
from pdjax.formats.graph.policy import GraphNetwork
from pdjax.formats.graph.program import RESHAPING, Node
from pdjax.formats.graph.weights import joined
from pdjax.policy.networks import Params

Rule = Callable[..., Any]  # It takes the builder, then the node's inputs and attributes.
# They only move the elements of their first input, to places that constants decide.
_MOVING = RESHAPING - {"Cast"} | {"Gather", "GatherElements", "Slice", "Split", "Tile", "Transpose"}
_WITH_TABLES = ("BatchNormalization", "Conv", "DequantizeLinear", "QuantizeLinear", *STATES)


def lower_graph(network: GraphNetwork, params: Params, outputs: int, offset: int) -> ir.Flow:
    """It gives the first `outputs` values, and keeps its memory from `offset` on."""
    program = joined(network.program, params)
    f = FlowBuilder(network.observation_space.size, program.memory_size)
    values: dict[str, Any] = {"": None, **program.constants}
    for each, x in zip(program.inputs, _inputs(f, network), strict=True):
        places = np.broadcast_to(x.places.reshape(each.shape), each.batch_shape + each.shape)
        values[each.name] = _cast(f, Value(x.register, places), each.dtype)
    start = 0
    for state in program.states:
        values[state.name] = f.memory[start : start + math.prod(state.shape)].reshape(*state.shape)
        start += math.prod(state.shape)
    for node in program.nodes:
        results = _lowered(f, node, [values[x] for x in node.inputs], program.types)
        listed = results if isinstance(results, list) else [results]
        values |= {name: x for name, x in zip(node.outputs, listed, strict=False) if name}
    result = f.value(values[network.output]).reshape(program.rows, -1)[0]
    if (choices := network.choices) is not None:
        entries, numbers = np.nonzero(choices.valid.reshape(-1, choices.valid.shape[-1]))
        result = f("Equal", result[entries], numbers + choices.start)
    return f.flow(result[:outputs], [values[state.next] for state in program.states], offset)


def _inputs(f: FlowBuilder, network: GraphNetwork) -> list[Value]:
    sizes = [math.prod(each.shape) for each in network.program.inputs]
    flat, size = f.inputs, f.inputs.shape[0]
    if sum(sizes) != size:  # A choice's number is linear in its one-hot code.
        f.require_room([size, size])
        codes = jnp.eye(size + 1, size, dtype=jnp.float32)
        fed = np.hstack([np.asarray(x, np.float32) for x in jax.vmap(network.feed)(codes)])
        flat = f.dense(flat, fed[:-1] - fed[-1], fed[-1])
    return [flat[end - size : end] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _lowered(f: FlowBuilder, node: Node, inputs: list[Any], types: Any) -> Any:
    def moved(x: Value, node: Node, *others: Any) -> list[Value]:
        results = node.run(*(jnp.asarray(each) for each in (x.places, *others))).values()
        return [Value(x.register, np.asarray(places)) for places in results]

    operator, attributes, kind = node.operator, node.attributes, types[node.outputs[0]].dtype
    if operator == "Concat":
        first, *others = f.joined(inputs)
        return moved(first, node, *(x.places for x in others))
    if operator == "ScatterND" and not isinstance(inputs[1], Value):
        x, updates = f.joined(inputs[::2])
        return moved(x, node, inputs[1], updates.places)
    if operator == "Pad":
        x, fill = f.joined([inputs[0], np.reshape(attributes.get("value", 0), ())])
        return moved(x, node._replace(attributes=attributes | {"value": fill.places}))
    if operator in _MOVING and not any(isinstance(x, Value) for x in inputs[1:]):
        return moved(
            f.value(inputs[0]),
            node._replace(outputs=tuple(map(str, range(len(node.outputs))))),
            *inputs[1:],
        )
    if operator in ("Div", "Pow", "ReduceMean") and kind != np.float32:
        return _cast(f, _RULES[operator](f, *inputs, **attributes), kind)
    tables = inputs[1:4] if operator in _WITH_TABLES else ()
    if operator not in _RULES or any(isinstance(x, Value) for x in tables):
        raise InputError(
            f"Cannot export this graph: the observation decides the weights or the indices of its "
            f"{operator}. Distil it into a built-in network and export that."
        )
    return _RULES[operator](f, *inputs, **attributes)


def _cast(f: FlowBuilder, x: Value, to: Any, **_: Any) -> Value:
    if to == np.float32:
        return x
    if to == np.bool_:
        return f("Sub", 1, f("Equal", x, 0))
    return f("Mul", f("Sign", x), f("Floor", f("Abs", x)))


def _remainder(f: FlowBuilder, a: Operand, b: Operand, fmod: int = 0) -> Value:
    quotient = f("Div", a, b)
    return f("Sub", a, f("Mul", _cast(f, quotient, np.int32) if fmod else f("Floor", quotient), b))


def _activation(name: str) -> Rule:
    return lambda f, x: f.step(ir.Activation(name), x)


def _below_zero(f: FlowBuilder, x: Value, other: Value) -> Value:
    return f("Where", f("Less", x, 0), other, x)


def _elu(f: FlowBuilder, x: Value, alpha: float = 1) -> Value:
    usual = f.step(ir.Activation("elu"), x)
    return usual if alpha == 1 else _below_zero(f, x, f("Mul", usual, alpha))


def _clip(f: FlowBuilder, x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else f("Max", x, min)
    return x if max is None else f("Min", x, max)


def _reduction(operator: str, before: Rule | None = None, after: Rule | None = None) -> Rule:
    """`after` is also given the count of the values in each result."""

    def rule(
        f: FlowBuilder, x: Value, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        over = axes if axes or noop_with_empty_axes else range(len(x.shape))
        result = f.reduce(operator, before(f, x) if before else x, over, bool(keepdims))
        return after(f, result, x.places.size // result.places.size) if after else result

    return rule


def _square(f: FlowBuilder, x: Value) -> Value:
    return f("Mul", x, x)


_mean = _reduction("ReduceSum", after=lambda f, total, count: f("Div", total, count))


def _log_sum_exp(f: FlowBuilder, x: Value, axes: Any = (), **options: Any) -> Value:
    top = _reduction("ReduceMax")(f, x, axes, **options | {"keepdims": 1})
    total = _reduction("ReduceSum")(f, f("Exp", f("Sub", x, top)), axes, **options)
    return f("Add", f("Log", total), top.reshape(*total.shape))


def _log_softmax(f: FlowBuilder, x: Value, axis: int = -1, trailing: bool = False) -> Value:
    return f("Sub", x, _log_sum_exp(f, x, range(len(x.shape))[axis:] if trailing else [axis]))


def _argmax(
    f: FlowBuilder, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    if not select_last_index:
        return f.reduce("ArgMax", x, [axis], bool(keepdims))
    flipped = x.moved(lambda places: np.flip(places, axis))
    return f("Sub", x.shape[axis] - 1, _argmax(f, flipped, axis, keepdims))


def _one_hot(f: FlowBuilder, x: Value, values: Any, depth: Any, axis: int = -1) -> Value:
    count = int(np.ravel(depth)[0])
    x = _below_zero(f, x := _cast(f, x, np.int32), f("Add", x, count))
    codes = f("Where", f("Equal", x[..., None], np.arange(count)), values[1], values[0])
    return codes.moved(lambda places: np.moveaxis(places, -1, axis))


def _gather(f: FlowBuilder, data: Operand, indices: Value, axis: int = 0) -> Value:
    """With indices that depend on the observation: each entry, where it is the one, summed."""
    data = f.value(data)
    axis, rank = axis % len(data.shape), len(indices.shape)
    chosen = _one_hot(f, indices, (0, 1), data.shape[axis])
    chosen = chosen[(..., *[None] * (len(data.shape) - axis - 1))]
    entries = data[(*[slice(None)] * axis, *[None] * rank)]
    return f.reduce("ReduceSum", f("Where", chosen, entries, 0), [axis + rank], keep=False)


def _transposed(x: Any, axes: Any = None) -> Any:
    return (
        x.moved(lambda places: places.transpose(axes))
        if isinstance(x, Value)
        else x.transpose(axes)
    )


def _matmul(f: FlowBuilder, a: Any, b: Any, bias: Any = None) -> Value:
    if isinstance(b, np.ndarray) and b.ndim == 2:
        if isinstance(bias, np.ndarray) and bias.shape in ((b.shape[1],), (1, b.shape[1])):
            return f.dense(a, b, bias.ravel())
        product = f.dense(a, b)
    elif len(shape_of(b)) == 1:
        product = f.reduce("ReduceSum", f("Mul", a, b), [-1], keep=False)
    else:
        terms = f("Mul", a[..., None], b if len(shape_of(a)) == 1 else b[..., None, :, :])
        product = f.reduce("ReduceSum", terms, [-2], keep=False)
    return product if bias is None else f("Add", product, bias)


def _gemm(f: FlowBuilder, a: Any, b: Any, c: Any = None, **options: Any) -> Value:
    a, b = (
        _transposed(x) if options.get(f"trans{name}") else x for name, x in (("A", a), ("B", b))
    )
    alpha, beta = options.get("alpha", 1), options.get("beta", 1)
    if (alpha, beta) == (1, 1):
        return _matmul(f, a, b, c)
    product = f("Mul", _matmul(f, a, b), alpha)
    return product if c is None else f("Add", product, f("Mul", c, beta))


def _windows(f: FlowBuilder, x: Operand, fill: float, size: Sequence[int], **options: Any) -> Value:
    """`[batch, channels, *positions, *size]`."""
    rank, sides = len(size), shape_of(x)[2:]
    strides, dilations = (options.get(name) or (1,) * rank for name in ("strides", "dilations"))
    spans = [(length - 1) * gap + 1 for length, gap in zip(size, dilations, strict=True)]
    pads = padding_of(options.get("auto_pad", "NOTSET"), options.get("pads", ()), rank)
    pads = lax.padtype_to_pads(sides, spans, strides, pads) if isinstance(pads, str) else pads
    x = f.value(x)
    if np.any(pads):
        x, blank = f.joined([x, fill])
        x = x.moved(lambda p: np.pad(p, [(0, 0), (0, 0), *pads], constant_values=blank.places))
    x = x.moved(lambda places: sliding_window_view(places, spans, tuple(range(2, 2 + rank))))
    x = x[(slice(None), slice(None), *(slice(None, None, step) for step in (*strides, *dilations)))]
    f.require_room(x.shape)
    return x


def _convolve(f: FlowBuilder, x: Any, kernel: Any, bias: Any = None, **options: Any) -> Value:
    rank, groups = kernel.ndim - 2, options.get("group", 1)
    patches = _windows(f, x, 0, kernel.shape[2:], **options)
    patches = patches.moved(lambda places: np.moveaxis(places, 1, 1 + rank))
    blocks = kernel.reshape(groups, len(kernel) // groups, -1)
    f.require_room([groups, kernel.size])
    whole = np.einsum("gok,gh->gkho", blocks, np.eye(groups, dtype=np.float32))
    maps = f.dense(
        patches.reshape(*patches.shape[: 1 + rank], -1), whole.reshape(-1, len(kernel)), bias
    )
    return maps.moved(lambda places: np.moveaxis(places, -1, 1))


def _max_pool(f: FlowBuilder, x: Value, kernel_shape: Any, **options: Any) -> Value:
    windows = _windows(f, x, -math.inf, kernel_shape, **options)
    return f.reduce("ReduceMax", windows, range(-len(kernel_shape), 0), keep=False)


def _average_pool(f: FlowBuilder, x: Value, kernel_shape: Any, **options: Any) -> Value:
    windows = _windows(f, x, 0, kernel_shape, **options)
    total = f.reduce("ReduceSum", windows, range(-len(kernel_shape), 0), keep=False)
    if options.get("count_include_pad"):
        return f("Div", total, math.prod(kernel_shape))
    # The padding comes after the values, in their register.
    inside = windows.places < (x.places.size if windows.register != x.register else np.inf)
    return f("Div", total, inside.sum(tuple(range(-len(kernel_shape), 0))))


def _batch_norm(f: FlowBuilder, x: Value, *vectors: Any, epsilon: float = 1e-5, **_: Any) -> Value:
    scale, bias, mean, variance = (along(v, x.places, 1) for v in vectors)
    spread = f("Sqrt", f("Add", variance, epsilon))
    return f("Add", f("Mul", f("Div", f("Sub", x, mean), spread), scale), bias)


def _quantize(
    f: FlowBuilder, x: Value, scale: Any, zero: Any = None, axis: int = 1, **_: Any
) -> Value:
    zero = np.zeros((), np.uint8) if zero is None else zero
    levels = f(
        "Add", f("Round", f("Div", x, along(scale, x.places, axis))), along(zero, x.places, axis)
    )
    return _clip(f, levels, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)


def _dequantize(f: FlowBuilder, x: Value, scale: Any, zero: Any = None, axis: int = 1) -> Value:
    centred = x if zero is None else f("Sub", x, along(zero, x.places, axis))
    return f("Mul", centred, along(scale, x.places, axis))


def _rms_norm(
    f: FlowBuilder, x: Value, scale: Any, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Value:
    square = _mean(f, _square(f, x), range(len(x.shape))[axis:])
    return f("Mul", f("Div", x, f("Sqrt", f("Add", square, epsilon))), scale)


def _layer_norm(
    f: FlowBuilder, x: Value, scale: Any, bias: Any = None, axis: int = -1, **options: Any
) -> Value:
    centred = f("Sub", x, _mean(f, x, range(len(x.shape))[axis:]))
    result = _rms_norm(f, centred, scale, axis, **options)
    return result if bias is None else f("Add", result, bias)


def _advance(
    f: FlowBuilder, operator: str, drive: Value, echo: Rule, states: list[Value], **options: Any
) -> list[Value]:
    """One step of a cell, whose gates lie side by side in the last axis."""
    h, units = states[0], states[0].shape[-1]

    def gate(x: Value, index: int, activation: str | None = None) -> Value:
        part = x[..., index * units : (index + 1) * units]
        return f.step(ir.Activation(activation), part) if activation else part

    echoed = echo(h)
    sums = f("Add", drive, echoed)
    if operator == "RNN":
        return [gate(sums, 0, "relu" if "Relu" in options.get("activations", ()) else "tanh")]
    first, second = gate(sums, 0, "sigmoid"), gate(sums, 1, "sigmoid")
    if operator == "LSTM":
        kept = f("Mul", gate(sums, 2, "sigmoid"), states[1])
        cell = f("Add", kept, f("Mul", first, gate(sums, 3, "tanh")))
        return [f("Mul", second, gate(cell, 0, "tanh")), cell]
    if options.get("linear_before_reset"):
        reset = f("Mul", second, gate(echoed, 2))
    else:
        reset = gate(echo(f("Mul", second, h)), 2)
    new = gate(f("Add", gate(drive, 2), reset), 0, "tanh")
    return [f("Add", new, f("Mul", first, f("Sub", h, new)))]


def _recurrent(
    operator: str, f: FlowBuilder, x: Any, w: Any, r: Any, *others: Any, **options: Any
) -> list[Value]:
    """Unrolled over its sequence."""
    b, _, *starts = (*others, *[None] * 4)[: 2 + len(STATES[operator])]
    swap = (1, 0, 2) if options.get("layout") else (0, 1, 2)
    x, biases = _transposed(f.value(x), swap), np.zeros((len(r), 2, r.shape[1]), np.float32)
    biases = biases if b is None else b.reshape(biases.shape)
    zeros = np.zeros((len(r), x.shape[1], r.shape[2]))
    first = [f.value(zeros if h is None else _transposed(h, swap)) for h in starts]
    outputs, lasts = [], []
    for way in range(len(r)):
        drives, states = f.dense(x, w[way].T, biases[way, 0]), [h[way] for h in first]
        echo = functools.partial(f.dense, kernel=r[way].T, bias=biases[way, 1])
        order, shown = -1 if way or options.get("direction") == "reverse" else 1, []
        for step in range(x.shape[0])[::order]:
            states = _advance(f, operator, drives[step], echo, states, **options)
            shown.append(states[0])
        outputs.append(_stacked(f, shown[::order]))
        lasts.append(states)
    y = _transposed(_stacked(f, outputs), (2, 1, 0, 3) if options.get("layout") else (1, 0, 2, 3))
    return [y, *(_transposed(_stacked(f, each), swap) for each in zip(*lasts, strict=True))]


def _stacked(f: FlowBuilder, values: Sequence[Value]) -> Value:
    values = f.joined(values)
    return Value(values[0].register, np.stack([x.places for x in values]))


def _folding(operator: str) -> Rule:
    return lambda f, *inputs: functools.reduce(functools.partial(f, operator), inputs)


_RULES: dict[str, Rule] = {
    **{name: lambda f, *inputs, name=name: f(name, *inputs) for name in ir.ELEMENTWISE},
    **{name: functools.partial(_recurrent, name) for name in STATES},
    **{x: _activation(x.lower()) for x in ("HardSwish", "Mish", "Relu", "Sigmoid", "Tanh")},
    **{x: _activation(x.lower()) for x in ("Softplus", "Softsign")},
    **{name: _reduction(name) for name in ir.REDUCTIONS if name != "ArgMax"},
    **{name: _folding(name) for name in ("Max", "Min")},
    "And": _folding("Mul"),
    "ArgMax": _argmax,
    "ArgMin": lambda f, x, **options: _argmax(f, f("Neg", x), **options),
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Celu": lambda f, x, alpha=1: f("Mul", _elu(f, f("Div", x, alpha)), alpha),
    "Clip": _clip,
    "Conv": _convolve,
    "DequantizeLinear": _dequantize,
    "Elu": _elu,
    "Gather": _gather,
    "Gelu": lambda f, x, approximate="none": f.step(
        ir.Activation("gelu_tanh" if approximate == "tanh" else "gelu"), x
    ),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda f, x: _mean(f, x, range(2, len(x.shape))),
    "HardSigmoid": lambda f, x, alpha=0.2, beta=0.5: _clip(
        f, f("Add", f("Mul", x, alpha), beta), 0, 1
    ),
    "IsNaN": lambda f, x: f("Sub", 1, f("Equal", x, x)),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda f, x, alpha=0.01: _below_zero(f, x, f("Mul", x, alpha)),
    "LogSoftmax": _log_softmax,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "Mod": _remainder,
    "Not": lambda f, x: f("Sub", 1, x),
    "OneHot": _one_hot,
    "Or": _folding("Max"),
    "PRelu": lambda f, x, slopes: _below_zero(f, x, f("Mul", x, slopes)),
    "QuantizeLinear": _quantize,
    "RMSNormalization": _rms_norm,
    "Reciprocal": lambda f, x: f("Div", 1, x),
    "ReduceL1": _reduction("ReduceSum", lambda f, x: f("Abs", x)),
    "ReduceL2": _reduction("ReduceSum", _square, lambda f, total, _: f("Sqrt", total)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMean": _mean,
    "ReduceSumSquare": _reduction("ReduceSum", _square),
    "Selu": lambda f, x, alpha=1.6732632, gamma=1.050701: f("Mul", _elu(f, x, alpha), gamma),
    "Softmax": lambda f, x, **options: f("Exp", _log_softmax(f, x, **options)),
    "Sum": _folding("Add"),
    "Swish": lambda f, x, alpha=1: f(
        "Mul", x, f.step(ir.Activation("sigmoid"), x if alpha == 1 else f("Mul", x, alpha))
    ),
}
