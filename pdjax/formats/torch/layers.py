"""The layers of a torch network as plain arrays, and taking them out of its state dict."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.limits import require_within
from pdjax.policy.networks import LogStd
from pdjax.policy.recurrent import GATES, Cell

MAX_LAYERS = 256
TORCH_EPSILON = 1e-5  # Of its layer norm and batch norm.
PASS_IT_LIVE = (
    "Build the network in Python and pass the live module as the teacher, or export it to ONNX."
)
Weights = dict[str, np.ndarray]


class Linear(NamedTuple):
    kernel: np.ndarray  # `[inputs, outputs]`
    bias: np.ndarray

    def halves(self) -> tuple["Linear", "Linear"]:
        if len(self.bias) % 2:
            raise InputError(f"its {len(self.bias)} outputs are not in pairs. {PASS_IT_LIVE}")
        kernels, biases = (np.split(x, 2, -1) for x in self)
        return Linear(kernels[0], biases[0]), Linear(kernels[1], biases[1])


class Activation(NamedTuple):
    name: str | None  # None while it is unknown.


class Affine(NamedTuple):
    scale: np.ndarray
    offset: np.ndarray


class Norm(NamedTuple):
    """Layer norm; or without a bias, RMS norm."""

    scale: np.ndarray
    bias: np.ndarray | None
    epsilon: float = TORCH_EPSILON


class Recurrence(NamedTuple):
    """One layer of an LSTM or a GRU, with its gates in torch's order."""

    cell: Cell
    from_input: Linear
    from_state: Linear

    @property
    def units(self) -> int:
        return len(self.from_state.kernel)


@dataclasses.dataclass(frozen=True)
class JoinInputs:
    """Appends the network's own inputs."""


@dataclasses.dataclass(frozen=True)
class BetaMean:
    """From a Beta distribution's raw parameters, its mean stretched over [-1, 1]."""


class Residual(NamedTuple):
    """Adds what its layers give to what they read."""

    layers: "list[Layer]"


class Encoder(NamedTuple):
    """Convolutions, then a linear layer that reads their channels last, each with a ReLU."""

    places: np.ndarray  # Of an image among the inputs, as `[channels, height, width]`.
    convolutions: list[tuple[np.ndarray, np.ndarray, int]]  # torch's kernel, a bias and a stride.
    dense: Linear


class Images(NamedTuple):
    """Each image's features, then the inputs at the places in `rest`."""

    encoders: list[Encoder]
    rest: np.ndarray


Layer = Linear | Activation | Affine | Norm | Recurrence | JoinInputs | BetaMean | Residual | Images


class Chain(NamedTuple):
    hidden: list[Layer]
    output: Linear
    ending: tuple[Layer, ...] = ()  # After `output`, which they do not widen.
    spread: LogStd | None = None
    log_std: np.ndarray | Linear | None = None  # A layer reads what `output` does.

    @property
    def layers(self) -> list[Layer]:
        return [*self.hidden, self.output, *self.ending]

    def times(self, factor: float) -> "Chain":
        """With its actions, and their noise, that many times as large."""
        if factor == 1:
            return self
        log_std, shift = self.log_std, np.float32(np.log(max(factor, 1e-9)))
        if isinstance(log_std, Linear):
            log_std = log_std._replace(bias=log_std.bias + shift)
        elif log_std is not None:
            log_std = log_std + shift
        if not self.ending:
            return self._replace(output=Linear(*(x * factor for x in self.output)), log_std=log_std)
        ones = np.ones_like(self.output.bias)
        return self._replace(
            ending=(*self.ending, Affine(factor * ones, 0 * ones)), log_std=log_std
        )


def widths(layers: Iterable[Layer]) -> list[int]:
    return [len(layer.bias) for layer in layers if isinstance(layer, Linear)]


def input_size(layer: Layer) -> int:
    if isinstance(layer, Recurrence):
        layer = layer.from_input
    if not isinstance(layer, Linear | Affine | Norm):
        raise InputError(f"its first layer has no weights. {PASS_IT_LIVE}")
    return len(layer[0])


