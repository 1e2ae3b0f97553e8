"""Which of a sweep's runs share a program, and how many of them fit on the devices at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from pdjax.errors import InputError, option
from pdjax.machine import core_count
from pdjax.runtime import devices, memory
from pdjax.runtime.compiler import Compiler
from pdjax.runtime.job import Recipe
from pdjax.runtime.learners import is_pure, state_shapes
from pdjax.runtime.runs import Runs, SingleRun
from pdjax.runtime.vmapped_runs import VmappedRuns

_WORKING_COPIES = 3  # Of a run's state: its own, one inside a chunk, and what a round computes.
_CPU_WIDTH, _CPU_PACKS = 4, 4  # Runs in a pack, and packs for each core at a time.
_MOST_RUNS = 1024  # On a device at once.


class Wave(NamedTuple):
    """Runs that are on the devices together."""

    run_ids: list[int]
    runs: Runs


def groups_of(recipes: Mapping[int, Recipe]) -> list[list[int]]:
    """Runs whose recipes differ only in numbers."""
    groups = defaultdict[Any, list[int]](list)
    for run, recipe in recipes.items():
        leaves, structure = jax.tree.flatten(recipe)
        groups[structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves)].append(run)
    return list(groups.values())


def waves_of(
    recipes: Mapping[int, Recipe], round_bytes: int, compiler: Compiler, mesh: Mesh | None
) -> Iterator[Wave]:
    """`round_bytes` is the most that a round of one run works in."""
    for group in groups_of(recipes):
        recipe = recipes[group[0]]
        if not is_pure(recipe):
            if mesh is not None:
                raise InputError("A task or a teacher on the host cannot be shared among devices.")
            yield from (Wave([run], SingleRun(compiler)) for run in group)
            continue
        shared = set.intersection(*({id(x) for x in _arrays(recipes[run])} for run in group))
        own = state_shapes(recipe), [x for x in _arrays(recipe) if id(x) not in shared]
        needed = _WORKING_COPIES * memory.tree_bytes(own) + round_bytes
        width, at_once = _widths(len(group), needed, 1 if mesh is None else mesh.size)
        runs = VmappedRuns(compiler, mesh, width, shared)
        yield from (Wave(group[i : i + at_once], runs) for i in range(0, len(group), at_once))


def _arrays(recipe: Recipe) -> list[Any]:
    return [x for x in jax.tree.leaves(recipe) if isinstance(x, jax.Array | np.ndarray)]


def _widths(count: int, needed: int, device_count: int) -> tuple[int, int]:
    """How many runs go in a pack, and how many run at once."""
    fix = f"Lower {option('capacity')}, {option('num_envs')} or the networks' sizes."
    memory.check_room("One run needs", needed, fix)
    fitting = devices.agreed(min(memory.usable_bytes() // needed, _MOST_RUNS))
    each = min(fitting, -(-count // device_count))
    if devices.on_an_accelerator():
        each = -(-count // (device_count * -(-count // (device_count * each))))  # Even waves.
        return each * device_count, each * device_count
    width, cores = min(each, _CPU_WIDTH) * device_count, devices.agreed(core_count())
    return width, width * max(min(fitting // width, _CPU_PACKS * cores), 1)
