"""The ONNX operators that pdjax reads, as JAX functions of their inputs and attributes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pdjax.formats.graph import cells
from pdjax.policy.networks import ACTIVATIONS

Operator = Callable[..., Any]  # Gives one array, or a list of them.
Ints = Sequence[int]


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    return lax.div(*jnp.broadcast_arrays(a, b))


def _over_inputs(combine: Callable[[Array, Array], Array]) -> Operator:
    return lambda *inputs: functools.reduce(combine, inputs)


def _dropout(x: Array, *, ratio: float = 0.5, training_mode: bool = False, seed: int = 0) -> Array:
    if training_mode and ratio:
        raise ValueError("it is random in training mode; export after model.eval()")
    return x


def _reduction(reduce: Operator) -> Operator:
    def operator(
        x: Array, *, axes: Ints = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        over = tuple(axes) if axes or noop_with_empty_axes else None
        return reduce(x, axis=over, keepdims=bool(keepdims))

    return operator


def _sum_of_squares(x: Array, **where: Any) -> Array:
    return jnp.square(x).sum(**where)


def _argmax(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    if select_last_index:
        return x.shape[axis] - 1 - _argmax(jnp.flip(x, axis), axis=axis, keepdims=keepdims)
    return jnp.argmax(x, axis, keepdims=bool(keepdims))


def _softmax(normalize: Operator) -> Operator:
    def operator(x: Array, *, axis: int = -1, trailing: bool = False) -> Array:
        return normalize(x, _axes_from(x, axis) if trailing else axis)

    return operator


def _axes_from(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(x.ndim)[axis:])


def along(vector: Any, x: Any, axis: int) -> Any:
    """A vector, or a scalar, shaped to broadcast along one axis of `x`."""
    if vector.size == 1:
        return vector.reshape(())
    return vector.reshape(-1, *(1,) * (len(_axes_from(x, axis)) - 1))


def _reshape(x: Array, *, shape: Ints, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape)])


def _split(
    x: Array, *, num_outputs: int, axis: int = 0, split: Ints | None = None
) -> Sequence[Array]:
    sizes = split or [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    return jnp.split(x, np.minimum(np.cumsum(sizes[:-1]), x.shape[axis]).tolist(), axis)


def _slice(
    x: Array, *, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[i], ends[i], steps[i] if steps else 1)
    return x[tuple(index)]


def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    covered = [slice(n) for n in indices.shape]  # NumPy would broadcast the other axes.
    covered[axis] = slice(None)
    return jnp.take_along_axis(x[tuple(covered)], indices, axis)


def _scatter(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    _require_default(reduction=reduction == "none")
    return x.at[tuple(jnp.moveaxis(indices, -1, 0))].set(updates)


def _pad(
    x: Array, *, pads: Ints, value: float = 0, axes: Ints | None = None, mode: str = "constant"
) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    for axis, (before, after) in zip(axes or range(x.ndim), _pairs(pads), strict=True):
        widths[axis] = before, after, 0
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value, x.dtype).reshape(()), widths)
    too_wide = any(max(width) > length for width, length in zip(widths, x.shape, strict=True))
    if mode not in ("edge", "reflect", "wrap") or too_wide:
        raise ValueError(f"pdjax cannot pad by {pads} in the mode {mode}")
    return jnp.pad(x, [width[:2] for width in widths], mode)


def _pairs(pads: Ints) -> list[tuple[int, int]]:
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _require_default(**is_default: bool) -> None:
    if changed := [name for name, default in is_default.items() if not default]:
        raise ValueError(f"pdjax supports only its default {' and '.join(changed)}")


def _constant_of_shape(*, shape: Ints, value: np.ndarray | None = None) -> Array:
    return jnp.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


def _range(*, start: float, limit: float, delta: float) -> Array:
    return start + delta * lax.iota(jnp.int32, max(math.ceil((limit - start) / delta), 0))


def _one_hot(indices: Array, values: Array, *, depth: Ints | float, axis: int = -1) -> Array:
    count, indices = int(np.ravel(depth)[0]), indices.astype(jnp.int32)
    indices = jnp.where(indices < 0, indices + count, indices)
    return jnp.where(jax.nn.one_hot(indices, count, axis=axis, dtype=bool), values[1], values[0])


def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def padding_of(auto_pad: str, pads: Ints, rank: int) -> Any:
    if auto_pad == "NOTSET":
        return _pairs(pads or (0, 0) * rank)
    return auto_pad.removesuffix("_UPPER")


def _convolve(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    rank = x.ndim - 2
    maps = lax.conv_general_dilated(
        x,
        kernel,
        strides or (1,) * rank,
        padding_of(auto_pad, pads, rank),
        rhs_dilation=dilations,
        feature_group_count=group,
    )
    return maps if bias is None else maps + along(bias, maps, 1)


def _pool(
    x: Array,
    start: float,
    combine: Operator,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Array:
    _require_default(ceil_mode=not ceil_mode, dilations=set(dilations) <= {1})
    rank = len(kernel_shape)
    padding = padding_of(auto_pad, pads, rank)
    padding = padding if isinstance(padding, str) else [(0, 0), (0, 0), *padding]
    steps = (1, 1, *(strides or (1,) * rank))
    return lax.reduce_window(x, start, combine, (1, 1, *kernel_shape), steps, padding)


def _average_pool(x: Array, *, count_include_pad: int = 0, **window: Any) -> Array:
    total, inside = (_pool(each, 0.0, lax.add, **window) for each in (x, jnp.ones_like(x)))
    return total / (math.prod(window["kernel_shape"]) if count_include_pad else inside)


def _batch_norm(
    x: Array,
    *vectors: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Array:
    _require_default(training_mode=not training_mode)
    scale, bias, mean, variance = (along(vector, x, 1) for vector in vectors)
    return (x - mean) * lax.rsqrt(variance + epsilon) * scale + bias


def _rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(_axes_from(x, axis), keepdims=True) + epsilon) * scale


def _layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, **options: Any
) -> Array:
    centred = x - x.mean(_axes_from(x, axis), keepdims=True)
    return _rms_norm(centred, scale, axis=axis, **options) + (0 if bias is None else bias)


def _quantize(
    x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1, saturate: int = 1
) -> Array:
    zero = jnp.zeros((), jnp.uint8) if zero is None else zero
    levels = jnp.round(x / along(scale, x, axis)) + along(zero, x, axis)
    limits = jnp.iinfo(zero.dtype)
    return jnp.clip(levels, limits.min, limits.max).astype(zero.dtype)


def _dequantize(x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1) -> Array:
    offset = 0 if zero is None else along(zero, x, axis)
    return (x.astype(jnp.float32) - offset) * along(scale, x, axis)


OPERATORS: dict[str, Operator] = {
    # Arithmetic and logic.
    "Abs": jnp.abs,
    "Add": jnp.add,
    "And": jnp.logical_and,
    "Atan": jnp.arctan,
    "Ceil": jnp.ceil,
    "Clip": jnp.clip,
    "Cos": jnp.cos,
    "Div": _divide,
    "Equal": jnp.equal,
    "Erf": lax.erf,
    "Exp": jnp.exp,
    "Floor": jnp.floor,
    "Greater": jnp.greater,
    "GreaterOrEqual": jnp.greater_equal,
    "IsNaN": jnp.isnan,
    "Less": jnp.less,
    "LessOrEqual": jnp.less_equal,
    "Log": jnp.log,
    "Max": _over_inputs(jnp.maximum),
    "Min": _over_inputs(jnp.minimum),
    "Mod": lambda a, b, fmod=0: jnp.fmod(a, b) if fmod else jnp.mod(a, b),
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Not": jnp.logical_not,
    "Or": jnp.logical_or,
    "Pow": lambda x, exponent: jnp.power(x, exponent).astype(x.dtype),
    "Reciprocal": jnp.reciprocal,
    "Round": jnp.round,
    "Sign": jnp.sign,
    "Sin": jnp.sin,
    "Sqrt": jnp.sqrt,
    "Sub": jnp.subtract,
    "Sum": _over_inputs(jnp.add),
    "Where": jnp.where,
    # Activations.
    "Celu": jax.nn.celu,
    "Dropout": _dropout,
    "Elu": jax.nn.elu,
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": ACTIVATIONS["hardswish"],
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "LogSoftmax": _softmax(jax.nn.log_softmax),
    "Mish": ACTIVATIONS["mish"],
    "PRelu": jax.nn.leaky_relu,
    "Relu": ACTIVATIONS["relu"],
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * jax.nn.elu(x, alpha),
    "Sigmoid": ACTIVATIONS["sigmoid"],
    "Softmax": _softmax(jax.nn.softmax),
    "Softplus": ACTIVATIONS["softplus"],
    "Softsign": ACTIVATIONS["softsign"],
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "Tanh": jnp.tanh,
    # Reductions.
    "ArgMax": _argmax,
    "ArgMin": lambda x, **options: _argmax(-x, **options),
    "ReduceL1": _reduction(lambda x, **where: jnp.abs(x).sum(**where)),
    "ReduceL2": _reduction(lambda x, **where: jnp.sqrt(_sum_of_squares(x, **where))),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "ReduceMax": _reduction(jnp.max),
    "ReduceMean": _reduction(jnp.mean),
    "ReduceMin": _reduction(jnp.min),
    "ReduceProd": _reduction(jnp.prod),
    "ReduceSum": _reduction(jnp.sum),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    # Shapes, types and indexing.
    "Cast": lambda x, to, saturate=1: x.astype(to),
    "CastLike": lambda x, like, saturate=1: x.astype(like.dtype),
    "Concat": lambda *inputs, axis: jnp.concatenate(inputs, axis),
    "Constant": lambda value: value,
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda x, shape: jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "Identity": lambda x: x,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int32),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(axes),
    "Tile": lambda x, repeats: jnp.tile(x, repeats),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, axes),
    # Layers.
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _convolve,
    "DequantizeLinear": _dequantize,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(_axes_from(x, 2), keepdims=True),
    "GRU": cells.gru,
    "LayerNormalization": _layer_norm,
    "LSTM": cells.lstm,
    "MatMul": jnp.matmul,
    "MaxPool": functools.partial(_pool, start=-math.inf, combine=lax.max),
    "QuantizeLinear": _quantize,
    "RMSNormalization": _rms_norm,
    "RNN": cells.rnn,
}

# Inputs that JAX must know while tracing, by position, with the attribute that each is passed as.
# Older opsets wrote most of them as those attributes, so one function serves every opset.
STATIC_INPUTS: dict[str, dict[int, str]] = {
    "ConstantOfShape": {0: "shape"},
    "Dropout": {1: "ratio", 2: "training_mode"},
    "Expand": {1: "shape"},
    "OneHot": {1: "depth"},
    "Pad": {1: "pads", 2: "value", 3: "axes"},
    "Range": {0: "start", 1: "limit", 2: "delta"},
    "Reshape": {1: "shape"},
    "Slice": {1: "starts", 2: "ends", 3: "axes", 4: "steps"},
    "Split": {1: "split"},
    "Squeeze": {1: "axes"},
    "Tile": {1: "repeats"},
    "Unsqueeze": {1: "axes"},
    **{name: {1: "axes"} for name in OPERATORS if name.startswith("Reduce")},
}
