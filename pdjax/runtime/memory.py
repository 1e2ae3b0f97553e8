"""How much room the device has."""

from pathlib import Path
from typing import Any

import jax

from pdjax import machine
from pdjax.errors import InputError

_USABLE_SHARE = 0.75  # The rest is for networks, physics and the program itself.
_MAPPING_LIMIT = Path("/proc/sys/vm/max_map_count")


def device_bytes() -> int:
    statistics = jax.local_devices()[0].memory_stats() or {}
    return int(statistics.get("bytes_limit", host_bytes()))


def host_bytes() -> int:
    return machine.memory_bytes()


def usable_bytes() -> int:
    return int(_USABLE_SHARE * device_bytes())


def tree_bytes(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def check_room(what: str, needed: int, fix: str) -> None:
    if needed > usable_bytes():
        raise no_room(what, needed, fix)


def no_room(what: str, needed: int, fix: str) -> InputError:
    room = _size(usable_bytes())
    return InputError(f"{what} {_size(needed)}, and the device has room for {room}. {fix}")


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def short_of_mappings() -> bool:
    """Whether this process has used half of the memory mappings that Linux allows it.

    Each compiled kernel on a CPU takes three, and JAX keeps thousands of programs. At the limit,
    which some fifty different jobs reach, the compiler aborts the process.
    """
    return _MAPPING_LIMIT.exists() and 2 * mappings() > int(_MAPPING_LIMIT.read_text())


def mappings() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")
