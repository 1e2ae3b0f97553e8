"""torch's operations that make, describe, convert or rearrange tensors."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdjax.formats.limits import require_within
from pdjax.formats.torchscript.arithmetic import Operation, alike, code_of, type_of, where
from pdjax.formats.torchscript.plain import MAX_LENGTH
from pdjax.formats.torchscript.tensors import SizeError, Tensor, Trace, UnsupportedError

Ints = Sequence[int]


def _moving(move: Callable[..., np.ndarray]) -> Operation:
    return lambda g, x, *arguments: x.rearranged(lambda places: move(places, *arguments))


def _along(x: np.ndarray, dim: int, index: Any) -> np.ndarray:
    part: np.ndarray = x[(*[slice(None)] * range(x.ndim)[dim], index, ...)]
    return part


def _slice(x: np.ndarray, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return _along(x, dim, slice(start, end, step))


def _narrow(g: Trace, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start = start + x.shape[dim] if start < 0 else start
    if start + length > x.shape[dim]:
        raise SizeError(x, x.shape[dim], start + length)
    return x.rearranged(lambda places: _slice(places, dim, start, start + length))


def _squeeze(x: np.ndarray, dim: int | Ints | None = None) -> np.ndarray:
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze(tuple(axis for axis in axes if x.ndim and x.shape[axis] == 1))


def reshape(g: Trace, x: Tensor, shape: Ints) -> Tensor:
    stated = math.prod(length for length in shape if length != -1)
    if x.size % stated if -1 in shape else x.size != stated:
        raise SizeError(x, x.size, stated)
    return x.rearranged(lambda places: places.reshape(shape))


def _flatten(x: np.ndarray, start: int = 0, end: int = -1) -> np.ndarray:
    shape = x.shape or (1,)
    start, end = range(len(shape))[start], range(len(shape))[end] + 1
    return x.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])


def _unflatten(g: Trace, x: Tensor, dim: int, sizes: Ints, names: Any = None) -> Tensor:
    return reshape(g, x, [*x.shape[:dim], *sizes, *x.shape[dim:][1:]])


def _expand(g: Trace, x: Tensor, sizes: Ints, implicit: bool = False) -> Tensor:
    return x.expand([x.shape[i] if n == -1 else n for i, n in enumerate(sizes, -len(sizes))])


def _repeat(g: Trace, x: Tensor, times: Ints) -> Tensor:
    g.budget.allocate([x.size, *times])
    return x.rearranged(lambda places: np.tile(places, times))


def _repeat_each(g: Trace, x: Tensor, times: Any, dim: int | None = None, **_: Any) -> Tensor:
    times = times.known("a count") if isinstance(times, Tensor) else times
    g.budget.allocate([x.size, int(np.max(times))])
    return x.rearranged(lambda places: np.repeat(places, times, dim))


def _split(g: Trace, x: Tensor, sizes: int | Ints, dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, int):
        require_within("entries in a list of its code", x.shape[dim] // sizes, MAX_LENGTH)
        edges = [*range(0, x.shape[dim], sizes), x.shape[dim]]
    elif (edges := [0, *itertools.accumulate(sizes)])[-1] != x.shape[dim]:
        raise SizeError(x, x.shape[dim], edges[-1])
    g.budget.spend(len(edges))
    places = x.places
    return [Tensor(g, x.storage, _slice(places, dim, *span)) for span in itertools.pairwise(edges)]


def _chunk(g: Trace, x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split(g, x, math.ceil(x.shape[dim] / chunks), dim)


def _unbind(g: Trace, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.rearranged(lambda places: places.squeeze(dim)) for part in _split(g, x, 1, dim)]


def concatenate(g: Trace, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [x for x in tensors if x.size] or tensors[:1]
    for x, other in itertools.pairwise(sorted(parts, key=lambda x: -x.size)):
        for axis, (found, wanted) in enumerate(zip(x.shape, other.shape, strict=True)):
            if found != wanted and axis != dim % x.ndim:
                raise SizeError(x, found, wanted)
    dtype = max((x.dtype for x in parts), key=lambda x: "buif".index(x.kind))
    return g.emit("Concat", *(x.cast(dtype) for x in parts), axis=dim)


def stack(g: Trace, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return concatenate(g, [x.rearranged(lambda p: np.expand_dims(p, dim)) for x in tensors], dim)


def _index_select(g: Trace, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _index(g, x, [*[None] * range(x.ndim)[dim], index])


def _key(g: Trace, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    key = [slice(None) if i is None else i.known("which elements it takes") for i in indices]
    arrays = [i for i in key if isinstance(i, np.ndarray)]
    left = [n for i, n in itertools.zip_longest(indices, x.shape) if i is None]
    g.budget.allocate([*np.broadcast_shapes(*(i.shape for i in arrays)), *left])
    return (*key, ...)


def _index(g: Trace, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    (axis, first), *others = [(axis, i) for axis, i in enumerate(indices) if i is not None]
    if not others and not first.is_known and first.dtype == np.int32:
        return g.emit("Gather", x, first, axis=axis)
    key = _key(g, x, indices)
    return x.rearranged(lambda places: places[key].copy())


def _index_put(
    g: Trace, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if accumulate:
        raise UnsupportedError("accumulates through index_put")
    mask, *others = indices
    if mask is not None and not others and mask.dtype == np.bool_ and values.size == 1:
        mask = reshape(g, mask, [*mask.shape, *[1] * (x.ndim - mask.ndim)])
        return where(g, mask, reshape(g, values, []).cast(x.dtype), x)
    result = x.copy()
    Tensor(g, result.storage, result.places[_key(g, x, indices)]).write(values)
    return result


def pad(g: Trace, x: Tensor, pads: Ints, mode: str = "constant", value: Any = None) -> Tensor:
    widths = [(0, 0)] * (x.ndim - len(pads) // 2) + list(itertools.batched(pads, 2))[::-1]
    if mode == "constant":
        ordered = tuple(itertools.chain(*zip(*widths, strict=True)))
        return g.emit("Pad", x, pads=ordered, value=value or 0)
    g.budget.allocate([n + sum(width) for n, width in zip(x.shape, widths, strict=True)])
    kind: Any = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}[mode]
    return x.rearranged(lambda places: np.pad(places, widths, kind))


def _full(g: Trace, shape: Ints, value: Any, dtype: int | None = None, **_: Any) -> Tensor:
    g.budget.allocate(shape)
    if not isinstance(value, int | float):
        raise TypeError("it fills a tensor with what is not a number")
    return g.constant(np.full(shape, value, None if dtype is None else type_of(dtype)))


def _full_like(g: Trace, x: Tensor, value: Any, dtype: int | None = None, **_: Any) -> Tensor:
    return _new_full(g, x, x.shape, value, dtype)


def _new_full(
    g: Trace, x: Tensor, shape: Ints, value: Any, dtype: int | None = None, **_: Any
) -> Tensor:
    return _full(g, shape, value, code_of(x.dtype) if dtype is None else dtype)


def _filled(name: str, value: float) -> dict[str, Operation]:
    return {
        name: lambda g, shape, **named: _full(g, shape, value, **named),
        f"{name}_like": lambda g, x, **named: _full_like(g, x, value, **named),
        f"new_{name}": lambda g, x, shape, **named: _new_full(g, x, shape, value, **named),
    }


def _literal(g: Trace, data: Any, dtype: int | None = None, **_: Any) -> Tensor:
    made = g.tensor(data)
    return made if dtype is None else made.cast(type_of(dtype))


def _arange(g: Trace, *bounds: float, **named: Any) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    g.budget.allocate([math.ceil((stop - start) / step)])
    return _literal(g, np.arange(start, stop, step), **named)


def _to(g: Trace, x: Tensor, *arguments: Any, **named: Any) -> Tensor:
    """The first number or tensor among the arguments has the type; a device is text."""
    for each in (named.get("dtype"), *arguments):
        if isinstance(each, Tensor) or type(each) is int:
            return x.cast(each.dtype if isinstance(each, Tensor) else type_of(each))
    return x


def _number(kind: Callable[[Any], Any]) -> Operation:
    return lambda g, x: kind(x.known("a branch or a plain number").item())


def _one_hot(g: Trace, x: Tensor, classes: int) -> Tensor:
    if classes < 0:
        raise UnsupportedError("lets the observation decide the length of a one-hot code")
    return g.emit("OneHot", x, np.arange(2), depth=classes)


def _triangle(keep: Callable[..., np.ndarray]) -> Operation:
    def operation(g: Trace, x: Tensor, diagonal: int = 0) -> Tensor:
        mask = keep(np.ones(x.shape[-2:], bool), diagonal)
        return where(g, g.constant(mask), x, np.zeros((), x.dtype))

    return operation


def _roll(x: np.ndarray, shifts: Any, dims: Any = ()) -> np.ndarray:
    return np.roll(x, shifts, dims if dims not in ((), []) else None)


OPERATIONS: dict[str, Operation] = {
    # Making.
    **_filled("empty", 0.0),
    **_filled("ones", 1.0),
    **_filled("zeros", 0.0),
    **dict.fromkeys(("NumToTensor", "as_tensor", "scalar_tensor", "tensor"), _literal),
    "arange": _arange,
    "full": _full,
    "full_like": _full_like,
    "new_full": _new_full,
    "one_hot": _one_hot,
    # Describing.
    **dict.fromkeys(("is_cuda", "is_nested", "requires_grad"), lambda g, x: False),
    **dict.fromkeys(("shape", "size"), lambda g, x, dim=slice(None): list(x.shape)[dim]),
    **dict.fromkeys(("item", "ScalarImplicit"), _number(lambda x: x)),
    "bool": _number(bool),
    "device": lambda g, x: "cpu",
    "dim": lambda g, x: x.ndim,
    "dtype": lambda g, x: code_of(x.dtype),
    "float": _number(float),
    "int": _number(int),
    "is_floating_point": lambda g, x: x.dtype == np.float32,
    "layout": lambda g, x: 0,
    "len": lambda g, x: x.shape[0],
    "numel": lambda g, x: x.size,
    # Converting and writing. The forms that end in an underscore write these results in place.
    **dict.fromkeys(("alias", "cpu", "cuda", "data", "detach", "lift_fresh"), lambda g, x: x),
    **dict.fromkeys(("to", "type_as"), _to),
    "clone": lambda g, x, **_: x.copy(),
    "contiguous": lambda g, x, **_: x if x.view is None or x.view.flags.c_contiguous else x.copy(),
    "copy": lambda g, x, source, non_blocking=False: g.tensor(source),
    "fill": lambda g, x, value: g.tensor(value),
    "index_put": _index_put,
    "zero": lambda g, x: g.tensor(0),
    # Rearranging.
    **dict.fromkeys(("cat", "concat", "concatenate"), concatenate),
    **dict.fromkeys(("chunk", "unsafe_chunk"), _chunk),
    **dict.fromkeys(("numpy_T", "t"), _moving(np.transpose)),
    **dict.fromkeys(("repeat", "tile"), _repeat),
    **dict.fromkeys(("reshape", "view"), reshape),
    **dict.fromkeys(("reshape_as", "view_as"), lambda g, x, like: reshape(g, x, like.shape)),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    **dict.fromkeys(("swapaxes", "transpose"), _moving(np.swapaxes)),
    **{
        f"{name}_pad{rank}d": lambda g, x, pads, mode=mode: pad(g, x, pads, mode)
        for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
        for rank in (1, 2)
    },
    "broadcast_tensors": lambda g, tensors: [
        x.expand(np.broadcast_shapes(*(y.shape for y in alike(g, *tensors)))) for x in tensors
    ],
    "constant_pad_nd": lambda g, x, pads, value=0: pad(g, x, pads, value=value),
    "embedding": lambda g, table, index, *_: _index(g, table, [index]),
    "expand": _expand,
    "expand_as": lambda g, x, like: x.expand(like.shape),
    "flatten": _moving(_flatten),
    "flip": _moving(lambda x, dims: np.flip(x, dims).copy()),
    "gather": lambda g, x, dim, index, **_: g.emit("GatherElements", x, index, axis=dim),
    "hstack": lambda g, tensors: concatenate(g, tensors, min(tensors[0].ndim - 1, 1)),
    "index": _index,
    "index_select": _index_select,
    "movedim": _moving(np.moveaxis),
    "narrow": _narrow,
    "pad": pad,
    "permute": _moving(np.transpose),
    "repeat_interleave": _repeat_each,
    "roll": _moving(_roll),
    "select": _moving(lambda x, dim, index: _along(x, dim, range(x.shape[dim])[index])),
    "slice": _moving(_slice),
    "squeeze": _moving(_squeeze),
    "stack": stack,
    "tril": _triangle(np.tril),
    "triu": _triangle(np.triu),
    "unbind": _unbind,
    "unflatten": _unflatten,
    "unsqueeze": _moving(np.expand_dims),
}
