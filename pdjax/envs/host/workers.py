"""Worker processes that step copies of a slow environment.

Each is a new interpreter: a fork could deadlock on JAX's threads, and multiprocessing's spawn
would run the user's script again. cloudpickle carries what only that script defines.
"""

import contextlib
import functools
import itertools
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym

from pdjax.envs.host.simulator import GymEnv, Simulator
from pdjax.envs.host.worker import behaviour
from pdjax.user_code import MODULE_PREFIX

_ONE_CORE_EACH = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SECONDS_TO_CLOSE = 2


class Worker:
    """Each `send` is followed by one `receive`."""

    def __init__(self) -> None:
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **_ONE_CORE_EACH, **os.environ}
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(x).resolve()) for x in sys.path)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", behaviour.__module__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables,
        )
        self.stop = weakref.finalize(self, _stop, self._process)
        self.free_slots: list[int] = []
        self._new_slots = itertools.count()

    def take_slot(self) -> int:
        return self.free_slots.pop() if self.free_slots else next(self._new_slots)

    def send(self, method: str, argument: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it.
            pickle.dump((method, argument), self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.stop()
            raise RuntimeError(
                f"The environment crashed its worker process, with exit status "
                f"{self._process.returncode}. To debug it, build it with workers=0."
            ) from None
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def hang_up(self) -> None:
        _hang_up(self._process)


def _hang_up(process: Any) -> None:
    for pipe in (process.stdin, process.stdout):
        with contextlib.suppress(BrokenPipeError):
            pipe.close()


def _stop(process: Any) -> None:
    _hang_up(process)
    try:
        process.wait(_SECONDS_TO_CLOSE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def stop_all(workers: list[Worker]) -> None:
    for worker in workers:
        worker.hang_up()
    while workers:
        workers.pop().stop()


def start_workers(
    count: int, factory: Callable[[], GymEnv], example: Simulator
) -> tuple[list[Worker], str | None]:
    """None, and why, unless their copies behave as the `example` does.

    A worker imports modules afresh, so it misses whatever the user has since changed in them.
    """
    workers: list[Worker] = []
    with contextlib.ExitStack() as unless_sound:
        unless_sound.callback(stop_all, workers)
        definitions = _imported_definitions(factory, example)
        name = getattr(example.env.unwrapped.spec, "id", None)
        specs = {name: gym.registry[name]} if name in gym.registry else {}
        try:
            with _files_by_value():
                pickled = cloudpickle.dumps((factory, specs, definitions))
            workers.extend(Worker() for _ in range(count))
            for worker in workers:
                worker.send("start", pickled)
            own = behaviour(example, definitions)
            if any(worker.receive() != own for worker in workers):
                return [], "behaves differently in another process"
        except Exception as error:
            return [], f"cannot be built in another process ({type(error).__name__}: {error})"
        unless_sound.pop_all()
    return workers, None


def _imported_definitions(factory: Any, example: Simulator) -> list[Any]:
    """The classes and the function that a worker gets by importing them, and not by value."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    return [
        each
        for each in (factory, *(cls for layer in example.layers for cls in type(layer).__mro__))
        if getattr(sys.modules.get(each.__module__), getattr(each, "__name__", ""), None) is each
        and not each.__module__.startswith(("__main__", "pdjax.", MODULE_PREFIX))
    ]


@contextlib.contextmanager
def _files_by_value() -> Iterator[None]:
    """What came from a `file.py:name` cannot be imported by its module's name."""
    with contextlib.ExitStack() as stack:
        for name in [name for name in sys.modules if name.startswith(MODULE_PREFIX)]:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
