"""From the bytes of an ONNX file to the part of its graph that gives the action."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pdjax.errors import InputError
from pdjax.formats.files import read_input
from pdjax.formats.limits import MAX_PARTS, require_within
from pdjax.formats.onnx.operators import OPERATORS
from pdjax.formats.onnx.program import (
    MAX_STATIC_SIZE,
    Guard,
    Input,
    Node,
    Program,
    checked_total,
    needed_for,
)
from pdjax.formats.onnx.wire import require_few_fields

MAX_FILE_BYTES, MAX_NODES = 2**30, 10_000
_STANDARD_DOMAINS = ("", "ai.onnx")
_RECURRENT = {"GRU", "LSTM", "Loop", "RNN", "Scan"}
_RANDOM = re.compile("Random.*|Bernoulli|Multinomial")
_ACTION_NAME = re.compile("((deterministic|continuous|discrete)_)*actions?", re.I)
_SIDE_OUTPUT_NAME = re.compile(r"values?|vf?|log_?probs?|(log_?)?(std|sigma)s?", re.I)

Value = onnx.ValueInfoProto


def parse(path: Path) -> tuple[Program, dict[str, str]]:
    """The program, not yet folded, and the file's metadata."""
    data = read_input(path, MAX_FILE_BYTES)
    require_few_fields(data, onnx.ModelProto.DESCRIPTOR)
    model = onnx.ModelProto.FromString(data)
    graph = model.graph
    opsets = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
    if not (opsets and graph.output):
        raise ValueError("it has no ONNX graph with an opset")
    nodes = list(itertools.islice(_nodes(graph), MAX_NODES + 1))
    if sum(max(len(node.outputs), 1) for node in nodes) > MAX_NODES:
        raise InputError(
            f"it has over the limit of {MAX_NODES:,} nodes. Check that it is the right file."
        )
    require_within("inputs of nodes", sum(len(node.inputs) for node in nodes), 10 * MAX_NODES)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    outputs = _possible_actions(list(graph.output))
    output = outputs[0].name
    nodes, needed = needed_for(output, nodes)
    inputs = [x for x in graph.input if x.name in needed and x.name not in stored]
    require_within("inputs and outputs", len(inputs) + len(graph.output), MAX_PARTS)
    operators = {node.operator for node in nodes}
    _check_feed_forward(operators, inputs, [x for x in graph.output if x.name != output])
    if len(outputs) > 1:
        raise InputError(
            f"it is unclear which of its outputs {', '.join(x.name for x in outputs)} is the "
            'action. Export that one as "action", or keep only it with onnx.utils.extract_model.'
        )
    _check_operators(operators)
    read = tuple(_input(each) for each in sorted(inputs, key=lambda x: x.name))
    if not read:
        raise InputError(f"its output {output} reads no observation. Export the policy again.")
    tensors = _Tensors(path)
    constants = {name: tensors.read(tensor) for name, tensor in stored.items() if name in needed}
    program = Program(
        read, tuple(_decoded(n, tensors, opsets[0]) for n in nodes), constants, output
    )
    return program, {entry.key: entry.value for entry in model.metadata_props}


def _declared_shape(value: Value) -> list[int | None]:
    return [
        dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim
    ]


def _declared_dtype(value: Value) -> np.dtype[Any]:
    return _jax_dtype(value.type.tensor_type.elem_type)


def _jax_dtype(element_type: int) -> np.dtype[Any]:
    """Every float is read as float32, and wide integers as int32."""
    name = onnx.TensorProto.DataType.Name(element_type)
    if name in ("BFLOAT16", "DOUBLE", "FLOAT", "FLOAT16"):
        return np.dtype(np.float32)
    if name in ("BOOL", "INT8", "INT16", "UINT8", "UINT16"):
        return np.dtype(name.lower())
    if name in ("INT32", "INT64", "UINT32", "UINT64"):
        return np.dtype(np.int32)
    raise InputError(f"it holds values of type {name}. Export it in float32 or int8.")


def _is_wide(value: Value) -> bool:
    return bool(set(_declared_shape(value)[1:]) - {1})


def _possible_actions(outputs: list[Value]) -> list[Value]:
    """The output that is named as an action, or those that are no value or log-probability."""
    candidates = [x for x in outputs if not _SIDE_OUTPUT_NAME.fullmatch(x.name)] or outputs
    if named := [x for x in candidates if _ACTION_NAME.fullmatch(x.name)]:
        return named
    not_scalar = [x for x in candidates if _is_wide(x) or _declared_dtype(x).kind != "f"]
    # Stable-Baselines3 gives the action, a column of values and a vector of log-probabilities.
    like_sb3 = [len(_declared_shape(x)) for x in outputs[1:]] == [2, 1]
    return not_scalar or (candidates[:1] if like_sb3 else candidates)


def _check_feed_forward(operators: set[str], inputs: list[Value], others: list[Value]) -> None:
    """A recurrent cell can be spelt out, and then shows as an output shaped like a second input."""
    shapes = [_declared_shape(x)[1:] for x in inputs if _is_wide(x) and len(inputs) > 1]
    signs = sorted(operators & _RECURRENT) or [
        f"its output {x.name} is shaped like an input"
        for x in others
        if _declared_shape(x)[1:] in shapes and not _SIDE_OUTPUT_NAME.fullmatch(x.name)
    ]
    if signs:
        raise InputError(
            f"it is recurrent ({', '.join(signs)}), and pdjax reads only feed-forward ONNX. "
            "Rewrite it as a JAX function for pdjax.from_function, with memory=."
        )


