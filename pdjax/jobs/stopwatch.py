"""Calling jitted functions with compile time and run time kept apart."""

import time
from typing import Any

import jax
import threadpoolctl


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
        compiled = function.lower(*args).compile()
        self.compile_seconds += time.perf_counter() - started
        # Idle BLAS threads spin after each small factorisation and take cores from the physics.
        with threadpoolctl.threadpool_limits(1, "blas"):
            return jax.block_until_ready(compiled(*args))
