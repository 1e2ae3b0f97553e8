"""State that a controller keeps in itself, which episodes that run side by side must not share."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pdjax.core.python.calls import Call, rows_of
from pdjax.envs.host.snapshots import reachable
from pdjax.errors import InputError
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import Observation

_RESETS = ("reset_memory", "reset")  # The first is legged_gym's.
_MOST_BATCHES = 8
OWN_MEMORY = (
    "Episodes run side by side, and each needs its own state. Make it an object that can be copied "
    "and has a reset() method, or pass the state through pdjax.from_python(..., memory=...)."
)


def reset_of(function: Any) -> Callable[[], Any] | None:
    owner = getattr(function, "__self__", function)
    return next(filter(callable, (getattr(owner, name, None) for name in _RESETS)), None)


def copy_of[T](function: T) -> T:
    """A controller that reads a simulator must go on reading that very one."""
    simulators = {id(x): x for x in reachable(function) if isinstance(x, gym.Env)}
    return copy.deepcopy(function, simulators)


class EpisodeCopies:
    """A copy of the controller for each row of a batch.

    A row's memory is the number of its batch, or 0 at the start of an episode.
    """

    def __init__(self, function: Any, call: Call) -> None:
        self._function, self._call, self._numbers = function, call, itertools.count(1)
        # Least recently used first. An evaluation's are apart, so that they outlast no training.
        self._batches: dict[bool, dict[int, dict[int, Any]]] = {False: {}, True: {}}
        self._spare = [self._copy()]

    def answer(
        self, obs: Observation, memory: np.ndarray, rows: np.ndarray, is_evaluated: bool
    ) -> tuple[np.ndarray, Memory]:
        """`obs` and `memory` are those of these `rows` of a batch."""
        batches, number = self._batches[is_evaluated], int(memory.max())
        if not number:
            number = next(self._numbers)
            if len(batches) >= (1 if is_evaluated else _MOST_BATCHES):
                self._spare += batches.pop(next(iter(batches))).values()
            batches[number] = {}
        if number not in batches:
            raise InputError(
                f"This memory of {self._call.name} is gone, since {_MOST_BATCHES} newer ones "
                "replaced it. Start again from initial_memory()."
            )
        batches[number] = copies = batches.pop(number)
        answers = []
        for index, row in enumerate(rows.tolist()):
            if not memory[index] or row not in copies:
                copies[row] = self._fresh(copies.get(row))
            answers.append(self._call(copies[row], rows_of(obs, slice(index, index + 1)), ())[0])
        return np.concatenate(answers), np.full_like(memory, number)

    def _fresh(self, used: Any) -> Any:
        used = self._spare.pop() if used is None and self._spare else used
        fresh = self._copy() if reset_of(used) is None else used
        if reset := reset_of(fresh):
            with self._call.blaming():
                reset()
        return fresh

    def _copy(self) -> Any:
        try:
            copied = copy_of(self._function)
        except Exception as error:
            raise self._call.fault(f"cannot be copied ({error}). {OWN_MEMORY}") from error
        if copied is self._function:
            raise self._call.fault(
                f"is a function with a reset, and cannot be copied. {OWN_MEMORY}"
            )
        return copied
