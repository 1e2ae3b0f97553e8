"""A graph's layers in words."""

from pdjax.formats.graph.cells import STATES
from pdjax.formats.graph.program import Node, Program

_ACTIVATIONS = (
    "Celu Elu Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish PRelu Relu Selu Sigmoid "
    "Softmax Softplus Softsign Swish Tanh"
)
_NAMES = {
    **{name: name.lower() for name in _ACTIVATIONS.split()},
    "AveragePool": "average pool",
    "BatchNormalization": "batch norm",
    "LayerNormalization": "layer norm",
    "LeakyRelu": "leaky_relu",
    "MaxPool": "max pool",
    "RMSNormalization": "RMS norm",
}


def describe_layers(program: Program) -> list[str]:
    products = {frozenset(node.inputs) for node in program.nodes if node.operator == "Mul"}
    lines = (  # Exporters spell SiLU out as a value times its sigmoid.
        "silu"
        if node.operator == "Sigmoid" and frozenset((*node.inputs, *node.outputs)) in products
        else _described(program, node)
        for node in program.nodes
    )
    return [line for line in lines if line]


def _described(program: Program, node: Node) -> str | None:
    if node.operator not in ("Conv", "Gemm", "MatMul", *STATES):
        return _NAMES.get(node.operator)
    given, weights = (program.types[name].shape for name in node.inputs[:2])
    if node.operator in STATES:
        return f"{node.operator} {given[-1]} -> {program.types[node.inputs[2]].shape[-1]}"
    result = program.types[node.outputs[0]].shape
    if node.operator == "Conv":
        return f"convolution {given[1:]} -> {result[1:]}, kernel {weights[2:]}"
    return f"dense {given[-1]} -> {(result or (1,))[-1]}"
