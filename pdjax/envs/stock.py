"""Telling a library's own tasks from those that were patched or registered over them."""

import enum
import functools
import importlib.util
import sys
import types
from typing import Any

import numpy as np

_PLAIN = int | float | str | np.generic | np.ndarray | None
_COSMETIC = ("metadata",)  # Gymnasium's vector environments write to it.


class Origin(enum.Enum):
    """Of a named task."""

    STOCK = enum.auto()
    USERS = enum.auto()  # Registered under a name of its own.
    REPLACED = enum.auto()  # Its name builds something else in another process.


def origin_of(name: str, cls: type, module: str, *tables: str) -> Origin:
    """`cls` is what was built. The library keeps its tasks by name in these dicts of a module."""
    shipped = [getattr(_as_shipped(module), table).get(name) for table in tables]
    if shipped[0] is None:
        return Origin.USERS
    entries = [getattr(sys.modules[module], table).get(name) for table in tables]
    is_own = package_of(cls) == module.partition(".")[0] and _alike(entries, shipped)
    return Origin.STOCK if is_own and is_stock(cls) else Origin.REPLACED


def is_stock(cls: type) -> bool:
    """Whether a class, its bases and their modules are still as their source files have them."""
    package = package_of(cls)
    for base in (x for x in cls.__mro__ if package_of(x) == package):
        shipped = _as_shipped(base.__module__)
        original = getattr(shipped, base.__qualname__, None)
        if original is None or not _has_all_of(sys.modules[base.__module__], shipped):
            return False
        added = {name for name in vars(base).keys() - vars(original) if not name.startswith("__")}
        if added or not _has_all_of(base, original):
            return False
    return True


@functools.cache
def _as_shipped(name: str) -> types.ModuleType:
    """A second, private import."""
    spec = sys.modules[name].__spec__
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _has_all_of(live: Any, shipped: Any) -> bool:
    return all(
        name in vars(live) and _alike(vars(live)[name], value)
        for name, value in vars(shipped).items()
        if name not in _COSMETIC and (callable(value) or not name.startswith("__"))
    )


def _alike(live: Any, shipped: Any) -> bool:
    if live is shipped:
        return True
    # The second import defined the module's classes again, so they go by their names.
    if isinstance(shipped, type):
        return isinstance(live, type) and repr(live) == repr(shipped)
    if repr(type(live)) != repr(type(shipped)):
        return False
    if isinstance(shipped, _PLAIN):
        return bool(np.array_equal(live, np.asarray(shipped)))
    if isinstance(shipped, tuple | list):
        return len(live) == len(shipped) and all(map(_alike, live, shipped))
    if isinstance(shipped, types.FunctionType) and live.__code__ != shipped.__code__:
        return False
    return _alike(_parts(live), _parts(shipped))


def _parts(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, dict):
        return tuple(value.items())
    names = "__defaults__", "__kwdefaults__", "__wrapped__", "fget", "func", "args", "keywords"
    is_code = callable(value) or isinstance(value, property | classmethod)
    return tuple(getattr(value, name, None) for name in names) if is_code else None


def package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]
