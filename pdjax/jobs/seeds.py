"""One seed gives separate random streams, so no episode serves two purposes."""

import enum

import jax
import numpy as np
from jax import Array

from pdjax.errors import require_count


class Stream(enum.IntEnum):
    INIT = 0
    TRAINING = 1
    VALIDATION = 2
    REPORT = 3


def stream_key(seed: int, stream: Stream) -> Array:
    require_count("seed", seed, least=0, most=2**32 - 1)
    # Threefry hashes its key, so neighbouring keys are independent; and this compiles nothing.
    data = jax.device_put(np.array([stream, seed], np.uint32))
    return jax.random.wrap_key_data(data, impl="threefry2x32")
