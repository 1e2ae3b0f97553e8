"""A chain of torch's layers as a graph, through the operations that TorchScript is read with."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from pdjax.formats.graph.policy import GraphNetwork
from pdjax.formats.graph.program import Input, Program, State
from pdjax.formats.graph.weights import separate
from pdjax.formats.torch import layers as kinds
from pdjax.formats.torch.layers import Chain, Layer, Linear
from pdjax.formats.torchscript import arithmetic, layers, layout
from pdjax.formats.torchscript.tensors import Budget, Tensor, Trace
from pdjax.policy.networks import LOG_STD_RANGE, TANH_LOG_STD_RANGE, Params
from pdjax.policy.spaces import Box

_OPERATIONS = arithmetic.OPERATIONS | layers.OPERATIONS | layout.OPERATIONS
_FLOAT = np.dtype(np.float32)


def as_graph(chain: Chain, size: int, shift: np.ndarray | None) -> tuple[GraphNetwork, Params]:
    graph = _Graph(size, shift)
    features = graph.through(chain.hidden, graph.inputs)
    outputs = graph.through([chain.output, *chain.ending], features)
    if chain.spread is not None:
        outputs = graph("cat", [outputs, graph.log_std(chain, features)], 1)
    output, builder = outputs.value, graph.trace.builder
    inputs = (Input("obs", (1,), (size,), _FLOAT),)
    program = Program(inputs, tuple(builder.nodes), builder.constants, output, tuple(graph.states))
    program, weights = separate(program.folded())
    network = GraphNetwork(program, output, Box((size,)), None, knows_spaces=True)
    return network, jax.device_put(weights)


class _Graph:
    def __init__(self, size: int, shift: np.ndarray | None) -> None:
        self.trace, self.states = Trace(Budget()), list[State]()
        self.inputs = self.trace.input("obs", (1, size))
        if shift is not None:
            self.inputs = self("add", self.inputs, shift)

    def __call__(self, operation: str, *arguments: Any) -> Any:
        given = (self.trace.constant(x) if isinstance(x, np.ndarray) else x for x in arguments)
        return _OPERATIONS[operation](self.trace, *given)

    def through(self, chain: Iterable[Layer], x: Tensor) -> Tensor:
        return functools.reduce(self._apply, chain, x)

    def _apply(self, x: Tensor, layer: Layer) -> Any:
        match layer:
            case kinds.Linear(kernel, bias):
                return self("linear", x, kernel.T, bias)
            case kinds.Activation("identity"):
                return x
            case kinds.Activation("gelu_tanh"):
                return self("gelu", x, "tanh")
            case kinds.Activation("softsign"):
                return self.trace.emit("Softsign", x)
            case kinds.Activation(name):
                return self(str(name), x)
            case kinds.Affine(scale, offset):
                return self("add", self("mul", x, scale), offset)
            case kinds.Norm(scale, None, epsilon):
                return self("rms_norm", x, scale.shape, scale, epsilon)
            case kinds.Norm(scale, bias, epsilon):
                return self("layer_norm", x, scale.shape, scale, bias, epsilon)
            case kinds.Recurrence():
                return self._recur(x, layer)
            case kinds.JoinInputs():
                return self("cat", [x, self.inputs], 1)
            case kinds.Residual(inner):
                return self("add", x, self.through(inner, x))
            case kinds.BetaMean():
                alpha, beta = self("chunk", self("add", self("softplus", x), 1.0), 2, 1)
                return self("div", self("sub", alpha, beta), self("add", alpha, beta))
            case kinds.Images(encoders, rest):
                others = [self._take(x, rest[None])] if rest.size else []
                return self("cat", [*(self._encode(x, each) for each in encoders), *others], 1)

    def _recur(self, x: Tensor, layer: kinds.Recurrence) -> Tensor:
        shape, count = (1, layer.units), 1 + (layer.cell == "lstm")
        names = [f"state_{len(self.states) + index}" for index in range(count)]
        before = [self.trace.input(name, shape) for name in names]
        (w, b), (r, c) = layer.from_input, layer.from_state
        after = self(f"{layer.cell}_cell", x, before if count > 1 else before[0], w.T, r.T, b, c)
        after = list(after) if count > 1 else [after]
        self.states += [State(x, shape, _FLOAT, y.value) for x, y in zip(names, after, strict=True)]
        output: Tensor = after[0]
        return output

    def _take(self, x: Tensor, places: np.ndarray) -> Tensor:
        return x.rearranged(lambda whole: whole.ravel()[places])

    def _encode(self, x: Tensor, encoder: kinds.Encoder) -> Any:
        maps = self._take(x, encoder.places[None])
        for kernel, bias, stride in encoder.convolutions:
            maps = self("relu", self("conv2d", maps, kernel, bias, stride))
        flat = maps.rearranged(lambda x: x.transpose(0, 2, 3, 1).reshape(1, -1))
        return self("relu", self._apply(flat, encoder.dense))

    def log_std(self, chain: Chain, features: Tensor) -> Any:
        """As `MLP` has it for each `spread`."""
        if isinstance(chain.log_std, Linear):
            raw = self._apply(features, chain.log_std)
            if chain.spread == "layer":
                return self("clamp", raw, *LOG_STD_RANGE)
            low, high = TANH_LOG_STD_RANGE
            return self("add", self("mul", self("tanh", raw), (high - low) / 2), (high + low) / 2)
        assert chain.log_std is not None
        if chain.spread == "constant":
            return self.trace.constant(chain.log_std[None])
        variance = self("matmul", self("square", features), np.exp(2 * chain.log_std))
        return self("mul", self("log", self("add", variance, 1e-6)), 0.5)
