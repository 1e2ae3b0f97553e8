"""Steps as an ONNX model, in operators that runtimes have had since 2020."""

import json
import math
from collections.abc import Callable
from typing import Any, assert_never

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from pdjax.formats.descriptions import METADATA_KEY, describe_spaces
from pdjax.formats.export import steps as ir
from pdjax.formats.export.layout import fields, flat_size, memory_size
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Discrete, Group, Shape

_OPSET, _IR_VERSION = 13, 7  # Those of ONNX 1.8.
_OPERATORS = {"-": "Sub", "*": "Mul", "+": "Add", "<": "Max", ">": "Min"}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.weight_bytes = 0
        self.next_memory: list[str] = []  # Its parts, in order.

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and give its output. An input is a name, or else a constant."""
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        output = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def part(self, x: str, start: int, stop: int = 2**31 - 1) -> str:
        return self("Slice", x, [start], [stop], [1])

    def _constant(self, value: Any) -> str:
        """Python's floats become float32, and its lists are shapes or axes."""
        dtype = np.int64 if isinstance(value, list) else getattr(value, "dtype", np.float32)
        array = np.asarray(value, dtype)
        self.weight_bytes += array.nbytes if isinstance(value, np.ndarray) else 0
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)


def _gelu(g: _Graph, x: str, odd: str) -> str:
    return g("Mul", g("Mul", x, g("Add", odd, 1.0)), 0.5)


def _gelu_tanh(g: _Graph, x: str) -> str:
    cubic = g("Add", x, g("Mul", g("Mul", g("Mul", x, x), x), 0.044715))
    return _gelu(g, x, g("Tanh", g("Mul", cubic, math.sqrt(2 / math.pi))))


_ACTIVATIONS: dict[str, Callable[[_Graph, str], str]] = {
    "elu": lambda g, x: g("Elu", x),
    "gelu": lambda g, x: _gelu(g, x, g("Erf", g("Div", x, math.sqrt(2)))),
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda g, x: g("HardSigmoid", x, alpha=1 / 6),
    "hardswish": lambda g, x: g("Mul", x, g("HardSigmoid", x, alpha=1 / 6)),
    "hardtanh": lambda g, x: g("Clip", x, -1.0, 1.0),
    "identity": lambda g, x: x,
    "leaky_relu": lambda g, x: g("LeakyRelu", x),
    "mish": lambda g, x: g("Mul", x, g("Tanh", g("Softplus", x))),
    "relu": lambda g, x: g("Relu", x),
    "relu6": lambda g, x: g("Clip", x, 0.0, 6.0),
    "selu": lambda g, x: g("Selu", x),
    "sigmoid": lambda g, x: g("Sigmoid", x),
    "silu": lambda g, x: g("Mul", x, g("Sigmoid", x)),
    "softplus": lambda g, x: g("Softplus", x),
    "softsign": lambda g, x: g("Softsign", x),
    "tanh": lambda g, x: g("Tanh", x),
}


def write(policy: Policy, steps: list[ir.Step]) -> tuple[bytes, int]:
    """The model, and how many of its bytes are weights and other tables."""
    seen, acted = policy.observation_space, policy.action_space
    obs_shape = (flat_size(seen),) if isinstance(seen, Group) else seen.shape
    g = _Graph()
    x = _apply_all(g, "obs" if len(obs_shape) == 1 else g("Flatten", "obs"), steps)
    if len(acted.shape) != 1:
        g("Reshape", x, [-1, *acted.shape])
    g.nodes[-1].output[0] = "action"
    action_type = TensorProto.INT64 if isinstance(acted, Discrete) else TensorProto.FLOAT
    inputs, outputs = [_port("obs", obs_shape)], [_port("action", acted.shape, action_type)]
    if g.next_memory:
        g("Concat", *g.next_memory, axis=1)
        g.nodes[-1].output[0] = "next_memory"
        inputs.append(_port("memory", (memory_size(policy),)))
        outputs.append(_port("next_memory", (memory_size(policy),)))
    graph = helper.make_graph(g.nodes, "policy", inputs, outputs, g.constants)
    model = helper.make_model(
        graph,
        producer_name="pdjax",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    description = {
        **describe_spaces(policy),
        "obs_fields": [{"keys": f.keys, "offset": f.offset, "size": f.size} for f in fields(seen)],
    }
    helper.set_model_props(model, {METADATA_KEY: json.dumps(description, default=np.generic.item)})
    return model.SerializeToString(), g.weight_bytes


def _port(name: str, shape: Shape, kind: int = TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])


