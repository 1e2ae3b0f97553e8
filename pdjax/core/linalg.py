"""Factorisations that are safe under `vmap`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap


def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors of a symmetric matrix; on a CPU, one matrix at a time.

    There a batch waits for the thread pool from inside it, so as many concurrent batches as there
    are cores hang for ever.
    """
    found: tuple[Array, Array] = jax.lax.platform_dependent(
        matrix, cpu=sequential_vmap(_eigh), default=_eigh
    )
    return found
