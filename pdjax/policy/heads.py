"""Action heads: from a network's outputs to the environment's actions."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.policy.spaces import ActionSpace, Box, Discrete

Kind = Literal["deterministic", "gaussian", "logits", "q_values"]
Bounding = Literal["clip", "scale", "tanh"]


class Prediction(NamedTuple):
    """All that a policy says about an observation."""

    action: Array  # The deterministic action.
    location: Array  # Real actions: the flat mean before bounding. Discrete: logits or Q-values.
    log_std: Array | None = None  # Of a Gaussian around `location`.

    def at(self, normal: Array) -> Array:
        """The Gaussian's draw for that standard normal noise."""
        assert self.log_std is not None
        return self.location + jnp.exp(self.log_std) * normal


@dataclasses.dataclass(frozen=True)
class Head:
    """How outputs become actions of `space`.

    A real output is in the action's own units ("clip"), or spans the bounds over [-1, 1]
    directly ("scale") or after a tanh ("tanh"). The action is always clipped to the bounds.
    """

    space: ActionSpace
    kind: Kind = "deterministic"
    bounding: Bounding = "clip"
    mean_limit: float | None = None  # Clamps the mean before bounding.
    quantiles: int = 1  # Q-values are the mean of this many blocks of outputs.
    epsilon: float = 0.0  # The chance that a sampled Q-value action is uniform.

    @property
    def input_size(self) -> int:
        return self.space.size * (2 if self.kind == "gaussian" else self.quantiles)

    def predict(self, outputs: Array) -> Prediction:
        if isinstance(self.space, Discrete):
            flat = outputs.reshape(*outputs.shape[:-1], self.quantiles, self.space.size).mean(-2)
            scores = self.space.table(flat)
            return Prediction(self.space.start + scores.argmax(-1).astype(jnp.int32), scores)
        mean, log_std = jnp.split(outputs, 2, -1) if self.kind == "gaussian" else (outputs, None)
        if self.mean_limit is not None:
            mean = jnp.clip(mean, -self.mean_limit, self.mean_limit)
        return Prediction(self.space.clip(self.unclipped(mean)), mean, log_std)

    def unclipped(self, location: Array) -> Array:
        """Real outputs in the action's units, flat, before the final clip."""
        assert isinstance(self.space, Box)
        if self.bounding == "clip":
            return location
        center, radius = (np.broadcast_to(x, location.shape) for x in self.space.center_and_radius)
        return center + radius * (jnp.tanh(location) if self.bounding == "tanh" else location)

    def sample(self, key: Array, prediction: Prediction) -> Array:
        if self.kind in ("gaussian", "logits"):
            return self.action_of(self.draw(key, prediction))
        if isinstance(self.space, Box):
            return prediction.action
        return epsilon_greedy(key, self.space, prediction.action, self.epsilon)

    def draw(self, key: Array, prediction: Prediction) -> Array:
        """A sample of the Gaussian before any bounding, or the index of a choice."""
        _, location, log_std = prediction
        if log_std is None:
            return jax.random.categorical(key, location).astype(jnp.int32)
        return prediction.at(jax.random.normal(key, location.shape, location.dtype))

    def action_of(self, draw: Array) -> Array:
        if isinstance(self.space, Box):
            return self.space.clip(self.unclipped(draw))
        return self.space.start + draw

    def log_probability(self, prediction: Prediction, draw: Array) -> Array:
        """Of a whole draw: the sum over its dimensions or choices."""
        _, location, log_std = prediction
        if log_std is not None:
            return gaussian_log_density(location, log_std, draw)
        chosen = jax.nn.one_hot(draw, location.shape[-1], dtype=bool)
        return self._over_choices(jnp.where(chosen, jax.nn.log_softmax(location), 0))

    def entropy(self, prediction: Prediction) -> Array:
        _, location, log_std = prediction
        if log_std is not None:
            return (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1)
        log_p = jax.nn.log_softmax(location)
        return -self._over_choices(jnp.exp(log_p) * jnp.where(jnp.isneginf(log_p), 0, log_p))

    def _over_choices(self, table: Array) -> Array:
        return table.sum(tuple(range(-1 - len(self.space.shape), 0)))


def gaussian_log_density(mean: Array, log_std: Array, value: Array) -> Array:
    score = (value - mean) * jnp.exp(-log_std)
    return -(0.5 * score**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(-1)


def epsilon_greedy(key: Array, space: Discrete, action: Array, epsilon: float | Array) -> Array:
    """Replace each choice by a uniform one with probability `epsilon`."""
    coin_key, choice_key = jax.random.split(key)
    uniform = space.sample(choice_key, action.shape[: action.ndim - len(space.shape)])
    return jnp.where(jax.random.uniform(coin_key, action.shape) < epsilon, uniform, action)