def _apply_all(g: _Graph, x: str, steps: list[ir.Step]) -> str:
    for step in steps:
        x = _apply(g, x, step)
    return x


def _apply(g: _Graph, x: str, step: ir.Step) -> str:
    match step:
        case ir.Gather():
            return g("Gather", x, step.indices.tolist(), axis=1)
        case ir.History():
            return _history(g, x, step)
        case ir.Recur():
            return _recur(g, x, step)
        case ir.Flow():
            return _flow(g, x, step)
        case ir.OneHot():
            return _one_hot(g, x, step)
        case ir.Clip() if [np.ndim(bound) for _, bound in step.terms()] == [0, 0]:
            return g("Clip", x, *(bound for _, bound in step.terms()))
        case ir.Affine() | ir.Clip():
            for operator, operand in step.terms():
                x = g(_OPERATORS[operator], x, operand)
            return x
        case ir.Dense():
            return g("Gemm", x, *_parameters(g, step, step.kernel, (-1,)))
        case ir.Convolution():
            return _convolve(g, x, step)
        case ir.Activation():
            return _ACTIVATIONS[step.name](g, x)
        case ir.Norm():
            x = g("Sub", x, g("ReduceMean", x, axes=[1])) if step.centered else x
            square = g("ReduceMean", g("Mul", x, x), axes=[1])
            return g("Div", x, g("Sqrt", g("Add", square, ir.NORM_EPSILON)))
        case ir.Leading():
            result = _apply_all(g, g.part(x, 0, step.size), step.steps)
            return g("Concat", result, g.part(x, step.size), axis=1)
        case ir.Choose():
            return _choose(g, x, step.space)
        case _:
            assert_never(step)


def _parameters(g: _Graph, dense: ir.Dense, kernel: np.ndarray, scales_shape: Shape) -> list[Any]:
    """The layer's `kernel`, laid out for its operator, and any bias."""
    weights: Any = kernel
    if dense.scales is not None:
        # Given a DequantizeLinear, onnxruntime rounds the layer's inputs too, and actions change.
        weights = g(
            "Mul", g("Cast", kernel, to=TensorProto.FLOAT), dense.scales.reshape(scales_shape)
        )
    if dense.input_scales is not None:
        weights = g("Mul", weights, dense.input_scales[:, None])
    return [weights] if dense.bias is None else [weights, dense.bias]


def _one_hot(g: _Graph, x: str, step: ir.OneHot) -> str:
    parts = []
    for _, space, offset, size in step.fields:
        if not isinstance(space, Discrete):
            parts.append(g.part(x, offset, offset + size))
            continue
        for position, count in enumerate(np.ravel(space.count), offset):
            numbers = np.arange(space.start, space.start + count).astype(np.float32)
            matches = g("Equal", g.part(x, position, position + 1), numbers)
            parts.append(g("Cast", matches, to=TensorProto.FLOAT))
    return g("Concat", *parts, axis=1)


def _history(g: _Graph, x: str, step: ir.History) -> str:
    size = (step.frames - 1) * step.size
    first = g("Equal", g.part("memory", size, size + 1), 0.0)
    past = g("Tile", x, [1, step.frames - 1]) if step.padding is None else step.padding
    earlier = g("Where", first, past, g.part("memory", 0, size))
    frames = g("Concat", earlier, x, axis=1)
    one = g("Max", g("Cast", first, to=TensorProto.FLOAT), 1.0)  # For each row of the batch.
    g.next_memory += [g.part(frames, step.size), one]
    return frames


