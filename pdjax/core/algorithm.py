"""The shape that every algorithm has."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

Metrics = dict[str, Array]


class Algorithm(NamedTuple):
    """Two pure functions. They never jit, print, save or read a clock."""

    init: Callable[[Array], Any]  # key -> state
    step: Callable[[Array, Any], tuple[Any, Metrics]]  # key, state -> state, metrics