def _check_operators(operators: set[str]) -> None:
    if random := sorted(filter(_RANDOM.fullmatch, operators)):
        raise InputError(
            f"its action is random ({', '.join(random)}). Export the deterministic action, as "
            "with deterministic=True in Stable-Baselines3."
        )
    if unknown := sorted(operators - OPERATORS.keys()):
        raise InputError(
            f"its action needs operators that pdjax does not have: {', '.join(unknown)}. Export it "
            "without them, or rewrite it as a JAX function for pdjax.from_function."
        )


def _input(value: Value) -> Input:
    """The first axis is the batch, except in a lone vector of several numbers."""
    declared = _declared_shape(value)
    batch, *shape = declared or [None]
    if None in shape or not value.type.tensor_type.HasField("shape"):
        raise InputError(
            f"the size of its input {value.name} is not fixed. Export it with only the batch "
            "axis left free."
        )
    unbatched = not declared or (not shape and batch not in (None, 1))
    sizes = tuple(filter(None, declared if unbatched else shape))
    return Input(value.name, () if unbatched else (batch or 1,), sizes, _declared_dtype(value))


def _nodes(graph: onnx.GraphProto, guards: tuple[Guard, ...] = ()) -> Iterator[Node]:
    """With both branches of each If in its place. torch writes one to squeeze a free batch."""
    for proto in graph.node:
        prefix = "" if proto.domain in _STANDARD_DOMAINS else f"{proto.domain}."
        operator, attributes = prefix + proto.op_type, {x.name: x for x in proto.attribute}
        if operator != "If":
            yield Node(operator, tuple(proto.input), tuple(proto.output), attributes, guards)
            continue
        for name, truth in (("then_branch", True), ("else_branch", False)):
            branch, inner = attributes[name].g, (*guards, (proto.input[0], truth))
            for tensor in branch.initializer:
                value = onnx.helper.make_attribute("value", tensor)
                yield Node("Constant", (), (tensor.name,), {"value": value}, inner)
            yield from _nodes(branch, inner)
            for given, output in zip(branch.output, proto.output, strict=True):
                yield Node("Identity", (given.name,), (output,), {}, inner)


class _Tensors:
    """Reads one model's arrays, within the limits on their sizes."""

    def __init__(self, model: Path) -> None:
        self._model, self._folder, self._total = model, model.parent.resolve(), 0

    def read(self, tensor: onnx.TensorProto) -> np.ndarray:
        dtype = _jax_dtype(tensor.data_type)
        self._total = checked_total({tensor.name: tensor.dims}, self._total)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array = self._read_external(tensor)
        else:
            array = onnx.numpy_helper.to_array(tensor)
        if dtype == np.int32:  # A slice to the end is written as the largest int64.
            array = np.clip(array, -(2**31), 2**31 - 1)
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(dtype)

    def _is_linked_like_the_model(self, location: str) -> bool:
        """The Hub's cache links all of a repository's files into one folder."""
        links = self._folder / self._model.name, self._folder / location
        if not all(
            x.is_symlink() and x.parent.resolve().is_relative_to(self._folder) for x in links
        ):
            return False
        return len({(x.parent / x.readlink()).parent.resolve() for x in links}) == 1

    def _read_external(self, tensor: onnx.TensorProto) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries["location"]
        file = (self._folder / location).resolve()
        if not file.is_relative_to(self._folder) and not self._is_linked_like_the_model(location):
            raise InputError(
                f"it keeps weights in {location}, which leads outside its own folder. Put that "
                "file itself beside it, or export a single file."
            )
        if not file.is_file():
            raise InputError(f"its weights file {location} is missing. Put that file beside it.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        size = abs(math.prod(tensor.dims)) * dtype.itemsize
        with file.open("rb") as opened:
            opened.seek(int(entries.get("offset", 0)))
            data = opened.read(size)
        if len(data) < size:
            raise InputError(f"its weights file {location} is truncated. Copy that file again.")
        return np.frombuffer(data, dtype).reshape(tensor.dims)


def _decoded(node: Node, tensors: _Tensors, opset: int) -> Node:
    """With attributes as plain values, in the form that `OPERATORS` take."""
    attributes: dict[str, Any] = {}
    for name, proto in node.attributes.items():
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.TensorProto):
            value = tensors.read(value)
        elif isinstance(value, bytes):
            value = value.decode()
        elif isinstance(value, list) and node.operator != "Constant":
            require_within(f"entries in a node's {name}", len(value), MAX_STATIC_SIZE)
        attributes[name] = tuple(value) if isinstance(value, list) else value
    if node.operator == "Cast":
        attributes["to"] = _jax_dtype(attributes["to"])
    if node.operator == "Split":
        attributes["num_outputs"] = len(node.outputs)
    if node.operator in ("LogSoftmax", "Softmax") and opset < 13:  # Over all the later axes too.
        attributes = {"axis": 1, "trailing": True} | attributes
    if node.operator == "Constant":
        ((name, value),) = attributes.items()
        if name.startswith(("value_float", "value_int")):
            kind = onnx.TensorProto.FLOAT if "float" in name else onnx.TensorProto.INT64
            tensor = onnx.helper.make_tensor(name, kind, np.shape(value), np.ravel(value))
            attributes = {"value": tensors.read(tensor)}
    return node._replace(attributes=attributes)
