"""Which of a sweep's runs share a program, and how many of them fit on the devices at once."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jax.sharding import Mesh

from pdjax.errors import InputError
from pdjax.jobs.execution.devices import agreed
from pdjax.jobs.execution.driver import Recipe, initial_state, is_pure
from pdjax.jobs.execution.executor import Executor
from pdjax.jobs.execution.job import executing_on
from pdjax.jobs.execution.memory import check_room, usable_bytes
from pdjax.jobs.execution.seeds import Stream, require_seed, stream_key

_WORKING_COPIES = 3  # Of a run's state: its own, one inside a chunk, and what a round computes.
_CPU_WIDTH, _CPU_PACKS = 4, 4  # Runs in a pack, and packs for each core at a time.
_MOST_LANES = 1024


class Group:
    """Runs of one shape. Only the first recipe is kept, since each may hold a copy of a dataset."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.shared = recipe, _array_ids(recipe)
        self.jobs: dict[int, Callable[[], Any]] = {}

    def add(self, number: int, job: Callable[[], Any], recipe: Recipe) -> None:
        self.jobs[number] = job
        self.shared &= _array_ids(recipe)


class _Found(Exception):
    pass


class _RecipeFinder(Executor):
    def driver(self, recipe: Recipe, seed: int, stream: Stream | None = None) -> NoReturn:
        require_seed(seed)
        raise _Found(recipe)


def recipe_of(job: Callable[[], Any]) -> Recipe:
    """A job checks its arguments before it starts an algorithm, so bad ones are refused here."""
    try:
        with executing_on(_RecipeFinder()):
            job()
    except _Found as found:
        recipe: Recipe = found.args[0]
    return recipe


def _array_ids(recipe: Recipe) -> set[int]:
    return {id(x) for x in jax.tree.leaves(recipe) if isinstance(x, jax.Array | np.ndarray)}


def widths(group: Group, mesh: Mesh | None) -> tuple[int, int]:
    """How many runs go in a pack, and how many run at once. A host task's are not packed."""
    recipe, shared, count = group.recipe, group.shared, len(group.jobs)
    if not is_pure(recipe):
        if mesh is not None:
            raise InputError("A Gymnasium task on the host cannot be shared among devices.")
        return 0, 1
    state = initial_state.eval_shape(recipe, stream_key(0, Stream.INIT))
    own = [x for x in jax.tree.leaves(recipe) if hasattr(x, "shape") and id(x) not in shared]
    needed = _WORKING_COPIES * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((state, own)))
    check_room("One run needs", needed, "Lower capacity, num_envs or the networks' sizes.")
    devices, fitting = (
        1 if mesh is None else mesh.size,
        agreed(min(usable_bytes() // needed, _MOST_LANES)),
    )
    each = min(fitting, -(-count // devices))
    if jax.default_backend() != "cpu":
        each = -(-count // (devices * -(-count // (devices * each))))  # Even waves.
        return each * devices, each * devices
    width = min(each, _CPU_WIDTH) * devices
    cores = agreed(os.cpu_count() or 1)
    return width, width * max(min(fitting // width, _CPU_PACKS * cores), 1)
