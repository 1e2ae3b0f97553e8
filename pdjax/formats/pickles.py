"""Reading a pickle as data. No name in it is imported or called, not even NumPy's."""

import io
import itertools
import pickle
import pickletools
import re
from typing import Any, BinaryIO

import numpy as np

from pdjax.errors import InputError

MAX_OPERATIONS = 100_000  # The agents that SB3 saves need a few thousand.


class Record:
    """What the pickle would have built: `name(*args)`, then given `state` and `items`."""

    name = ""
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.items = args, {}
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def __call__(self, *args: Any) -> "Record":
        return Record(self, *args)

    def extend(self, values: Any) -> None:
        self.args += tuple(values)


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


def read_next(stream: BinaryIO) -> Any:
    """The next pickle in `stream`: plain values as they are, all else as `Record`s."""
    start = stream.tell()
    # The unpickler allocates whatever a length or a memo index asks for, so scan those first.
    scanned = itertools.islice(pickletools.genops(stream), MAX_OPERATIONS + 1)
    for count, (operation, argument, _) in enumerate(scanned):
        memo_index = int(argument or 0) if "PUT" in operation.name else 0
        if max(count, memo_index) >= MAX_OPERATIONS:
            raise InputError(
                f"a pickle in it has over {MAX_OPERATIONS:,} parts, unlike an agent's."
            )
    length = stream.tell() - start
    stream.seek(start)
    return _RecordingUnpickler(io.BytesIO(stream.read(length))).load()


def loads(data: bytes) -> Any:
    return read_next(io.BytesIO(data))


def to_dict(value: Any) -> dict[Any, Any]:
    """Of a dict, or of an OrderedDict's record."""
    return value.items if isinstance(value, Record) else dict(value)


def to_array(value: Any) -> np.ndarray:
    """The numbers of a recorded NumPy array or scalar, or of a plain number."""
    if not isinstance(value, Record):
        return np.asarray(value + 0)
    constructor = value.name.rpartition(".")[2]
    if constructor == "_reconstruct":
        _, shape, dtype, fortran, data = value.state
    elif constructor == "_frombuffer":
        data, dtype, shape, order = value.args[:4]
        fortran = order == "F"
    elif constructor == "scalar":
        (dtype, data), shape, fortran = value.args, (), False
    else:
        raise InputError(f"it has a {value.name} where an array belongs.")
    code = dtype.state[1] + dtype.args[0]
    if not re.fullmatch(r"[<>|=][biuf][1248]", code):
        raise InputError(f"it has an array of {code!r}, which is not a type of number.")
    return np.frombuffer(data, code).reshape(shape, order="F" if fortran else "C")
