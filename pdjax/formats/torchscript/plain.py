"""TorchScript's operations on plain values: numbers, text, lists and dicts."""

import math
import operator
from collections.abc import Callable
from typing import Any

from pdjax.formats.limits import require_within

MAX_LENGTH = 10_000


def checked(value: Any) -> Any:
    """Each operation starts from small values, so none can take long."""
    if isinstance(value, str | list | tuple | dict):
        require_within("entries in a list of its code", len(value), MAX_LENGTH)
    elif isinstance(value, int):
        require_within("bits in a number of its code", value.bit_length(), 64)
    return value


def _flat(value: Any) -> Any:
    """Comparing nested lists can take exponential time."""
    if isinstance(value, dict | list | tuple):
        if isinstance(value, dict) or any(isinstance(x, dict | list | tuple) for x in value):
            raise TypeError("it compares nested lists")
        return list(value)
    return value


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    return lambda a, b: compare(_flat(a), _flat(b))


def _multiply(a: Any, b: Any) -> Any:
    for repeated, times in ((a, b), (b, a)):
        if isinstance(repeated, str | list | tuple):
            require_within("entries in a list of its code", len(repeated) * times, MAX_LENGTH)
    return a * b


def _format(template: str, *values: Any) -> str:
    """Text is mostly for messages, so only numbers and words are spelt out."""
    for value in values:
        template = checked(template.replace("{}", _text(value), 1))
    return template


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | int | float) else "..."


def _changing(change: Callable[..., Any]) -> Callable[..., Any]:
    def operation(container: Any, *arguments: Any) -> Any:
        if not isinstance(container, list | dict):
            raise TypeError("it changes what is neither a list nor a dict")
        change(container, *arguments)
        return container

    return operation


def _key(key: Any) -> Any:
    if not isinstance(key, str | int | float):
        raise TypeError(f"it has a {type(key).__name__} for a key")
    return key


def item(container: Any, key: Any) -> Any:
    return container[_key(key)]


# These may be given tensors, which they only pass on.
CONTAINERS: dict[str, Callable[..., Any]] = {
    "__contains__": lambda held, x: _key(x) in held,
    "__getitem__": item,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "_set_item": _changing(lambda held, key, x: operator.setitem(held, _key(key), x)),
    "append": _changing(list.append),
    "extend": _changing(list.extend),
    "format": _format,
    "get": lambda held, key, default=None: held.get(_key(key), default),
    "insert": _changing(list.insert),
    "str": _text,
    "unchecked_unwrap_optional": lambda x: x,
    "_unwrap_optional": lambda x: x,
    "warn": lambda *_, **__: None,
    "print": lambda *_: None,
}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{x: _comparison(getattr(operator, x)) for x in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{x: getattr(math, x) for x in ("ceil", "cos", "exp", "floor", "log", "sin", "sqrt", "tanh")},
    "__and__": operator.and_,
    "__derive_index": lambda index, start, step: start + index * int(step),
    "__not__": operator.not_,
    "__or__": operator.or_,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "abs": abs,
    "add": operator.add,
    "add_": operator.iadd,
    "bool": bool,
    "copy": lambda held: held.copy(),
    "device": lambda *_: "cpu",
    "dict": lambda pairs=(): {_key(key): x for key, x in pairs},
    "div": operator.truediv,
    "float": float,
    "floordiv": operator.floordiv,
    "int": int,
    "is_grad_enabled": lambda: False,
    "is_scripting": lambda: True,
    "items": lambda held: list(held.items()),
    "keys": list,
    "len": len,
    "list": list,
    "list_with_default": lambda sizes, defaults: sizes,
    "max": lambda *values: max(*map(_flat, values)),
    "min": lambda *values: min(*map(_flat, values)),
    "mul": _multiply,
    "neg": operator.neg,
    "pop": lambda held, key=-1: held.pop(_key(key)),
    "pow": math.pow,
    "remainder": lambda a, b: (a + 0) % b,
    "reverse": _changing(list.reverse),
    "set_grad_enabled": lambda _: None,
    "slice": lambda held, start=None, end=None, step=1: held[start:end:step],
    "sub": operator.sub,
    "values": lambda held: list(held.values()),
}
