"""From the bytes of an ONNX file to the part of its graph that gives the action."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from pdjax.errors import InputError, for_interface
from pdjax.formats.descriptions import METADATA_KEY
from pdjax.formats.files import read_input
from pdjax.formats.graph.operators import OPERATORS
from pdjax.formats.graph.program import (
    MAX_NODES,
    MAX_STATIC_SIZE,
    Guard,
    Node,
    Program,
    checked_total,
)
from pdjax.formats.graph.wiring import Port, Wiring, connect
from pdjax.formats.limits import require_within
from pdjax.formats.onnx.keys import with_keys_beside
from pdjax.formats.onnx.wire import require_few_fields

MAX_FILE_BYTES = 2**30
_STANDARD_DOMAINS = ("", "ai.onnx")
_RANDOM = re.compile("Random.*|Bernoulli|Multinomial")

Value = onnx.ValueInfoProto


def parse(path: Path, wiring: Wiring) -> tuple[Program, dict[str, str]]:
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
    inputs = [_port(x) for x in graph.input if x.name not in stored]
    outputs = [*map(_port, graph.output)]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if METADATA_KEY not in metadata:  # Settings beside pdjax's export are for its original.
        wiring = with_keys_beside(path, inputs, outputs, wiring.with_settings_beside(path))
    program = connect(nodes, inputs, outputs, wiring)
    _check_operators({node.operator for node in program.nodes})
    tensors, needed = _Tensors(path), program.reads
    program = dataclasses.replace(
        program,
        constants={name: tensors.read(x) for name, x in stored.items() if name in needed},
        nodes=tuple(_decoded(node, tensors, opsets[0]) for node in program.nodes),
    )
    return program, metadata


def _port(value: Value) -> Port:
    """What is not a tensor of a known type matters only if the action needs it."""
    declared = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
    dtype = _jax_dtype(declared.elem_type or onnx.TensorProto.FLOAT)
    return Port(value.name, value.name, shape if declared.HasField("shape") else None, dtype)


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


def _check_operators(operators: set[str]) -> None:
    if random := sorted(filter(_RANDOM.fullmatch, operators)):
        raise InputError(
            f"its action is random ({', '.join(random)}). Export the deterministic action, as "
            "with deterministic=True in Stable-Baselines3."
        )
    if unknown := sorted(operators - OPERATORS.keys()):
        way = for_interface("pdjax.distill(module, env)", "--teacher file.py:name")
        raise InputError(
            f"its action needs operators that pdjax does not have: {', '.join(unknown)}. Pass the "
            f"live module or an onnxruntime session instead, as in {way}."
        )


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
        is_parsed = isinstance(proto, onnx.AttributeProto)  # A start flag's nodes are pdjax's own.
        value = onnx.helper.get_attribute_value(proto) if is_parsed else proto
        if isinstance(value, onnx.TensorProto):
            value = tensors.read(value)
        elif isinstance(value, bytes):
            value = value.decode()
        elif isinstance(value, list) and node.operator != "Constant":
            require_within(f"entries in a node's {name}", len(value), MAX_STATIC_SIZE)
            value = [x.decode() if isinstance(x, bytes) else x for x in value]
        attributes[name] = tuple(value) if isinstance(value, list) else value
    if node.operator == "Cast" and isinstance(attributes["to"], int):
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
