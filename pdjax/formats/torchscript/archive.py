"""What a TorchScript file holds: a tree of modules, and the syntax trees of their classes."""

import ast
import dataclasses
import functools
import zipfile
from typing import Any

import numpy as np

from pdjax.formats.archives import MAX_MEMBER_BYTES, Archive
from pdjax.formats.graph.program import checked_total
from pdjax.formats.limits import checked_shape, require_within
from pdjax.formats.torch import pickles
from pdjax.formats.torch.state_dict import stored_array
from pdjax.formats.torchscript.tensors import UnsupportedError

MAX_CODE_BYTES, MAX_VALUES = 2**21, 2**16
Definition = ast.ClassDef | ast.FunctionDef


@dataclasses.dataclass(eq=False)
class Module:
    """An instance of one of the file's classes. Its tensors are NumPy arrays until it is traced."""

    kind: str
    attributes: dict[str, Any]


class Script:
    def __init__(self, opened: zipfile.ZipFile) -> None:
        self._archive = Archive(opened)
        require_within("bytes of weights", self._archive.unpacked_bytes, MAX_MEMBER_BYTES)
        self._folder = self._archive.folder_holding("constants.pkl")
        code = (x for name, x in self._archive.members.items() if name.endswith(".py"))
        require_within("bytes of code", sum(x.file_size for x in code), MAX_CODE_BYTES)
        self._read = functools.cache(lambda name: self._archive.read(f"{self._folder}{name}"))
        self._definitions = functools.cache(self._parse)
        self._count = self._numbers = 0
        self.module, self.constants = (self._load(name) for name in ("data", "constants"))

    def find(self, qualified: str) -> Definition | None:
        """The class or function with a name such as `__torch__.torch.nn.functional.elu`."""
        module, _, name = qualified.rpartition(".")
        return self._definitions(f"code/{module.replace('.', '/')}.py").get(name)

    def _parse(self, file: str) -> dict[str, Definition]:
        if f"{self._folder}{file}" not in self._archive.members:
            return {}
        body = ast.parse(self._read(file)).body
        return {each.name: each for each in body if isinstance(each, Definition)}

    def _load(self, name: str) -> Any:
        seen: dict[int, Any] = {}

        def convert(value: Any) -> Any:
            require_within("values in its modules", self._count, MAX_VALUES)
            self._count += 1
            if isinstance(value, dict):
                return {key: convert(x) for key, x in value.items()}
            if isinstance(value, list | tuple):
                return type(value)(map(convert, value))
            if isinstance(value, pickles.Record):
                if id(value) not in seen:  # An LSTM lists its weights twice.
                    seen[id(value)] = build(value)
                return seen[id(value)]
            return value

        def build(record: pickles.Record) -> Any:
            if record.name.startswith("torch._utils._rebuild_tensor"):
                shape = checked_shape(record.args[2])
                self._numbers = checked_total({name: shape}, self._numbers)
                if 0 in shape:
                    return np.zeros(shape, np.float32)
                return _narrowed(stored_array(record, lambda key: self._read(f"{name}/{key}")))
            if record.name.startswith("torch.jit._pickle."):  # A list or a dict, with its type.
                return convert(record.args[0])
            if record.name.startswith("__torch__.") and isinstance(record.state, dict):
                return Module(record.name, convert(record.state))
            if record.name in ("torch.device", "collections.OrderedDict"):
                return convert(record.items) if record.items else "cpu"
            raise UnsupportedError(f"holds a {record.name}")

        return convert(pickles.loads(self._read(f"{name}.pkl")))


def _narrowed(array: np.ndarray) -> np.ndarray:
    """In the types that graphs have."""
    if array.dtype in (np.bool_, np.uint8):
        return array.copy()
    if array.dtype.kind == "i":
        return np.array(np.clip(array.astype(np.int64), -(2**31), 2**31 - 1), np.int32)
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is refused later.
        return np.array(array, np.float32, order="C")
