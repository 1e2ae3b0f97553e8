"""One seed gives separate random streams, so no episode serves two purposes."""

import enum
from typing import Any

import jax
import numpy as np
from jax import Array

from pdjax.errors import require_count


class Stream(enum.IntEnum):
    INIT = 0
    TRAINING = 1
    VALIDATION = 2
    REPORT = 3
    CONFIRMATION = 4
    CALIBRATION = 5
    STRESS = 6


def require_seed(seed: int) -> None:
    require_count("seed", seed, least=0, most=2**32 - 1)


def key_data(seed: int, stream: Stream) -> np.ndarray:
    """Threefry hashes its key, so neighbouring keys are independent; and this compiles nothing."""
    require_seed(seed)
    return np.array([stream, seed], np.uint32)


def key_of(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def stream_key(seed: int, stream: Stream) -> Array:
    return key_of(jax.device_put(key_data(seed, stream)))


def bits_of(array: Any) -> Any:
    """Any array as one that NumPy can hold."""
    return jax.random.key_data(array) if _is_key(array) else array


def typed_like(example: Any, bits: np.ndarray) -> Array:
    """The inverse of `bits_of`, on the device. `example` may be only a shape."""
    placed: Array = jax.device_put(bits)
    if _is_key(example):
        return jax.random.wrap_key_data(placed, dtype=example.dtype)
    return placed


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