def sizes(layers: Iterable[Layer], inputs: int) -> Iterator[int]:
    """What each layer gives, once it is known to fit the one before."""
    size = inputs
    for layer in layers:
        if isinstance(layer, Linear | Affine | Norm | Recurrence) and input_size(layer) != size:
            raise InputError(
                f"its layers do not form one chain: one with {input_size(layer)} inputs follows "
                f"{size} outputs. {PASS_IT_LIVE}"
            )
        match layer:
            case Linear():
                size = len(layer.bias)
            case Recurrence():
                size = layer.units
            case JoinInputs():
                size += inputs
            case BetaMean():
                size //= 2
        yield size


def take_linear(weights: Weights, name: str, suffix: str = "") -> Linear:
    if f"{name}.weight{suffix}" not in weights:
        raise InputError(f"it lacks the layer {name}. {PASS_IT_LIVE}")
    kernel = weights.pop(f"{name}.weight{suffix}").T
    bias = weights.pop(f"{name}.bias{suffix}", np.zeros(kernel.shape[-1:], np.float32))
    if kernel.ndim != 2 or bias.shape != kernel.shape[1:]:
        raise InputError(f"its layer {name} is not a linear one. {PASS_IT_LIVE}")
    return Linear(kernel, bias)


def take_vectors(weights: Weights, name: str, *parts: str) -> list[np.ndarray]:
    vectors = [weights.pop(f"{name}.{part}", np.zeros(())) for part in parts]
    if any(x.shape != (vectors[0].size,) for x in vectors):
        raise InputError(f"its layer {name} is of a kind that pdjax lacks. {PASS_IT_LIVE}")
    return vectors


def take_layer(weights: Weights, name: str) -> Linear | Norm | Affine:
    """A linear layer, a layer norm, or a batch norm as it is at inference."""
    if f"{name}.running_var" in weights:
        weights.pop(f"{name}.num_batches_tracked", None)
        parts = "weight", "bias", "running_mean", "running_var"
        scale, bias, mean, variance = take_vectors(weights, name, *parts)
        scale = scale / np.sqrt(np.abs(variance) + TORCH_EPSILON)
        return Affine(scale, bias - mean * scale)
    if np.ndim(weights.get(f"{name}.weight", 0)) == 1:
        scale, bias = take_vectors(weights, name, "weight", "bias")
        return Norm(scale, bias)
    return take_linear(weights, name)


def take_recurrences(weights: Weights, name: str) -> list[Recurrence]:
    """The layers of a `torch.nn.LSTM` or `GRU`, if `name` is one."""
    layers: list[Recurrence] = []
    while f"{name}.weight_ih_l{len(layers)}" in weights:
        require_within("layers", len(layers) + 1, MAX_LAYERS)
        first, second = (take_linear(weights, name, f"_{x}_l{len(layers)}") for x in ("ih", "hh"))
        units, gates = second.kernel.shape
        cell = next((cell for cell, count in GATES.items() if count * units == gates), None)
        if cell is None or len(first.bias) != gates:
            raise InputError(f"its {name} is neither a plain LSTM nor a GRU. {PASS_IT_LIVE}")
        layers.append(Recurrence("lstm" if cell == "lstm" else "gru", first, second))
    return layers


def take_sequential(weights: Weights, name: str, activation: str | None) -> list[Layer]:
    """A `torch.nn.Sequential` up to its last weights. A gap in its numbers is the activation."""
    pattern = re.compile(rf"{re.escape(name)}\.(\d{{1,9}})\.weight")
    places = sorted(int(match[1]) for match in map(pattern.fullmatch, weights) if match)
    require_within("layers", len(places), MAX_LAYERS)
    layers: list[Layer] = []
    for place in places:
        if place > len(layers) + bool(layers):
            raise InputError(
                f"its {name} has steps before {name}.{place} that the file does not record. "
                + PASS_IT_LIVE
            )
        layers += [Activation(activation)] * (place - len(layers))
        layers.append(take_layer(weights, f"{name}.{place}"))
    return layers


def require_all_taken(weights: Weights) -> None:
    if weights:
        raise InputError(
            f"its policy has parts that pdjax cannot place, such as {min(weights)}. {PASS_IT_LIVE}"
        )
