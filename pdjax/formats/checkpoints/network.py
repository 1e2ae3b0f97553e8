"""A chain of torch's layers as a policy's network: a built-in one where that fits, or a graph."""

from typing import Any

import jax
import numpy as np

from pdjax.formats.checkpoints.graph import as_graph
from pdjax.formats.torch.layers import Activation, Chain, Linear, Recurrence
from pdjax.policy.networks import LOG_STD, MLP, FeedForward, Network, Params
from pdjax.policy.recurrent import FROM_INPUT, FROM_STATE, Recurrent


def as_network(
    chain: Chain, inputs: int, shift: np.ndarray | None = None
) -> tuple[Network, Params]:
    """A `shift` is added to the inputs first."""
    return _built_in(chain, shift) or as_graph(chain, inputs, shift)


def _shifted(layer: Linear, shift: np.ndarray | None) -> Linear:
    return layer if shift is None else layer._replace(bias=layer.bias + shift @ layer.kernel)


def _built_in(
    chain: Chain, shift: np.ndarray | None
) -> tuple[FeedForward | Recurrent, Params] | None:
    """It fits if at most one cell comes before linear layers that share an activation."""
    cells = [layer for layer in chain.hidden[:1] if isinstance(layer, Recurrence)]
    rest = chain.hidden[len(cells) :]
    dense = [layer for layer in rest[::2] if isinstance(layer, Linear)]
    names = [layer.name for layer in rest[1::2] if isinstance(layer, Activation)]
    if chain.ending or not 2 * len(dense) == 2 * len(names) == len(rest) or len(set(names)) > 1:
        return None
    if shift is not None and not (cells or dense):  # The std may read the inputs too.
        return None
    named = {f"layer_{index}": layer for index, layer in enumerate([*dense, chain.output])}
    for cell in cells:
        named |= {FROM_INPUT: cell.from_input, FROM_STATE: cell.from_state}
    first = FROM_INPUT if cells else "layer_0"
    named[first] = _shifted(named[first], shift)
    params: dict[str, Any] = {name: layer._asdict() for name, layer in named.items()}
    if (log_std := chain.log_std) is not None:
        params[LOG_STD] = log_std._asdict() if isinstance(log_std, Linear) else log_std
    hidden, activation = tuple(len(x.bias) for x in dense), str(names[0]) if names else "identity"
    module = MLP(hidden, len(chain.output.bias), activation, spread=chain.spread)
    network = Recurrent(module, cells[0].cell, cells[0].units, False) if cells else None
    return network or FeedForward(module), jax.device_put(params)
