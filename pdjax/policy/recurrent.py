"""A GRU or an LSTM in front of an MLP."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from pdjax.policy.networks import MLP, FeedForward, Params
from pdjax.policy.spaces import Shape

Cell = Literal["gru", "lstm"]
# In torch's order: reset, update and new; or input, forget, new and output.
GATES = {"gru": 3, "lstm": 4}
FROM_INPUT, FROM_STATE = "cell_input", "cell_state"


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """`module` reads the cell's output and, with a `skip` connection, then the inputs again.

    An LSTM's memory is its output, then its cell state.
    """

    module: MLP
    cell: Cell
    units: int
    skip: bool = True  # The cell then need not relay the inputs.

    def init(self, key: Array, input_size: int) -> Params:
        keys, width = jax.random.split(key, 3), GATES[self.cell] * self.units
        uniform = jax.nn.initializers.glorot_uniform()
        cell = {
            name: {
                "kernel": uniform(key, (size, width), jnp.float32),
                "bias": jnp.zeros(width, jnp.float32),
            }
            for name, size, key in (
                (FROM_INPUT, input_size, keys[0]),
                (FROM_STATE, self.units, keys[1]),
            )
        }
        return cell | FeedForward(self.module).init(keys[2], self.units + self.skip * input_size)

    def initial_memory(self, batch_shape: Shape) -> Array:
        return jnp.zeros((*batch_shape, self.units * (1 + (self.cell == "lstm"))), jnp.float32)

    def apply(self, params: Params, inputs: Array, memory: Array) -> tuple[Array, Array]:
        memory = self._advance(params, _affine(params[FROM_INPUT], inputs), memory)
        return self._read(params, inputs, memory), memory

    def unroll(self, params: Params, inputs: Array, recorded: Array, breaks: Array) -> Array:
        """The outputs for time-major `inputs`. At `breaks`, the `recorded` memory takes over."""

        def step(memory: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            drive, recorded, broken = row
            memory = self._advance(params, drive, jnp.where(broken[..., None], recorded, memory))
            return memory, memory

        rows = _affine(params[FROM_INPUT], inputs), recorded, breaks
        return self._read(params, inputs, jax.lax.scan(step, recorded[0], rows)[1])

    def _advance(self, params: Params, drive: Array, memory: Array) -> Array:
        output, units = memory[..., : self.units], self.units
        echo = _affine(params[FROM_STATE], output)
        if self.cell == "gru":
            reset, update = jnp.split(jax.nn.sigmoid((drive + echo)[..., : 2 * units]), 2, -1)
            new = jnp.tanh(drive[..., 2 * units :] + reset * echo[..., 2 * units :])
            return new + update * (output - new)
        admit, keep, new, show = jnp.split(drive + echo, 4, -1)
        state = jax.nn.sigmoid(keep) * memory[..., units:] + jax.nn.sigmoid(admit) * jnp.tanh(new)
        return jnp.concatenate([jax.nn.sigmoid(show) * jnp.tanh(state), state], -1)

    def _read(self, params: Params, inputs: Array, memory: Array) -> Array:
        output = memory[..., : self.units]
        features = jnp.concatenate([output, inputs], -1) if self.skip else output
        return FeedForward(self.module).apply(params, features, ())[0]


def _affine(layer: Params, inputs: Array) -> Array:
    product = inputs @ layer["kernel"]
    return product + jnp.broadcast_to(layer["bias"], product.shape)
