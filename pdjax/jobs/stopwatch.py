"""Calling jitted functions with compile time and run time kept apart."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import threadpoolctl

# LLVM's higher levels take half as long again and do not speed up these small kernels.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):  # Its older emitters compile them in half the time.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def _options(runs_once: bool) -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    return _CPU_OPTIONS | ({"xla_backend_optimization_level": 0} if runs_once else {})


class Stopwatch:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.compile_seconds = 0.0
        self._compiling: dict[Any, Future[Any]] = {}

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def run_seconds(self) -> float:
        return self.seconds - self.compile_seconds

    def prepare(self, function: Any, *args: Any) -> None:
        """Start compiling on another core, for the next `call` of `function`."""
        started, pool = time.perf_counter(), ThreadPoolExecutor(1)
        self._compiling[function] = pool.submit(function.lower(*args).compile, _options(False))
        pool.shutdown(wait=False)
        self.compile_seconds += time.perf_counter() - started

    def call(self, function: Any, *args: Any, runs_once: bool = False) -> Any:
        """JAX caches both steps of the compilation, so only a first call pays for them."""
        started = time.perf_counter()
        prepared = self._compiling.pop(function, None)
        compiled = (
            prepared.result() if prepared else function.lower(*args).compile(_options(runs_once))
        )
        self.compile_seconds += time.perf_counter() - started
        # Idle BLAS threads spin after each small factorisation and take cores from the physics.
        with threadpoolctl.threadpool_limits(1, "blas"):
            return jax.block_until_ready(compiled(*args))
