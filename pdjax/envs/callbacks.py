"""Calling host code from compiled code, and bringing its exceptions back.

An exception that leaves a callback comes out of XLA as a `JaxRuntimeError`. So the callback holds
it, the program runs to its end without host code, and the caller raises it then.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback


def call_host(function: Callable[..., None], shapes: Any, *args: Any) -> Any:
    """`function(results, *args)` fills in NumPy arrays of these `shapes`, which start as zeros.

    Calls keep their order only where one takes another's result.
    """

    def in_place(context: Any, buffers: list[Any], *inputs: Any) -> None:
        results = list(map(np.asarray, buffers))
        for result in results:
            result.fill(0)
        function(structure.unflatten(results), *map(np.asarray, inputs))

    def allocating(*inputs: Any) -> list[np.ndarray]:
        results = [np.empty(x.shape, x.dtype) for x in leaves]
        in_place(None, results, *inputs)
        return results

    structure: Any = jax.tree.structure(shapes)
    leaves = jax.tree.leaves(shapes)
    if not is_tracing():
        return structure.unflatten(jax.device_put(allocating(*args)))
    if jax.default_backend() == "cpu":  # Sharing the buffers takes a tenth of the time.
        return structure.unflatten(buffer_callback(in_place, leaves, has_side_effect=True)(*args))
    return structure.unflatten(io_callback(allocating, leaves, *args))


def is_tracing() -> bool:
    """Whether operations are being staged into a program, even those on constants."""
    return isinstance(jax.lax.full((), 0), jax.core.Tracer)


class Guard:
    """Holds the first exception of the host code in a compiled call."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._thread: int | None = None  # That is inside `run`.

    def run(self, function: Callable[[], None]) -> None:
        """Does nothing once there is an error."""
        if self.error is not None:
            return
        try:
            try:
                self._thread = threading.get_ident()
                function()
            finally:
                self._thread = None
        except BaseException as error:
            self.error = error

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Hold what signal handlers raise too, as it may land in JAX's part of a callback."""
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {x: signal.getsignal(x) for x in signal.valid_signals() if is_main}
        usual = {int(number): x for number, x in handlers.items() if callable(x)}

        def handler(number: int, frame: Any) -> None:
            try:
                usual[number](number, frame)
            except BaseException as error:
                if self._thread == threading.get_ident():  # A stuck simulator must be stoppable.
                    raise
                self.error = self.error or error

        try:
            for number in usual:
                signal.signal(number, handler)
            yield
        finally:
            for number, own in usual.items():
                if signal.getsignal(number) is handler:
                    signal.signal(number, own)


@contextlib.contextmanager
def guarding(hosts: Sequence[Any]) -> Iterator[Guard]:
    """Around compiled calls that have finished by its end. It raises what these hosts raised."""
    guard = Guard()
    with contextlib.ExitStack() as stack:
        if hosts:
            stack.enter_context(guard.holding_signals())
        for host in hosts:
            stack.callback(host.guard_with, None)
            host.guard_with(guard)
        yield guard
    guard.check()
