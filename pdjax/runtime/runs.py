"""How the loop reaches the device: for one run at a time, or for many under `vmap`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from pdjax.core.rollout import Episodes
from pdjax.core.seeds import bits_of
from pdjax.envs.base import Env
from pdjax.errors import InputError, option
from pdjax.runtime.compiler import Compiler
from pdjax.runtime.devices import on_host
from pdjax.runtime.job import Recipe
from pdjax.runtime.learners import Learning, copied, host_parts, initial_state, run_chunk

ByRound = dict[str, np.ndarray]  # Metrics.


class Runs(Protocol):
    """Mappings are by run. A learner is whatever `start` or `advance` gave, or a saved state."""

    def start(self, learnings: Mapping[int, Learning], optimised: bool) -> dict[int, Any]: ...

    def advance(
        self, runs: Mapping[int, tuple[Learning, Any]], first: int, last: int
    ) -> dict[int, tuple[Any, ByRound]]:
        """The learners are consumed."""

    def read(self, learners: Mapping[int, Any], part: Callable[[Any], Any]) -> dict[int, Any]:
        """A copy of that part of each."""

    def fetch(self, learners: Mapping[int, Any]) -> dict[int, Any]:
        """Each whole, as NumPy arrays."""

    def play(self, function: Any, calls: Sequence[Sequence[Any]], *same: Any) -> list[Episodes]:
        """Calls of one shape, whose last arguments are the `same`."""

    def expect(self, function: Any, *args: Any) -> None:
        """Say that such a call will be played, in case it can be compiled meanwhile."""


class SingleRun:
    """On a `mesh`, its environments and batches are sharded."""

    def __init__(self, compiler: Compiler, mesh: Mesh | None = None) -> None:
        self._compiler, self._mesh = compiler, mesh

    def start(self, learnings: Mapping[int, Learning], optimised: bool) -> dict[int, Any]:
        ((run, learning),) = learnings.items()
        self._check_shardable(learning)
        if not optimised:
            self.expect_training(learning.recipe)
        options: dict[str, Any] = {"mesh": self._mesh, "runs_once": not optimised}
        return {run: self._compiler.call(initial_state, learning, **options)}

    def advance(
        self, runs: Mapping[int, tuple[Learning, Any]], first: int, last: int
    ) -> dict[int, tuple[Any, ByRound]]:
        ((run, (learning, learner)),) = runs.items()
        self._check_shardable(learning)
        rounds = np.int32(first), np.int32(last)
        learner, found = self._compiler.call(run_chunk, learning, learner, *rounds, mesh=self._mesh)
        return {run: (learner, {k: x[: last - first] for k, x in jax.device_get(found).items()})}

    def read(self, learners: Mapping[int, Any], part: Callable[[Any], Any]) -> dict[int, Any]:
        return {run: copied(part(learner)) for run, learner in learners.items()}

    def fetch(self, learners: Mapping[int, Any]) -> dict[int, Any]:
        return {run: on_host(jax.tree.map(bits_of, x)) for run, x in learners.items()}

    def play(self, function: Any, calls: Sequence[Sequence[Any]], *same: Any) -> list[Episodes]:
        self._check_shardable(calls[0])
        whole = [(*call, *same) for call in calls]
        in_turn = bool(host_parts(calls[0]))  # A host's simulators use its cores themselves.
        played = self._compiler.call_each(function, whole, self._mesh, in_turn=in_turn)
        return list(jax.device_get(played))

    def expect(self, function: Any, *args: Any) -> None:
        if self._mesh is None:  # Shapes do not say how that call's arrays will be placed.
            self._compiler.prepare(function, *args)

    def expect_training(self, recipe: Recipe) -> None:
        learning = Learning(recipe, *np.zeros((2, 2), np.uint32))
        shapes = self._compiler.shapes(initial_state, learning, mesh=self._mesh)
        self.expect(run_chunk, learning, shapes, np.int32(0), np.int32(0))

    def _check_shardable(self, arguments: Any) -> None:
        for part in host_parts(arguments) if self._mesh is not None else ():
            if not isinstance(part, Env):
                raise InputError(f"The teacher runs on the host, so leave {option('devices')} out.")
            raise InputError(
                f"{part} runs on the host with {part.engine}, so devices cannot share it. Leave "
                f"{option('devices')} out, or choose a JAX engine, as in {option('engine', 'mjx')}."
            )
