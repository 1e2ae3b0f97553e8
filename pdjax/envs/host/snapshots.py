"""The numbers that Python objects hold, saved so as to compare them or to put them back."""

import collections
import functools
import itertools
import numbers
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Self

import gymnasium as gym
import numpy as np

from pdjax.envs.stock import package_of

# Statistics are small. Anything larger is a dataset or a library's own business.
_MOST_HOLDERS, _MOST_ITEMS, _MOST_BYTES = 2000, 10_000, 2**23
_NUMBER = numbers.Number | np.generic | np.ndarray | None
_SEQUENCE = list | collections.deque


class Snapshot:
    """Of what these objects reach through attributes, containers and closures, short of another
    environment. With `shared`, also of their classes and of the globals that those use."""

    def __init__(self, roots: Iterable[Any], shared: bool = False) -> None:
        holders = itertools.islice(_holders(list(roots), shared), _MOST_HOLDERS)
        self._saved = [(holder, _numbers_in(holder)) for holder in holders]

    @classmethod
    def of_common(cls, first: Iterable[Any], second: Iterable[Any]) -> Self:
        """Of what both reach, but for lists, in which an environment may well keep a log."""
        common, other = cls(first, shared=True), cls(second, shared=True)
        reached = {id(holder) for holder, _ in other._saved if not isinstance(holder, _SEQUENCE)}
        common._saved = [
            (holder, saved)
            for holder, saved in common._saved
            if id(holder) in reached or isinstance(holder, types.MappingProxyType)  # Of a class.
        ]
        return common

    @classmethod
    def of_callable(cls, function: Any) -> Self:
        """Of an object, or of a function's closure and globals."""
        return cls([_holding(function)], shared=True)

    def numbers(self) -> Hashable:
        return frozen([saved for _, saved in self._saved])

    def has_changed(self) -> bool:
        return any(self._changed())

    def restore(self) -> None:
        for holder, saved in list(self._changed()):
            if isinstance(holder, np.ndarray):
                holder[...] = saved
            elif isinstance(holder, types.CellType):
                holder.cell_contents = saved[0]
            elif isinstance(holder, dict):
                others = holder.keys() - _numbers_in(holder).keys()
                for key in holder.keys() - others - saved.keys():
                    del holder[key]
                holder.update({key: x for key, x in saved.items() if key not in others})
            else:
                holder.clear()
                holder.extend(saved)

    def _changed(self) -> Iterator[tuple[Any, Any]]:
        for holder, saved in self._saved:
            now = _numbers_in(holder)
            if saved is not None and now is not None and frozen(now) != frozen(saved):
                yield holder, saved


def reachable(root: Any) -> Iterator[Any]:
    """What it holds in attributes, containers, closures and the globals that it uses."""
    for holder in itertools.islice(_holders([_holding(root)], shared=True), _MOST_HOLDERS):
        if not isinstance(holder, np.ndarray):
            yield from _items(holder)


def _holding(value: Any) -> Any:
    return types.SimpleNamespace(value=value)


def frozen(value: Any) -> Hashable:
    """A copy that equals another only if every bit does."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, tuple | _SEQUENCE):
        return tuple(map(frozen, value))
    if isinstance(value, str | None):
        return value
    array = np.asarray(value)
    return array.shape, array.tobytes() if array.nbytes <= _MOST_BYTES else id(value)


def _numbers_in(holder: Any) -> Any:
    """None if it holds other things, such as open files, which cannot be put back."""
    if isinstance(holder, np.ndarray):
        return holder.copy()
    if isinstance(holder, Mapping):
        return {key: x for key, x in holder.items() if _is_numeric(x)}
    items = _items(holder)
    return items if all(map(_is_numeric, items)) else None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | _SEQUENCE):
        return len(value) <= _MOST_ITEMS and all(isinstance(x, _NUMBER) for x in value)
    return isinstance(value, _NUMBER)


def _items(holder: Any) -> list[Any]:
    if isinstance(holder, types.CellType):
        try:
            return [holder.cell_contents]
        except ValueError:  # Its variable is not assigned yet.
            return [holder]
    return list(holder.values() if isinstance(holder, Mapping) else holder)


def _holders(roots: list[Any], shared: bool) -> Iterator[Any]:
    """The nearest first."""
    waiting = collections.deque(x for root in roots for x in _parts(root, shared))
    seen: dict[int, Any] = {}  # It keeps them alive, so that no id comes twice.
    while waiting:
        value = waiting.popleft()
        if id(value) in seen or isinstance(value, gym.Env | gym.Space):
            continue
        seen[id(value)] = value
        if isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= _MOST_BYTES:
                yield value
        elif isinstance(value, tuple | dict | types.MappingProxyType | _SEQUENCE | types.CellType):
            if isinstance(value, types.CellType) or len(value) <= _MOST_ITEMS:
                waiting += _items(value)
                if not isinstance(value, tuple):
                    yield value
        elif isinstance(value, types.FunctionType):
            waiting += value.__closure__ or ()
            if shared and not _is_library(value):
                yield value.__globals__
                waiting += map(value.__globals__.get, value.__code__.co_names)
        elif not isinstance(value, _NUMBER | str):
            waiting += _parts(value, shared)


def _parts(value: Any, shared: bool) -> list[Any]:
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [vars(cls) for cls in value.__mro__ if shared and not _is_library(cls)]
    is_standard = package_of(type(value)) in sys.stdlib_module_names  # A logger, a lock, a module.
    if is_standard and not isinstance(value, types.SimpleNamespace):
        return []
    return [getattr(value, "__dict__", None), type(value)]


def _is_library(definition: Any) -> bool:
    package = package_of(definition)
    return package in sys.stdlib_module_names or package in ("gymnasium", "mujoco", "numpy")
