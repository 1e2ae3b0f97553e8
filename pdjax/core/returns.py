"""Returns, advantages and temporal-difference targets over time-major `[T, ...]` arrays.

Only `terminated` removes a bootstrap; sums stop wherever an episode is `done` for any reason.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array


def discounted_sums(values: Array, discounts: Array) -> Array:
    """`out[t] = values[t] + discounts[t] * out[t + 1]`, with nothing after the last step."""
    chex.assert_equal_shape([values, discounts])

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        total = step[0] + step[1] * later
        return total, total

    inputs = values, discounts.astype(values.dtype)
    return jax.lax.scan(back, jnp.zeros_like(values[0]), inputs, reverse=True)[1]


def advantages(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    done: Array,
    gamma: float | Array,
    gae_lambda: float | Array,
) -> Array:
    """Generalised advantage estimates. `next_value` is that of the true final observation.

    With `gae_lambda=1`, adding `value` gives the discounted return.
    """
    chex.assert_equal_shape([reward, value, next_value, terminated, done])
    errors = reward + gamma * jnp.where(terminated, 0, next_value) - value
    return discounted_sums(errors, gamma * gae_lambda * ~done)


class Lookahead(NamedTuple):
    """A TD target is `reward + discount * value(final observation of step last)`."""

    reward: Array
    discount: Array
    last: Array


def look_ahead(
    reward: Array, terminated: Array, done: Array, gamma: float | Array, steps: int
) -> Lookahead:
    """Up to `steps` rewards from each step of `[T, N]` arrays, within its episode and the batch."""
    times = jnp.arange(len(reward))[:, None]
    goes_on = ~done & (times < len(reward) - 1)
    one = Lookahead(
        reward, (gamma * ~terminated).astype(reward.dtype), jnp.broadcast_to(times, reward.shape)
    )

    def extend(_: int, ahead: Lookahead) -> Lookahead:
        later = Lookahead(*(jnp.roll(x, -1, axis=0) for x in ahead))
        longer = reward + one.discount * later.reward, one.discount * later.discount, later.last
        return Lookahead(*(jnp.where(goes_on, a, b) for a, b in zip(longer, one, strict=True)))

    ahead: Lookahead = jax.lax.fori_loop(1, steps, extend, one)
    return ahead


def td_target(reward: Array, discount: Array, next_values: Array) -> Array:
    """The pessimistic target, from the `[critics, N]` values of the next state."""
    return jax.lax.stop_gradient(reward + discount * next_values.min(0))