def _recur(g: _Graph, x: str, step: ir.Recur) -> str:
    def block(x: str, index: int, offset: int = 0) -> str:
        return g.part(x, offset + index * step.units, offset + (index + 1) * step.units)

    output = block("memory", 0, step.offset)
    drive, echo = _apply(g, x, step.from_input), _apply(g, output, step.from_state)
    sums = g("Add", drive, echo)
    first, second = (g("Sigmoid", block(sums, index)) for index in (0, 1))
    if step.cell == "gru":
        new = g("Tanh", g("Add", block(drive, 2), g("Mul", first, block(echo, 2))))
        state = [g("Add", new, g("Mul", second, g("Sub", output, new)))]
    else:
        kept = g("Mul", second, block("memory", 1, step.offset))
        cell = g("Add", kept, g("Mul", first, g("Tanh", block(sums, 2))))
        state = [g("Mul", g("Sigmoid", block(sums, 3)), g("Tanh", cell)), cell]
    g.next_memory += state
    return g("Concat", state[0], x, axis=1)


def _flow(g: _Graph, x: str, step: ir.Flow) -> str:
    registers = {0: (x, step.input_size)}
    if step.next_memory is not None:
        registers[1] = g.part("memory", step.offset), step.memory_size

    def read(operand: ir.Span | np.ndarray) -> Any:
        if not isinstance(operand, ir.Span):
            return operand
        name, size = registers[operand.register]
        is_whole = operand.size == size
        return name if is_whole else g.part(name, operand.start, operand.start + operand.size)

    for register, (kind, operands, size) in step.operations.items():
        registers[register] = _operate(g, x, kind, [*map(read, operands)], size), size
    if step.next_memory is not None:
        g.next_memory.append(registers[step.next_memory][0])
    return g("Identity", registers[step.result][0])  # The last node is named as the action.


def _operate(g: _Graph, x: str, kind: ir.Step | str, operands: list[Any], size: int) -> str:
    if not isinstance(kind, str):
        return _apply(g, operands[0], kind)
    if kind == "Join":
        return g("Concat", *operands, axis=1)
    if kind == "Constant":  # For each row of the batch.
        return g("Expand", operands[0], g("Shape", g.part(x, 0, 1)))
    if kind == "Where":
        flags = g("Cast", operands[0], to=TensorProto.BOOL)
        return g("Where", flags, *operands[1:])
    if kind in ir.REDUCTIONS:
        runs = g("Reshape", operands[0], [0, size, -1])
        if kind == "ReduceSum":
            return g(kind, runs, [2], keepdims=0)
        result = g(kind, runs, keepdims=0, **{"axis": 2} if kind == "ArgMax" else {"axes": [2]})
    else:
        result = g(kind, *operands)
    is_real = kind not in ("ArgMax", *ir.COMPARISONS)
    return result if is_real else g("Cast", result, to=TensorProto.FLOAT)


def _convolve(g: _Graph, x: str, step: ir.Convolution) -> str:
    height, width, channels = step.image
    if step.channels_first:
        x = g("Reshape", x, [-1, channels, height, width])
    else:
        x = g("Transpose", g("Reshape", x, [-1, *step.image]), perm=[0, 3, 1, 2])
    kernel = step.dense.kernel.reshape(step.side, step.side, channels, -1).transpose(3, 2, 0, 1)
    parameters = _parameters(g, step.dense, kernel, (-1, 1, 1, 1))
    x = g("Conv", x, *parameters, kernel_shape=[step.side] * 2, strides=[step.stride] * 2)
    return g("Flatten", g("Transpose", x, perm=[0, 2, 3, 1]))


def _choose(g: _Graph, x: str, space: Discrete) -> str:
    if space.shape:
        ends = np.cumsum(space.count).tolist()
        spans = zip([0, *ends], ends, strict=False)
        x = g("Concat", *(g("ArgMax", g.part(x, *span), axis=1) for span in spans), axis=1)
    else:
        x = g("ArgMax", x, axis=1)
    return g("Add", x, [space.start]) if space.start else x
