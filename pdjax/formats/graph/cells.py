"""ONNX's recurrent operators, which run over a sequence that comes first or second in its axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# From what the input and the last output each add to the gates, and the states, to the next states.
Update = Callable[[Array, Callable[[Array], Array], list[Array]], list[Array]]
# The positions of the first states among a node's inputs, with those of the last among its outputs.
STATES = {"GRU": {5: 1}, "LSTM": {5: 1, 6: 2}, "RNN": {5: 1}}


def _over_sequence(
    update: Update,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    starts: Sequence[Array | None],
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Array]:
    x = x.swapaxes(0, 1) if layout else x
    if lengths is not None:
        raise ValueError("pdjax supports only sequences of full length")
    zeros = jnp.zeros((len(r), x.shape[1], r.shape[-1]), x.dtype)
    first = [zeros if h is None else h.swapaxes(0, 1) if layout else h for h in starts]
    if any(h.shape != zeros.shape for h in first):
        raise ValueError(f"its state does not have the shape {zeros.shape}")
    biases = jnp.zeros((len(r), 2, r.shape[1]), x.dtype) if b is None else b.reshape(len(r), 2, -1)

    def one_way(index: int, reverse: bool) -> tuple[list[Array], Array]:
        def step(states: list[Array], drive: Array) -> tuple[list[Array], Array]:
            states = update(drive, lambda h: h @ r[index].T + biases[index, 1], states)
            return states, states[0]

        drives, states = x @ w[index].T + biases[index, 0], [h[index] for h in first]
        if len(x) > 1:
            return jax.lax.scan(step, states, drives, reverse=reverse)
        states, output = step(states, drives[0])
        return states, output[None]

    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    lasts, outputs = zip(*(one_way(*way) for way in enumerate(ways)), strict=True)
    y = jnp.stack(outputs, 1)
    last = [jnp.stack(each, layout) for each in zip(*lasts, strict=True)]
    return [y.transpose(2, 0, 1, 3) if layout else y, *last]


def _require_activations(given: Sequence[str], usual: Sequence[str]) -> None:
    if list(given) not in ([], list(usual), 2 * list(usual)):
        raise ValueError(f"pdjax supports only the activations {', '.join(usual)}")


def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: Sequence[str] = (),
    input_forget: int = 0,
    **options: Any,
) -> list[Array]:
    _require_activations(activations, ("Sigmoid", "Tanh", "Tanh"))
    if input_forget or peepholes is not None:
        raise ValueError("pdjax supports neither peepholes nor coupled gates")

    def update(drive: Array, echo: Callable[[Array], Array], states: list[Array]) -> list[Array]:
        admit, show, keep, new = jnp.split(drive + echo(states[0]), 4, -1)
        cell = jax.nn.sigmoid(keep) * states[1] + jax.nn.sigmoid(admit) * jnp.tanh(new)
        return [jax.nn.sigmoid(show) * jnp.tanh(cell), cell]

    return _over_sequence(update, x, w, r, b, lengths, (h, c), **options)


def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Array]:
    _require_activations(activations, ("Sigmoid", "Tanh"))

    def update(drive: Array, echo: Callable[[Array], Array], states: list[Array]) -> list[Array]:
        (h,), drives = states, jnp.split(drive, 3, -1)
        echoes = jnp.split(echo(h), 3, -1)
        keep, reset = (jax.nn.sigmoid(drives[i] + echoes[i]) for i in (0, 1))
        echoed = reset * echoes[2] if linear_before_reset else jnp.split(echo(reset * h), 3, -1)[2]
        new = jnp.tanh(drives[2] + echoed)
        return [new + keep * (h - new)]

    return _over_sequence(update, x, w, r, b, lengths, (h,), **options)


def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    **options: Any,
) -> list[Array]:
    is_relu = "Relu" in activations
    _require_activations(activations, ("Relu" if is_relu else "Tanh",))

    def update(drive: Array, echo: Callable[[Array], Array], states: list[Array]) -> list[Array]:
        return [(jax.nn.relu if is_relu else jnp.tanh)(drive + echo(states[0]))]

    return _over_sequence(update, x, w, r, b, lengths, (h,), **options)
