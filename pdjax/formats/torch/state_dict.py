"""What `torch.save` wrote, as NumPy arrays, from either of torch's containers, without torch."""

import dataclasses
import functools
import io
import math
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, Self

import ml_dtypes
import numpy as np

from pdjax.errors import InputError
from pdjax.formats.archives import MAX_MEMBER_BYTES, Archive
from pdjax.formats.limits import checked_shape, contents, require_within
from pdjax.formats.torch import pickles

_DTYPES: dict[str, np.dtype[Any]] = {
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.BoolStorage": np.dtype("?"),
    "torch.ByteStorage": np.dtype("u1"),
    "torch.CharStorage": np.dtype("i1"),
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.IntStorage": np.dtype("<i4"),
    "torch.LongStorage": np.dtype("<i8"),
    "torch.ShortStorage": np.dtype("<i2"),
}
MAX_NAMES = 2**22
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


@dataclasses.dataclass(frozen=True)
class TorchFile:
    saved: Any  # With tensors and all other objects as inert records.
    storage: Callable[[str], bytes]

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(*(_open_zip(data) if data.startswith(b"PK") else _open_legacy(data)))

    def arrays(self, state: Any, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
        """The `wanted` tensors of a part of `saved`, as float32. Dots join nested names."""
        tensors = {name: tensor for name, tensor in _named(state).items() if wanted(name)}
        sizes = (math.prod(checked_shape(tensor.args[2])) for tensor in tensors.values())
        if 4 * sum(sizes) > MAX_MEMBER_BYTES:
            raise InputError(f"its weights take more than the limit of {MAX_MEMBER_BYTES:,} bytes.")
        return {name: _to_array(tensor, self.storage) for name, tensor in tensors.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        named = _named(self.saved) if is_mapping(self.saved) else {}
        return {name: checked_shape(x.args[2]) for name, x in named.items() if is_tensor(x)}


def read_state_dict(data: bytes, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    file = TorchFile.of(data)
    return file.arrays(file.saved, wanted)


def is_legacy(start: bytes) -> bool:
    """Whether a file that starts so is in the container of torch before 1.6."""
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]


def is_mapping(value: Any) -> bool:
    return isinstance(value, dict) or _is_record(value, "collections.OrderedDict")


def is_tensor(value: Any) -> bool:
    return _is_record(value, "torch._utils._rebuild_tensor")


def _is_record(value: Any, name: str) -> bool:
    return isinstance(value, pickles.Record) and value.name.startswith(name)


def _named(state: Any) -> dict[str, pickles.Record]:
    """An optimiser's state is nested, and has plain settings beside its tensors."""
    tensors, waiting, count = {}, [("", state)], 0
    while waiting:
        name, value = waiting.pop()
        if is_mapping(value):  # It may hold itself.
            items = pickles.to_dict(value).items()
            waiting += [(f"{name}.{key}" if name else str(key), x) for key, x in reversed(items)]
            count += sum(len(name) + len(str(key)) + 1 for key, _ in items)
            require_within("characters in the names of its arrays", count, MAX_NAMES)
        elif _is_record(value, "torch._utils._rebuild_parameter"):
            tensors[name] = value.args[0]
        elif isinstance(value, pickles.Record):
            tensors[name] = value
    return tensors


def records_in(saved: Any) -> Iterator[pickles.Record]:
    """Each once, at any depth."""
    waiting, seen = [saved], set()
    while waiting:
        value = waiting.pop()
        if not isinstance(value, pickles.Record):
            waiting += contents(value)
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += [value.args, value.state, value.items]
            yield value


def _storage_of(tensor: pickles.Record) -> tuple[str, np.dtype[Any]]:
    _, kind, key = tensor.args[0][:3]
    if not isinstance(key, str):
        raise TypeError("a tensor's storage has no name")
    return key, _DTYPES[kind.name]


def _open_zip(data: bytes) -> tuple[Any, Callable[[str], bytes]]:
    archive = Archive(zipfile.ZipFile(io.BytesIO(data)))
    require_within("bytes of weights", archive.unpacked_bytes, MAX_MEMBER_BYTES)
    folder = archive.folder_holding("data.pkl")
    saved = pickles.loads(archive.read(f"{folder}data.pkl"))
    return saved, functools.cache(lambda key: archive.read(f"{folder}data/{key}"))


def _open_legacy(data: bytes) -> tuple[Any, Callable[[str], bytes]]:
    """Three header pickles, what was saved, the order of storages, then each with its length."""
    stream = io.BytesIO(data)
    *_, saved, keys = (pickles.read_next(stream) for _ in range(5))
    dtypes = dict(map(_storage_of, filter(is_tensor, records_in(saved))))
    storages = {}
    for key in keys:
        length = int.from_bytes(stream.read(8), "little")
        storages[key] = stream.read(length * dtypes[key].itemsize)
    return saved, storages.__getitem__


def _to_array(tensor: pickles.Record, storage: Callable[[str], bytes]) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # What is not finite is refused later.
        return stored_array(tensor, storage).astype("f4")


def stored_array(tensor: pickles.Record, storage: Callable[[str], bytes]) -> np.ndarray:
    """A view of the storage, in its own type."""
    key, dtype = _storage_of(tensor)
    (offset,), shape, strides = map(checked_shape, (tensor.args[1:2], *tensor.args[2:4]))
    stored = np.frombuffer(storage(key), dtype)
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if not 0 < math.prod(shape) <= stored.size or last >= stored.size:
        raise ValueError(f"a tensor of shape {shape} does not lie within its storage")
    strides = tuple(stride * dtype.itemsize for stride in strides)
    return np.lib.stride_tricks.as_strided(stored[offset:], shape, strides)
