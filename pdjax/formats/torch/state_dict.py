"""A PyTorch state dict as NumPy arrays, from either of torch's containers, without torch."""

import functools
import io
import math
import zipfile
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from pdjax.errors import InputError
from pdjax.formats.archives import MAX_MEMBER_BYTES, Archive
from pdjax.formats.limits import checked_shape, require_within
from pdjax.formats.torch import pickles

_DTYPES: dict[str, np.dtype[Any]] = {
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.BoolStorage": np.dtype("?"),
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.IntStorage": np.dtype("<i4"),
    "torch.LongStorage": np.dtype("<i8"),
}


def read_state_dict(data: bytes, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """The tensors whose names are `wanted`, as float32. Nested names are joined by dots."""
    tensors, storage = _open_zip(data) if data.startswith(b"PK") else _open_legacy(data)
    tensors = {name: tensor for name, tensor in tensors.items() if wanted(name)}
    sizes = (math.prod(checked_shape(tensor.args[2])) for tensor in tensors.values())
    if 4 * sum(sizes) > MAX_MEMBER_BYTES:
        raise InputError(f"its weights take more than the limit of {MAX_MEMBER_BYTES:,} bytes.")
    return {name: _to_array(tensor, storage) for name, tensor in tensors.items()}


def _named(state: Any, prefix: str = "") -> dict[str, pickles.Record]:
    """An optimiser's state is nested, and has plain settings beside its tensors."""
    tensors: dict[str, pickles.Record] = {}
    for key, value in pickles.to_dict(state).items():
        if isinstance(value, dict):
            tensors |= _named(value, f"{prefix}{key}.")
        elif isinstance(value, pickles.Record):
            tensors[f"{prefix}{key}"] = value
    return tensors


def _storage_of(tensor: pickles.Record) -> tuple[str, np.dtype[Any]]:
    _, kind, key = tensor.args[0][:3]
    if not isinstance(key, str):
        raise TypeError("a tensor's storage has no name")
    return key, _DTYPES[kind.name]


def _open_zip(data: bytes) -> tuple[dict[str, pickles.Record], Callable[[str], bytes]]:
    archive = Archive(zipfile.ZipFile(io.BytesIO(data)))
    require_within("bytes of weights", archive.unpacked_bytes, MAX_MEMBER_BYTES)
    folder = archive.folder_holding("data.pkl")
    tensors = _named(pickles.loads(archive.read(f"{folder}data.pkl")))
    return tensors, functools.cache(lambda key: archive.read(f"{folder}data/{key}"))


def _open_legacy(data: bytes) -> tuple[dict[str, pickles.Record], Callable[[str], bytes]]:
    """Three header pickles, the dict, the order of storages, then each with its length."""
    stream = io.BytesIO(data)
    *_, state_dict, keys = (pickles.read_next(stream) for _ in range(5))
    tensors = _named(state_dict)
    dtypes = dict(map(_storage_of, tensors.values()))
    storages = {}
    for key in keys:
        length = int.from_bytes(stream.read(8), "little")
        storages[key] = stream.read(length * dtypes[key].itemsize)
    return tensors, storages.__getitem__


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
