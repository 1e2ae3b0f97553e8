"""Networks: hashable objects that map flat, normalised inputs to what a head reads."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from pdjax.policy.spaces import Shape

Params = Any
Memory = Any

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "elu": jax.nn.elu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "hardtanh": jax.nn.hard_tanh,
    "identity": jax.nn.identity,
    "leaky_relu": jax.nn.leaky_relu,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "tanh": jnp.tanh,
}
LOG_STD = "spread"  # As files name the parameters that shape the noise, and never the action.
LOG_STD_RANGE = (-20.0, 2.0)
TANH_LOG_STD_RANGE = (-5.0, 2.0)
LogStd = Literal["constant", "layer", "softplus", "tanh", "gsde"]
Norm = Literal["layer", "rms"]
Convolution = tuple[int, int, int]  # Channels, kernel side and stride.


def dense_layers(params: Params) -> list[str]:
    """The names of a built-in network's dense layers, from the input to the output."""
    return [f"layer_{index}" for index in range(sum(name.startswith("layer_") for name in params))]


class MLP(nn.Module):
    """Dense layers named `layer_0`, `layer_1`, ...; the last one is linear.

    With a `spread`, as many log standard deviations follow the outputs. They are a learned
    vector ("constant"), a second output layer ("layer"), the same through brax's
    `log(softplus(x) + 0.001)` ("softplus") or through a tanh that spans -5 to 2 ("tanh"), or the
    marginal of generalised state-dependent exploration ("gsde").
    """

    hidden: tuple[int, ...]
    outputs: int
    activation: str = "silu"
    use_bias: bool = True
    spread: LogStd | None = None
    norm: Norm | None = None  # After each activation. "rms" has no parameters.
    soft_limit: float | None = None  # Outputs become `soft_limit * softsign(outputs)`.
    pruned: bool = False  # A zero in a dense layer's kernel is then no weight at all.

    @property
    def output_layer(self) -> str:
        return f"layer_{len(self.hidden)}"

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        uniform = nn.initializers.glorot_uniform()
        dense = functools.partial(nn.Dense, use_bias=self.use_bias, kernel_init=uniform)
        features = self._features(inputs)
        for index, width in enumerate(self.hidden):
            features = ACTIVATIONS[self.activation](dense(width, name=f"layer_{index}")(features))
            if self.norm == "rms":
                features = nn.RMSNorm(use_scale=False, name=f"norm_{index}")(features)
            if self.norm == "layer":
                features = nn.LayerNorm(name=f"norm_{index}")(features)
        outputs = dense(self.outputs, name=self.output_layer)(features)
        if self.soft_limit is not None:
            outputs = self.soft_limit * jax.nn.soft_sign(outputs)
        if self.spread is None:
            return outputs
        return jnp.concatenate([outputs, self._log_std(features)], axis=-1)

    def _features(self, inputs: Array) -> Array:
        return inputs

    def _log_std(self, features: Array) -> Array:
        narrow = nn.initializers.constant(-1.0)
        if self.spread in ("layer", "softplus", "tanh"):
            zeros = nn.initializers.zeros_init()
            layer = nn.Dense(self.outputs, kernel_init=zeros, bias_init=narrow, name=LOG_STD)
            if self.spread == "softplus":
                return jnp.log(jax.nn.softplus(layer(features)) + 1e-3)
            if self.spread == "tanh":
                low, high = TANH_LOG_STD_RANGE
                return low + (high - low) / 2 * (1 + jnp.tanh(layer(features)))
            return jnp.clip(layer(features), *LOG_STD_RANGE)
        if self.spread == "gsde":
            log_std = self.param(LOG_STD, narrow, (features.shape[-1], self.outputs), jnp.float32)
            return 0.5 * jnp.log(features**2 @ jnp.exp(2 * log_std) + 1e-6)
        log_std = self.param(LOG_STD, narrow, (self.outputs,), jnp.float32)
        return jnp.broadcast_to(log_std, (*features.shape[:-1], self.outputs))


class CNN(MLP):
    """An MLP behind unpadded convolutions named `conv_0`, `conv_1`, ...

    The flat input starts with an array of shape `image`; anything after it joins the dense layers.
    """

    image: Shape = ()
    convolutions: tuple[Convolution, ...] = ()
    channels_first: bool = False

    def _features(self, inputs: Array) -> Array:
        pixels, rest = jnp.split(inputs, [math.prod(self.image)], axis=-1)
        maps = pixels.reshape(-1, *self.image)
        if self.channels_first:
            maps = jnp.moveaxis(maps, 1, -1)
        for index, (channels, side, stride) in enumerate(self.convolutions):
            layer = nn.Conv(channels, (side, side), stride, "VALID", name=f"conv_{index}")
            maps = ACTIVATIONS[self.activation](layer(maps))
        return jnp.concatenate([maps.reshape(*inputs.shape[:-1], -1), rest], axis=-1)


class Network(Protocol):
    """What a policy needs of its network. Memory is `()` when there is none."""

    def initial_memory(self, batch_shape: Shape) -> Memory: ...

    def apply(self, params: Params, inputs: Array, memory: Memory) -> tuple[Array, Memory]: ...


@dataclasses.dataclass(frozen=True)
class FeedForward:
    """A Flax module, built in or the user's own, as a network without memory."""

    module: nn.Module

    def init(self, key: Array, input_size: int) -> Params:
        return self.module.init(key, jnp.zeros((1, input_size), jnp.float32))["params"]

    def initial_memory(self, batch_shape: Shape) -> Memory:
        return ()

    def apply(self, params: Params, inputs: Array, memory: Memory) -> tuple[Array, Memory]:
        return jnp.asarray(self.module.apply({"params": params}, inputs)), memory
