"""Choosing and testing the rows of a batch of pytrees."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap


def select(mask: Array, chosen: Any, other: Any) -> Any:
    """Of two like pytrees: `chosen` where a mask over their leading axes holds, else `other`."""
    return jax.tree.map(
        lambda a, b: jnp.where(mask.reshape(mask.shape + (1,) * (a.ndim - mask.ndim)), a, b),
        chosen,
        other,
    )


def only(mask: Array, tree: Any) -> Any:
    """`tree`, with zeros where a mask over its leading axes does not hold."""
    return select(mask, tree, jax.tree.map(jnp.zeros_like, tree))


@custom_vmap
def in_any_run(mask: Array) -> Array:
    """`mask.any()`, over the runs of a `vmap` too, so that a `cond` on it can still skip."""
    return mask.any()


in_any_run.def_vmap(lambda size, batched, mask: (in_any_run(mask), False))


def finite_rows(tree: Any) -> Array:
    rows = (jnp.isfinite(x).all(tuple(range(1, x.ndim))) for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, rows)
