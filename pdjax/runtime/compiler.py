"""Running compiled calls, with compile time and run time kept apart."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import threadpoolctl
from jax.sharding import Mesh

from pdjax.envs.callbacks import guarding
from pdjax.machine import core_count
from pdjax.runtime.devices import agreed
from pdjax.runtime.learners import host_parts
from pdjax.runtime.memory import short_of_mappings
from pdjax.runtime.state import Clock

# LLVM's higher levels take half as long again and do not speed up these small kernels.
CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}


def compiler_options(runs_once: bool = False) -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    return CPU_OPTIONS | ({"xla_backend_optimization_level": 0} if runs_once else {})


class Compiler:
    """Calls that are given a `mesh` are traced under it, and so shard themselves."""

    def __init__(self, earlier: Clock | None = None) -> None:
        """The clock goes on from `earlier`."""
        seconds, self._compile_seconds = earlier or Clock()
        self._started = time.perf_counter() - seconds
        self._compiling: dict[Any, Future[Any]] = {}
        self._compiled: dict[Any, Any] = {}

    def clock(self) -> Clock:
        return Clock(time.perf_counter() - self._started, self._compile_seconds)

    def agreed_clock(self) -> Clock:
        """The same on every host, since a search may decide by the time."""
        return Clock(*map(agreed, self.clock()))

    def shapes(self, function: Any, *args: Any, mesh: Mesh | None = None) -> Any:
        with self.building(mesh):
            return function.eval_shape(*args)

    def prepare(self, function: Any, *args: Any) -> None:
        """Start compiling on another core, for the next call of `function`."""
        if function in self._compiling:
            return
        pool = ThreadPoolExecutor(1)
        with self.building():
            lowered = function.lower(*args)
        self._compiling[function] = pool.submit(lowered.compile, compiler_options())
        pool.shutdown(wait=False)

    def call(self, function: Any, *args: Any, **options: Any) -> Any:
        return self.call_each(function, [args], **options)[0]

    def call_each(
        self,
        function: Any,
        calls: Sequence[Sequence[Any]],
        mesh: Mesh | None = None,
        runs_once: bool = False,
        in_turn: bool = False,
    ) -> list[Any]:
        """Calls of one shape, side by side unless `in_turn`: each uses about one core.

        An exception in host code is raised here, as itself.
        """
        compiled = self._compile(function, calls[0], mesh, runs_once)
        # A pack of runs has its environments in the tree that it stands for.
        hosts = host_parts([getattr(each, "tree", each) for each in calls[0]])

        def run(args: Sequence[Any]) -> Any:
            guard.check()
            return jax.block_until_ready(compiled(*args))

        # Idle BLAS threads spin after each small factorisation and take cores from the physics.
        with _thread_pools().limit(limits=1, user_api="blas"), guarding(hosts) as guard:
            if (
                in_turn
                or len(calls) == 1
                or len(compiled.runtime_executable().local_devices()) > 1
                or jax.process_count() > 1
            ):
                return list(map(run, calls))
            with ThreadPoolExecutor(core_count()) as pool:
                return list(pool.map(run, calls))

    def _compile(self, function: Any, args: Any, mesh: Mesh | None, runs_once: bool) -> Any:
        """JAX caches it too, for later jobs, but takes milliseconds to find it."""
        leaves, structure = jax.tree.flatten(args)
        types = tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)
        if (key := (function, mesh, structure, types)) not in self._compiled:
            with self.building(mesh):
                if function in self._compiling:
                    self._compiling.pop(function).result()
                started = time.perf_counter()
                compiled = function.lower(*args).compile(compiler_options(runs_once))
                # Counting takes milliseconds, so it is left out if JAX had the program already.
                if time.perf_counter() - started > 0.05 and short_of_mappings():
                    self._compiled.clear()
                    jax.clear_caches()
                self._compiled[key] = compiled
        return self._compiled[key]

    @contextlib.contextmanager
    def building(self, mesh: Mesh | None = None) -> Iterator[None]:
        """Counts as compile time, as tracing should."""
        started = time.perf_counter()
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            yield
        self._compile_seconds += time.perf_counter() - started


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    """Finding them takes milliseconds."""
    import scipy.linalg  # noqa: F401  JAX factorises with its BLAS, which must be loaded by now.

    return threadpoolctl.ThreadpoolController()
