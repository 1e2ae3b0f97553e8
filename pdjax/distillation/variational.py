"""Sparse variational dropout (Molchanov et al., 2017): weights that learn their own noise."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.policy.networks import ACTIVATIONS, Params, dense_layers

_K1, _K2, _K3 = 0.63576, 1.8732, 1.48695
_FIRST_STD, _FIRST_LOG_SIGMA = 0.02, -5.0


def log_alpha(mean: Array, log_sigma: Array) -> Array:
    """The log of a weight's ratio of noise to signal."""
    return jnp.clip(2 * log_sigma - 2 * jnp.log(jnp.abs(mean) + 1e-16), -10, 10)


def weight_kl(log_alpha: Array) -> Array:
    """Of each weight's posterior from the log-uniform prior. It falls to 0 as the noise grows."""
    return _K1 * jax.nn.sigmoid(-_K2 - _K3 * log_alpha) + 0.5 * jax.nn.softplus(-log_alpha)


def noisy_dense(inputs: Array, layer: Params, log_sigma: Array, normal: Array) -> Array:
    """As if each row of `inputs` met its own sample of the weights."""
    variance = jnp.square(inputs) @ jnp.exp(2 * log_sigma) + 1e-8  # The root is steep at 0.
    return inputs @ layer["kernel"] + layer["bias"][None] + jnp.sqrt(variance) * normal


class VariationalMLP(NamedTuple):
    means: Params  # As an MLP has them.
    log_sigmas: Array  # One flat vector, so that SOAP does not mix unrelated weights' noise.

    @classmethod
    def like(cls, key: Array, params: Params) -> Self:
        count = sum(layer["kernel"].size for layer in params.values())
        start = cls(params, jnp.full(count, _FIRST_LOG_SIGMA, jnp.float32))
        kernels = start._by_layer(_FIRST_STD * jax.random.normal(key, (count,), jnp.float32))
        return start._replace(means={k: params[k] | {"kernel": x} for k, x in kernels.items()})

    def _by_layer(self, flat: Array) -> dict[str, Array]:
        kernels = {name: self.means[name]["kernel"] for name in dense_layers(self.means)}
        parts = jnp.split(flat, np.cumsum([kernel.size for kernel in kernels.values()])[:-1])
        return {k: x.reshape(kernels[k].shape) for k, x in zip(kernels, parts, strict=True)}

    def _log_alphas(self) -> dict[str, Array]:
        log_sigmas = self._by_layer(self.log_sigmas)
        return {name: log_alpha(self.means[name]["kernel"], x) for name, x in log_sigmas.items()}

    def kl(self) -> Array:
        return jnp.stack([weight_kl(x).sum() for x in self._log_alphas().values()]).sum()

    def pruned(self, threshold: float | Array) -> Params:
        """The one mask for both acting and counting."""
        return {
            name: self.means[name] | {"kernel": self.means[name]["kernel"] * (x < threshold)}
            for name, x in self._log_alphas().items()
        }

    def sample(self, normal: Array, inputs: Array, activation: str) -> Array:
        """`normal` has a number for each row of `inputs` and each unit of every layer."""
        layers = self._by_layer(self.log_sigmas)
        widths = [log_sigma.shape[1] for log_sigma in layers.values()]
        normals = jnp.split(normal, np.cumsum(widths)[:-1], axis=1)
        for index, (name, log_sigma) in enumerate(layers.items()):
            inputs = ACTIVATIONS[activation](inputs) if index else inputs
            inputs = noisy_dense(inputs, self.means[name], log_sigma, normals[index])
        return inputs
