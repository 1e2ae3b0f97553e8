"""Hashable descriptions of observations and actions."""

import contextlib
import dataclasses
import math
import sys
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from pdjax.errors import InputError

Observation = Any  # An array, or a dict of them.
Shape = tuple[int, ...]


def _batch_shape(value: Array, shape: Shape) -> Shape:
    batch_rank = value.ndim - len(shape)
    if batch_rank < 0 or value.shape[batch_rank:] != shape:
        raise InputError(
            f"Expected observations of shape {shape}, after any batch axes, but got {value.shape}."
        )
    return value.shape[:batch_rank]


@dataclasses.dataclass(frozen=True)
class Box:
    """Real arrays. Bounds are flat, and a single entry stands for every element."""

    shape: Shape
    low: tuple[float, ...] = (-math.inf,)
    high: tuple[float, ...] = (math.inf,)

    @classmethod
    def between(cls, low: ArrayLike, high: ArrayLike, shape: Shape | None = None) -> Self:
        shape = tuple(map(int, np.shape(low) if shape is None else shape))
        flat = (np.broadcast_to(np.asarray(bound, np.float32), shape) for bound in (low, high))
        return cls(shape, *(tuple(bound.ravel().tolist()) for bound in flat))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Flat lower and upper bounds."""
        low, high = (
            np.broadcast_to(np.array(b, np.float32), self.size) for b in (self.low, self.high)
        )
        return low, high

    @property
    def is_bounded(self) -> bool:
        return all(np.isfinite(bound).all() for bound in self.bounds)

    @property
    def center_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """Flat midpoints and half-widths; 0 and 1 where an element has no finite width."""
        low, high = self.bounds
        bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return low / 2 + high / 2, high / 2 - low / 2

    def clip(self, flat: Array) -> Array:
        """Flat values as a member of the space."""
        low, high = (np.broadcast_to(bound, flat.shape) for bound in self.bounds)
        return jnp.clip(flat, low, high).reshape(*flat.shape[:-1], *self.shape)

    def flatten(self, value: Observation) -> Array:
        value = jnp.asarray(value, jnp.float32)
        return value.reshape(*_batch_shape(value, self.shape), self.size)

    def to_unit(self, flat: Array) -> Array:
        """Flat values in units that put the bounds at -1 and 1."""
        center, radius = (np.broadcast_to(x, flat.shape) for x in self.center_and_radius)
        return (flat - center) / radius

    def shifted(self, value: Array, shift: Array) -> Array:
        """A member of the space, moved by a flat `shift` in units of half the range."""
        radius = np.broadcast_to(self.center_and_radius[1], shift.shape)
        return self.clip(self.flatten(value) + (shift * radius).astype(jnp.float32))

    def from_unit(self, flat: Array) -> Array:
        """The member of the space that `to_unit` gives those values for."""
        center, radius = (np.broadcast_to(x, flat.shape) for x in self.center_and_radius)
        return self.clip(center + radius * flat)

    def sample(self, key: Array, batch_shape: Shape = ()) -> Array:
        """Uniform within the bounds, or within [-1, 1] where there are none."""
        center, radius = self.center_and_radius
        low, high = (
            np.broadcast_to(edge, (*batch_shape, self.size))
            for edge in (center - radius, center + radius)
        )
        return self.clip(jax.random.uniform(key, low.shape, jnp.float32, low, high))

    def __str__(self) -> str:
        if not np.isfinite(self.low + self.high).any():
            return f"real {self.shape}"
        low, high = (
            f"{bound[0]:g}" if len(set(bound)) == 1 else f"({', '.join(f'{b:g}' for b in bound)})"
            for bound in (self.low, self.high)
        )
        return f"real {self.shape} in [{low}, {high}]"


@dataclasses.dataclass(frozen=True)
class Image(Box):
    """Of shape (height, width, channels). It also reads images whose channels come first."""

    @property
    def layouts(self) -> tuple[Shape, Shape]:
        return self.shape, (self.shape[2], *self.shape[:2])

    def flatten(self, value: Observation) -> Array:
        value = jnp.asarray(value)
        moved = value.shape[-3:] == self.layouts[1] != self.shape
        return super().flatten(jnp.moveaxis(value, -3, -1) if moved else value)


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One choice among `count`, numbered from `start`; or, for a tuple, one choice per entry."""

    count: int | tuple[int, ...]
    start: int = 0

    @property
    def shape(self) -> Shape:
        return np.shape(self.count)

    @property
    def size(self) -> int:
        return int(np.sum(self.count))

    @property
    def valid(self) -> np.ndarray:
        """Which entries of a `[*shape, largest count]` table are real choices, not padding."""
        return np.arange(np.max(self.count)) < np.asarray(self.count)[..., None]

    def table(self, flat: Array) -> Array:
        """One number per choice, `[..., size]`, laid out like `valid` and padded with -inf."""
        if not self.shape:
            return flat
        gathered = flat[..., np.cumsum(self.valid).reshape(self.valid.shape) - 1]
        return jnp.where(np.broadcast_to(self.valid, gathered.shape), gathered, -jnp.inf)

    def untable(self, table: Array) -> Array:
        """The inverse of `table`."""
        if not self.shape:
            return table
        return table.reshape(*table.shape[:-2], self.valid.size)[..., np.flatnonzero(self.valid)]

    def flatten(self, value: Observation) -> Array:
        """One-hot codes, side by side."""
        value = jnp.asarray(value)
        _batch_shape(value, self.shape)
        codes = jax.nn.one_hot(value - self.start, self.valid.shape[-1], dtype=jnp.float32)
        return self.untable(codes)

    def sample(self, key: Array, batch_shape: Shape = ()) -> Array:
        counts = np.broadcast_to(self.count, (*batch_shape, *self.shape))
        return self.start + jax.random.randint(key, counts.shape, 0, counts, jnp.int32)

    def __str__(self) -> str:
        return f"discrete {self.count}" + (f" from {self.start}" if self.start else "")


