"""The devices that a job runs on, and reading from them."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh

from pdjax.core.sharding import AXIS
from pdjax.errors import InputError, option, require_count

Devices = int | Literal["all"] | Sequence[Any] | None


def mesh_of(devices: Devices) -> Mesh | None:
    if devices is None:
        return None
    chosen, known = devices, jax.devices()
    if devices == "all":
        chosen = known
    elif not isinstance(devices, Sequence) or isinstance(devices, str):
        require_count(f'{option("devices")}, unless "all" or a list,', devices, most=len(known))
        chosen = known[: int(devices)]
    elif not devices or not all(isinstance(each, jax.Device) for each in devices):
        raise InputError(f"devices must list some of jax.devices(), not {devices!r}.")
    return Mesh(np.array(chosen), (AXIS,), axis_types=(AxisType.Auto,))


def is_writer() -> bool:
    """Of several hosts, the one that shows progress and writes files."""
    return jax.process_index() == 0


def on_host(tree: Any) -> Any:
    """NumPy arrays, even of those that other hosts hold parts of. Every host must call it."""

    def gathered(x: Any) -> Any:
        scattered = isinstance(x, jax.Array) and not x.is_fully_addressable
        return multihost_utils.process_allgather(x, tiled=True) if scattered else x

    return jax.tree.map(lambda x: np.asarray(gathered(x)), tree)


def agreed(value: Any) -> Any:
    """The writer's value, for a decision that all hosts must make alike."""
    if jax.process_count() == 1:
        return value
    return multihost_utils.broadcast_one_to_all(np.asarray(value)).item()


def on_an_accelerator() -> bool:
    return jax.default_backend() != "cpu"
