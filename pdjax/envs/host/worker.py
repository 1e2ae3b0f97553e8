"""A process that steps copies of an environment, as its parent asks. It does not import JAX."""

import collections
import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cloudpickle
import gymnasium as gym
import psutil

from pdjax.envs.host.simulator import GymEnv, Simulator
from pdjax.envs.host.snapshots import Snapshot

_COMPARED_STEPS = 64


def behaviour(simulator: Simulator, definitions: Sequence[Any]) -> Hashable:
    """Its first steps, and the numbers that these classes and functions keep in their modules."""
    steps = tuple(simulator.record(steps=_COMPARED_STEPS))
    return steps, Snapshot([types.SimpleNamespace(of=definitions)], shared=True).numbers()


class Copies:
    """Its methods are the requests. The parent knows each copy by a slot."""

    def __init__(self) -> None:
        self._simulators: dict[int, Simulator] = {}

    def start(self, pickled: bytes) -> Hashable:
        factory: Callable[[], GymEnv]
        factory, specs, definitions = pickle.loads(pickled)
        gym.registry.update(specs)
        self._simulators = collections.defaultdict(lambda: Simulator(factory()))
        return behaviour(self._simulators[0], definitions)

    def reset(self, arguments: dict[int, Any]) -> list[Any]:
        return [self._simulators[slot].reset(*each) for slot, each in arguments.items()]

    def step(self, arguments: dict[int, Any]) -> list[Any]:
        return [self._simulators[slot].step(*each) for slot, each in arguments.items()]

    def close(self) -> None:
        for simulator in self._simulators.values():
            simulator.env.close()


class _Raised:
    """Unpickles as an exception whose constructor takes other arguments than its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        error = self._error
        return type(error).__new__, (type(error), *error.args), vars(error)


def _pickled_error(error: BaseException) -> bytes:
    where = "".join(traceback.format_exception(error)).rstrip()
    error.add_note(f"It was raised in a worker process:\n{where}")
    for candidate in (error, _Raised(error)):
        with contextlib.suppress(Exception):
            pickled: bytes = cloudpickle.dumps(candidate)
            if str(pickle.loads(pickled)) == str(error):
                return pickled
    return pickle.dumps(RuntimeError(f"The environment raised this in a worker process:\n{where}"))


def _exit_with(parent: int) -> None:
    """A worker that is stuck in a step would not see its pipe close."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when to stop.
    threading.Thread(target=_exit_with, args=(int(sys.argv[1]),), daemon=True).start()
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the environment prints must not get into the replies.
    with contextlib.closing(Copies()) as copies, contextlib.suppress(EOFError, OSError), replies:
        while True:
            method, argument = pickle.load(requests)
            try:
                reply = pickle.dumps(getattr(copies, method)(argument))
            except BaseException as error:
                reply = _pickled_error(error)
            replies.write(reply)
            replies.flush()


if __name__ == "__main__":
    main()
