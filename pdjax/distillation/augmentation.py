"""More labels without more steps: the teacher labels noisy copies of stored observations.

Robots fall in states that are rare, such as those just after a push. Noise covers their
surroundings for the price of the teacher's network, which is far less than a simulator's.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.store import Store, take
from pdjax.core.teacher import Teacher
from pdjax.distillation.students import Row
from pdjax.envs.masks import finite_rows, select
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Observation

_UNCHANGED = 0.2  # The share of rows that get no noise.
_CANDIDATES = 2  # For each row that is drawn.
_PRIORITY = 0.75  # A row's chance goes with this power of the student's squared error.
_LEAST_PRIORITY = 0.1  # Of the mean, so that rows which it gets right are not forgotten.


def augmented(
    key: Array, store: Store, teacher: Teacher, student: Policy, strength: float, count: int
) -> Store:
    """A store of `count` rows. Each has noise of up to `strength` times each input's std."""
    draw_key, scale_key, noise_key, label_key = jax.random.split(key, 4)
    drawn, spreads = _hard_rows(draw_key, store, student, count)
    lots = jax.random.uniform(scale_key, (count,), jnp.float32)
    scales = strength * jnp.maximum(lots - _UNCHANGED, 0) / (1 - _UNCHANGED)

    def noisy(x: Array, spread: Array, key: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        stds = scales.reshape(-1, *[1] * (x.ndim - 1)) * spread
        return (x + stds * jax.random.normal(key, x.shape, x.dtype)).astype(x.dtype)

    obs = jax.tree.map(noisy, drawn.obs, spreads, optax.tree.split_key_like(noise_key, spreads))
    label, _ = teacher.label(label_key, obs, teacher.initial_memory(count))
    sound = finite_rows(label.action) & ~jnp.isnan(label.location).reshape(count, -1).any(-1)
    rows = select(sound, drawn._replace(obs=obs, label=label), drawn)
    return Store(rows, jnp.int32(0), jnp.where(store.size > 0, jnp.int32(count), 0))


def _hard_rows(key: Array, store: Store, student: Policy, count: int) -> tuple[Row, Observation]:
    """Rows on which the student tends to err, and the std of each input over all rows."""
    draw_key, choice_key = jax.random.split(key)
    rows: Row = store.take(store.draw_indices(draw_key, (_CANDIDATES * count,)))
    own, label = (
        student.action_space.flatten(x.action) for x in (student.forward(rows.obs)[0], rows.label)
    )
    errors = jnp.nan_to_num(jnp.square(own - label).sum(-1)) ** _PRIORITY
    weights = errors + _LEAST_PRIORITY * errors.mean() + 1e-12
    chosen = jax.random.choice(choice_key, len(weights), (count,), p=weights / weights.sum())
    spreads = jax.tree.map(lambda x: jnp.float32(x).std(0, keepdims=True), rows.obs)
    return take(rows, chosen), spreads
