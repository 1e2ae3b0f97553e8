"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance.

On small students it needs several times fewer updates than Adam for the same error.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pdjax.core.linalg import eigh

# Adam's steps stay near 1. Here rounding, or a new basis, can put momentum where the second
# moment is almost zero, and one such step would wreck the network.
_MAX_STEP = 2.0


class _Side(NamedTuple):
    """The rows or the columns of one matrix."""

    covariance: Array
    basis: Array


class _Leaf(NamedTuple):
    momentum: Array  # In the parameters' own basis, so that it survives a change of basis.
    second_moment: Array
    rows: _Side | None
    columns: _Side | None


class SoapState(NamedTuple):
    updates: Array
    leaves: list[_Leaf]


def _is_layer(node: Any) -> bool:
    """A Flax layer's bias is one more row of its kernel, and is best preconditioned with it."""
    return (
        isinstance(node, dict)
        and node.keys() == {"kernel", "bias"}
        and node["bias"].shape == node["kernel"].shape[-1:]
    )


def _as_matrix(node: Any) -> Array:
    rows = [x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in jax.tree.leaves(node)]
    return jnp.concatenate(rows)


def _shaped_like(matrix: Array, node: Any) -> Any:
    if _is_layer(node):
        return {"bias": matrix[0], "kernel": matrix[1:].reshape(node["kernel"].shape)}
    return matrix.reshape(node.shape)


def _rotate(matrix: Array, leaf: _Leaf, back: bool = False) -> Array:
    if leaf.rows is not None:
        matrix = (leaf.rows.basis if back else leaf.rows.basis.T) @ matrix
    if leaf.columns is not None:
        matrix = matrix @ (leaf.columns.basis.T if back else leaf.columns.basis)
    return matrix


def scale_by_soap(
    b1: float = 0.9,
    b2: float = 0.95,
    eps: float = 1e-12,
    refresh_every: int = 40,
    max_side: int = 520,
    stacked: bool = False,
) -> optax.GradientTransformation:
    """Precondition gradients; a side longer than `max_side` gets plain Adam.

    Bases are refreshed by the count of updates, which `vmap` leaves unbatched. Parameters that
    are `stacked` hold several networks along their first axis.
    """

    def init(params: Any) -> SoapState:
        def side(size: int, like: Array) -> _Side | None:
            if not 1 < size <= max_side:
                return None
            return _Side(jnp.zeros((size, size), like.dtype), jnp.eye(size, dtype=like.dtype))

        matrices = map(_as_matrix, jax.tree.leaves(params, _is_layer))
        return SoapState(
            jnp.int32(0),
            [
                _Leaf(jnp.zeros_like(m), jnp.zeros_like(m), *(side(size, m) for size in m.shape))
                for m in matrices
            ],
        )

    def accumulate(side: _Side | None, gradient: Array) -> _Side | None:
        if side is None:
            return None
        return side._replace(covariance=b2 * side.covariance + gradient @ gradient.T)

    def refreshed(leaves: list[_Leaf], due: Array) -> list[_Leaf]:
        """Only the bases pass through the `cond`, which copies all that it returns."""

        def over_sides(function: Any, *others: Any) -> Any:
            sides = [(leaf.rows, leaf.columns) for leaf in leaves]
            return jax.tree.map(function, sides, *others, is_leaf=lambda x: isinstance(x, _Side))

        bases = jax.lax.cond(
            due,
            lambda: over_sides(lambda side: eigh(side.covariance)[1]),
            lambda: over_sides(lambda side: side.basis),
        )
        sides = over_sides(lambda side, basis: side._replace(basis=basis), bases)
        return [x._replace(rows=a, columns=b) for x, (a, b) in zip(leaves, sides, strict=True)]

    @jax.default_matmul_precision("highest")
    def update(gradients: Any, state: SoapState, params: Any = None) -> tuple[Any, SoapState]:
        flat, structure = jax.tree.flatten(gradients, _is_layer)
        matrices = [_as_matrix(gradient) for gradient in flat]
        leaves = [
            leaf._replace(rows=accumulate(leaf.rows, g), columns=accumulate(leaf.columns, g.T))
            for leaf, g in zip(state.leaves, matrices, strict=True)
        ]
        leaves = refreshed(leaves, state.updates % refresh_every == 0)
        count = state.updates + 1
        debias = jnp.sqrt(1 - b2**count) / (1 - b1**count)
        steps = []
        for index, (leaf, g) in enumerate(zip(leaves, matrices, strict=True)):
            momentum = b1 * leaf.momentum + (1 - b1) * g
            second_moment = b2 * leaf.second_moment + (1 - b2) * jnp.square(_rotate(g, leaf))
            step = (
                debias.astype(g.dtype) * _rotate(momentum, leaf) / (jnp.sqrt(second_moment) + eps)
            )
            step = jnp.clip(step, -_MAX_STEP, _MAX_STEP)
            steps.append(_shaped_like(_rotate(step, leaf, back=True), flat[index]))
            leaves[index] = leaf._replace(momentum=momentum, second_moment=second_moment)
        return jax.tree.unflatten(structure, steps), SoapState(count, leaves)

    if not stacked:
        return optax.GradientTransformation(init, update)
    axes: Any = SoapState._make([None, 0])
    update_each = jax.vmap(update, (0, axes), (0, axes))
    return optax.GradientTransformation(
        jax.vmap(init, out_axes=axes),
        lambda updates, state, params=None: update_each(updates, state),
    )
