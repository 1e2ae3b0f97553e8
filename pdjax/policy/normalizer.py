"""The frozen input normaliser of a policy, and the running moments it is fitted from."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.policy.spaces import Group


class Normalizer(NamedTuple):
    """`clip((x - mean) * scale + offset, -limit, limit)` over flat inputs.

    A field has one value, one for each input, or a row of those for each frame of a history.
    """

    mean: Array
    scale: Array
    offset: Array
    limit: Array

    @classmethod
    def from_float64(cls, mean: np.ndarray, std: np.ndarray, limit: float | np.ndarray) -> Self:
        """`offset` keeps what float32 rounds off the mean, which a tiny std would magnify."""
        rounded = mean.astype(np.float32)
        fields = (rounded, 1 / std, (rounded - mean) / std, limit)
        return cls(*(jnp.asarray(np.asarray(field, np.float32)) for field in fields))

    def __call__(self, inputs: Array) -> Array:
        mean, scale, offset, limit = (jnp.broadcast_to(field, inputs.shape) for field in self)
        return jnp.clip((inputs - mean) * scale + offset, -limit, limit)


class Moments(NamedTuple):
    """Running mean and variance of flat inputs."""

    weight: Array
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(jnp.zeros((), jnp.float32), *jnp.zeros((2, size), jnp.float32))

    @classmethod
    def of(cls, inputs: Array) -> Self:
        return cls.empty(inputs.shape[1]).update(inputs, jnp.ones(len(inputs), bool))

    def update(self, inputs: Array, valid: Array) -> Self:
        """Merge the `valid` rows of `[N, D]` inputs; the other rows may hold NaN."""
        added = valid.sum(dtype=jnp.float32)
        mean = inputs.sum(0, where=valid[:, None]) / jnp.maximum(added, 1)
        # A second pass takes out what the sum rounded, which would pass for variance.
        mean += (inputs - mean[None]).sum(0, where=valid[:, None]) / jnp.maximum(added, 1)
        variance = jnp.square(inputs - mean[None]).sum(0, where=valid[:, None])
        variance /= jnp.maximum(added, 1)
        share = added / jnp.maximum(self.weight + added, 1)
        shift = mean - self.mean
        return self._replace(
            weight=self.weight + added,
            mean=self.mean + share * shift,
            variance=(1 - share) * (self.variance + share * shift**2) + share * variance,
        )

    def size(self) -> Array:
        """The root mean square of the first input, kept above zero."""
        return jnp.sqrt(self.variance + jnp.square(self.mean))[0] + 1e-8

    def part(self, space: Group, key: str) -> Self:
        """Of one part of flattened inputs of `space`."""
        return self._replace(
            mean=space.split(self.mean)[key], variance=space.split(self.variance)[key]
        )

    def pooled(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> Self:
        """Shared along `axes` of inputs of that `shape`, such as the positions in an image."""
        means, variances = self.mean.reshape(shape), self.variance.reshape(shape)
        mean = means.mean(axes, keepdims=True)
        variance = (variances + jnp.square(means - mean)).mean(axes, keepdims=True)
        mean, variance = (jnp.broadcast_to(x, shape).ravel() for x in (mean, variance))
        return self._replace(mean=mean, variance=variance)

    def normalizer(self, limit: float = 10.0) -> Normalizer:
        """An input that varies by no more than rounding is centred but not magnified."""
        std = jnp.sqrt(self.variance * self.weight / jnp.maximum(self.weight - 1, 1))
        rounding = 2 * jnp.finfo(jnp.float32).eps * jnp.abs(self.mean) + 1e-12
        scale = 1 / jnp.where(std > rounding, std, 1 + jnp.abs(self.mean))
        return Normalizer(self.mean, scale, jnp.zeros_like(scale), jnp.asarray(limit, jnp.float32))
