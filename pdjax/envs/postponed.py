"""Importing a library without waiting for the modules that it needs only for drawing."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def postponed(*names: str) -> Iterator[None]:
    """Code that imports these modules inside the block gets stand-ins, which load when used."""

    class StandIn(types.ModuleType):
        def __getattr__(self, attribute: str) -> Any:
            if attribute.startswith("__"):  # Tools probe every module for such names.
                raise AttributeError(attribute)
            withdraw()
            return getattr(importlib.import_module(self.__name__), attribute)

    def withdraw() -> None:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]

    stand_ins = {name: StandIn(name) for name in names if name not in sys.modules}
    for name, stand_in in stand_ins.items():
        package, _, part = name.rpartition(".")
        if package in stand_ins:
            setattr(stand_ins[package], part, stand_in)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        withdraw()
