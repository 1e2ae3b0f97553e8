"""Refusing a function whose answers depend on what it was asked before."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from pdjax.core.python.calls import Call, rows_of
from pdjax.core.python.episodes import OWN_MEMORY
from pdjax.core.python.torch_modules import is_module
from pdjax.envs.host.snapshots import Snapshot, frozen, reachable
from pdjax.policy.networks import Memory
from pdjax.policy.spaces import Box, Observation, as_arrays, is_tensor

_SPACING = 8
_SOLVER_TOLERANCE = 1e-3  # A warm start moves an answer by about as much, and is no memory.


class HiddenStateCheck:
    """It asks again at ever longer intervals, and only if the function has changed something.

    Answers may be random, and calls may be counted, but the two together look like memory.
    """

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._function, self._call, self._calls, self._due = function, call, 0, 1
        self._first: tuple[_State, Any, np.ndarray] | None = None

    def answer(self, obs: Observation, memory: Memory) -> tuple[np.ndarray, Memory]:
        self._calls += 1
        if self._calls < self._due:
            return self._call(self._function, obs, memory)
        self._due *= _SPACING
        state = _State(self._function)
        answers = self._call(self._function, obs, memory)
        # The batch's first row met the state that another episode had left.
        now = rows_of((obs, memory), slice(1)), answers[0][:1]
        start, *first = self._first = self._first or (state, *now)
        if not (keeps_state := state.has_changed()) and not start.has_changed():
            return answers
        if self._repeats(*now):  # Rare observations may change the state, which then stays.
            keeps_state = not self._repeats(*first)
        if keeps_state:
            raise self._call.fault(
                f"keeps state: it gave another answer for the same observation. {OWN_MEMORY}"
            )
        return answers

    def _repeats(self, given: Any, before: np.ndarray) -> bool:
        again, _ = self._call(self._function, *given)
        size = np.abs(before[np.isfinite(before)]).max(initial=1)
        return np.allclose(again, before, rtol=0, atol=_SOLVER_TOLERANCE * size)


class _State:
    def __init__(self, function: Any) -> None:
        self._function, self._numbers = function, Snapshot.of_callable(function)
        self._tensors = self._tensors_now()

    def has_changed(self) -> bool:
        return self._numbers.has_changed() or self._tensors != self._tensors_now()

    def _tensors_now(self) -> Hashable:
        held = list(reachable(self._function))
        held += [x for module in filter(is_module, held) for x in module.buffers()]
        # JAX's arrays cannot change, but may be replaced, and its keys are no state.
        floats = [x for x in held if isinstance(x, jax.Array) and x.dtype == np.float32]
        return frozen([as_arrays(x, Box(())) for x in (*filter(is_tensor, held), *floats)])