@dataclasses.dataclass(frozen=True)
class Group:
    """A dict of observations, or a tuple when the keys are positions.

    It flattens in the order of `parts`: that of the keys, unless an imported policy has its own.
    """

    parts: tuple[tuple[str | int, "Space"], ...]

    @classmethod
    def of(cls, parts: dict[Any, "Space"]) -> Self:
        return cls(tuple(sorted(parts.items())))

    @property
    def size(self) -> int:
        return sum(space.size for _, space in self.parts)

    def __getitem__(self, key: str | int) -> Any:
        return dict(self.parts)[key]

    def split(self, flat: Array) -> dict[Any, Array]:
        """Each part's share of flattened values."""
        ends = np.cumsum([space.size for _, space in self.parts[:-1]], dtype=int)
        return dict(zip(dict(self.parts), jnp.split(flat, ends, axis=-1), strict=True))

    def sample(self, key: Array, batch_shape: Shape = ()) -> dict[Any, Any]:
        keys = jax.random.split(key, len(self.parts))
        return {k: x.sample(keys[i], batch_shape) for i, (k, x) in enumerate(self.parts)}

    def select(self, value: Observation) -> dict[Any, Any]:
        """Its own parts of an observation, which may have more."""
        try:
            return {key: value[key] for key, _ in self.parts}
        except (KeyError, IndexError, TypeError):
            raise InputError(f"Expected observations with the parts {self}.") from None

    def flatten(self, value: Observation) -> Array:
        parts = self.select(value)
        return jnp.concatenate([space.flatten(parts[key]) for key, space in self.parts], axis=-1)

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {space}" for key, space in self.parts) + "}"


Space = Box | Discrete | Group
ActionSpace = Box | Discrete


def observation_space_like(example: Observation) -> Space:
    """The space of real observations shaped like one unbatched example."""
    if hasattr(example, "items"):
        return Group.of({key: observation_space_like(part) for key, part in example.items()})
    return Box(tuple(example.shape))


def batch_shape_of(obs: Observation, space: Space) -> Shape:
    if isinstance(space, Group):
        key, part = space.parts[0]
        return batch_shape_of(obs[key], part)
    return tuple(obs.shape[: max(obs.ndim - len(space.shape), 0)])


def is_tensor(value: Any) -> bool:
    """Whether it is torch's, which pdjax never imports."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_arrays(obs: Any, space: Space) -> Observation:
    """The parts that `space` has, as arrays. They may have been lists or torch's tensors."""
    if isinstance(space, Group):
        parts = space.select(obs)
        return {key: as_arrays(parts[key], part) for key, part in space.parts}
    if isinstance(obs, np.ndarray | Array):
        return obs
    if hasattr(obs, "detach"):  # NumPy takes no tensor that has a gradient, or is on a GPU.
        obs = (obs.float() if obs.is_floating_point() else obs).detach().cpu()
    if any(isinstance(x, Array) for x in jax.tree.leaves(obs)):
        return jnp.asarray(obs)
    with contextlib.suppress(ValueError):
        if (array := np.asarray(obs)).dtype.kind in "biuf":
            return array
    raise InputError(f"Expected an array of {space} observations, but got a {type(obs).__name__}.")
