"""Calling jitted functions with compile time and run time kept apart."""

import time
from typing import Any

import jax
import threadpoolctl

# LLVM's higher levels take half as long again and do not speed up these small kernels.
_CPU_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):  # Its older emitters compile them in half the time.
    _CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False


class Stopwatch:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.compile_seconds = 0.0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def run_seconds(self) -> float:
        return self.seconds - self.compile_seconds

    def call(self, function: Any, *args: Any) -> Any:
        """JAX caches both steps of the compilation, so only a first call pays for them."""
        started = time.perf_counter()
        on_cpu = jax.default_backend() == "cpu"
        compiled = function.lower(*args).compile(_CPU_OPTIONS if on_cpu else None)
        self.compile_seconds += time.perf_counter() - started
        # Idle BLAS threads spin after each small factorisation and take cores from the physics.
        with threadpoolctl.threadpool_limits(1, "blas"):
            return jax.block_until_ready(compiled(*args))
