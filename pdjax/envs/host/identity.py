"""What a checkpoint knows a Gymnasium environment by: its settings, and its first steps."""

import inspect
import numbers
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pdjax.envs.host.simulator import Simulator

STEPS = "steps"
_PROBED_STEPS = 64  # Few enough that another processor's rounding does not grow.
_OF_THE_PROCESS = re.compile(r"(^|[_.])(seed|port|p?id|rank|index|verbose|render\w*)$")


def reproducible_numbers(simulator: Simulator) -> dict[str, list[float]]:
    """Those that are the same after two probes, as noise and running statistics are not."""
    first, second = _numbers(simulator), _numbers(simulator)
    return {name: x for name, x in first.items() if repr(x) == repr(second.get(name))}


def numeric_settings(settings: Mapping[str, Any]) -> dict[str, list[float]]:
    listed = {name: x if isinstance(x, tuple | list) else [x] for name, x in settings.items()}
    return {
        name: list(map(float, values))
        for name, values in listed.items()
        if all(isinstance(x, numbers.Real) for x in values) and not _OF_THE_PROCESS.search(name)
    }


def constructor_settings(layers: list[Any]) -> dict[str, Any]:
    """Classes usually keep their arguments under the same names."""
    return {
        f"{type(layer).__name__}.{name}": vars(layer).get(name, vars(layer).get(f"_{name}"))
        for layer in layers
        for name in inspect.signature(type(layer).__init__).parameters
    }


def _numbers(simulator: Simulator) -> dict[str, list[float]]:
    steps = [
        float(np.mean(leaf))
        for step in simulator.probe(steps=_PROBED_STEPS)
        for leaf in jax.tree.leaves(step)
    ]
    settings = constructor_settings(simulator.layers)
    settings |= {  # Gymnasium's transforms keep their function under this name.
        f"{type(layer).__name__}.func": _closed_over(vars(layer)["func"])
        for layer in simulator.layers
        if inspect.isfunction(vars(layer).get("func"))
    }
    return numeric_settings(settings) | {STEPS: steps}


def _closed_over(function: Any) -> list[float]:
    """The numbers that it was made with, which may matter only in states that a probe misses."""
    found = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
    found += [x for x in function.__code__.co_consts if isinstance(x, float)]
    return [x for x in found if isinstance(x, int | float)]
