"""Running any `(init, step)` algorithm in compiled chunks of steps."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdjax.core.algorithm import Algorithm, Metrics
from pdjax.core.descent import Tree
from pdjax.jobs.seeds import Stream, stream_key
from pdjax.jobs.stopwatch import Stopwatch

# A `jax.tree_util.Partial` that builds the algorithm. Its arrays and floats are then arguments
# of the compiled code, so another teacher, seed or rate compiles nothing new.
Recipe = Callable[[], Algorithm]
_CHUNK_STEPS = 8


@jax.jit
def initial_state(recipe: Recipe, key: Array) -> Any:
    return recipe().init(key)


@functools.partial(jax.jit, donate_argnames="state")
def run_chunk(
    recipe: Recipe, key: Array, state: Any, first: Array, last: Array
) -> tuple[Any, Metrics]:
    """Steps `first` to `last - 1`, and their summed metrics."""
    step = jax.jit(recipe().step)

    def one_step(index: Array, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
        state, metrics = step(jax.random.fold_in(key, index), carry[0])
        return state, jax.tree.map(jnp.add, carry[1], metrics)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, key, state)[1])
    result: tuple[Any, Metrics] = jax.lax.fori_loop(first, last, one_step, (state, zeros))
    return result


def copied(tree: Tree) -> Tree:
    """For whatever must outlive a chunk, which overwrites the state's arrays."""
    copy: Tree = jax.device_put(jax.tree.map(np.array, tree))
    return copy


class Driver:
    def __init__(
        self, recipe: Recipe, seed: int, stopwatch: Stopwatch, stream: Stream | None = None
    ) -> None:
        """An algorithm that only judges takes its keys from that `stream`."""
        self._recipe, self._stopwatch = recipe, stopwatch
        key, self._key = stream_key(seed, Stream.INIT), stream_key(seed, Stream.TRAINING)
        if stream is not None:
            key, self._key = jax.random.split(stream_key(seed, stream))
        self.state = stopwatch.call(initial_state, recipe, key, runs_once=True)
        self.steps = 0
        stopwatch.prepare(run_chunk, recipe, self._key, self.state, np.int32(0), np.int32(0))

    def run(self, steps: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """Advance, yielding each chunk's length and summed metrics. The old state is consumed."""
        end = self.steps + steps
        while self.steps < end:
            first, last = self.steps, min(self.steps + _CHUNK_STEPS, end)
            self.state, metrics = self._stopwatch.call(
                run_chunk, self._recipe, self._key, self.state, np.int32(first), np.int32(last)
            )
            self.steps = last
            yield last - first, {name: np.asarray(x).item() for name, x in metrics.items()}
