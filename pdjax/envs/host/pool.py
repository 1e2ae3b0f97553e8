"""The live simulators behind a host environment, and the batches that they are lent to."""

import abc
import dataclasses
import itertools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from pdjax.envs.callbacks import Guard
from pdjax.envs.disturbances.kinds import Kind
from pdjax.errors import InputError

_MAX_LIVE_BATCHES = 8
_numbers = itertools.count()


class Description(NamedTuple):
    """Of one of a pool's simulators."""

    name: str
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    time_limit: int | None
    frames_per_second: float | None = None
    wrappers: tuple[str, ...] = ()


class Results(NamedTuple):
    """The arrays that a step fills in, with a row for each of a batch's episodes."""

    obs: Any
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    resetting: np.ndarray  # The simulator spent this step on starting the row's next episode.
    success: np.ndarray  # It starts as NaN.


class Controls(NamedTuple):
    """With a row for each of a batch's episodes."""

    actions: np.ndarray
    changes: np.ndarray | None = None  # As `EnvState` has them.


@dataclasses.dataclass(eq=False)
class Batch:
    count: int
    takes_turns: bool  # With other batches, at the same simulators.


# Compiled code knows a pool only by its number, so that it can serve others and keeps none alive.
_pools = weakref.WeakValueDictionary[int, "Pool[Any]"]()
# By `Pool.resource`, the batch whose episodes are running. Two pools may wrap one object.
_holders = weakref.WeakValueDictionary[Hashable, Batch]()


class Pool[BatchT: Batch](abc.ABC):
    """Callers know a batch by its handle."""

    description: Description
    engine = "gymnasium"
    width: int | None = None  # As `Env` has these six.
    episode_batch = 20
    skips_inactive = True
    steps_are_slow = False
    notes: tuple[str, ...] = ()
    physical_kinds: tuple[Kind, ...] = ()

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.guard: Guard | None = None
        self._batches: dict[int, BatchT] = {}  # Least recently used first.
        _pools[self.number] = self

    @staticmethod
    def numbered(number: int) -> "Pool[Any]":
        if (pool := _pools.get(number)) is None:
            raise InputError("This environment is gone. Keep it for as long as you step it.")
        return pool

    @property
    def resource(self) -> Hashable:
        """What batches take turns at."""
        return self.number

    @property
    def refusal(self) -> str | None:
        """Why a batch cannot be wider than `width`, if it cannot."""
        return f"is {self.width} environments"

    @abc.abstractmethod
    def _lend(self, count: int) -> BatchT: ...

    @abc.abstractmethod
    def _reset(
        self, batch: BatchT, rows: np.ndarray, seeds: np.ndarray, obs: Any, is_measured: bool
    ) -> None:
        """`seeds` and `obs` have all of the batch's rows."""

    @abc.abstractmethod
    def _step(self, batch: BatchT, rows: np.ndarray, controls: Controls, out: Results) -> None:
        """Other rows may be skipped."""

    @abc.abstractmethod
    def _draw(self, batch: BatchT) -> np.ndarray: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Free what no batch needs. The user's own object stays open."""

    def open(self, count: int) -> int:
        if len(self._batches) >= _MAX_LIVE_BATCHES:
            self._forget(next(iter(self._batches)))
        handle = next(_numbers)
        self._batches[handle] = self._lend(count)
        return handle

    def reset(
        self, handle: int, rows: np.ndarray, seeds: np.ndarray, obs: Any, is_measured: bool
    ) -> None:
        batch = self._batch(handle)
        self._reset(batch, rows, seeds, obs, is_measured)
        if batch.takes_turns:
            _holders[self.resource] = batch

    def step(self, handle: int, rows: np.ndarray, controls: Controls, out: Results) -> None:
        self._step(self._running(handle), rows, controls, out)

    def draw(self, handle: int) -> np.ndarray:
        return self._draw(self._running(handle))

    def was_interrupted(self, handle: int) -> bool:
        return self._is_waiting(self._batch(handle))

    def release(self, handle: int) -> None:
        self._forget(handle)

    def prepare_comparison(self) -> bool:
        return False

    def probe(self) -> dict[str, list[float]]:
        return {}

    def _is_waiting(self, batch: BatchT) -> bool:
        return batch.takes_turns and _holders.get(self.resource) is not batch

    def _interrupt(self) -> None:
        _holders.pop(self.resource, None)

    def _forget(self, handle: int) -> None:
        self._batches.pop(handle, None)

    def _running(self, handle: int) -> BatchT:
        if self._is_waiting(batch := self._batch(handle)):
            raise InputError(
                "This episode is over, because its environment has been reset for another. Call "
                "reset() again, or pass a function that builds independent environments."
            )
        return batch

    def _batch(self, handle: int) -> BatchT:
        if handle not in self._batches:
            raise InputError(
                f"This batch was released, or {_MAX_LIVE_BATCHES} newer ones replaced it. "
                "Call reset() again."
            )
        self._batches[handle] = self._batches.pop(handle)
        return self._batches[handle]


def write_rows(batch: Any, rows: Any, obs: Any) -> None:
    """A batch has a tuple's parts in a dict, by index."""
    if isinstance(batch, dict):
        for key, part in batch.items():
            write_rows(part, rows, obs[key])
    else:
        batch[rows] = obs


def require_pictures(env: Any, name: str) -> None:
    if getattr(env, "render_mode", None) != "rgb_array":
        raise InputError(f'Build {name} with render_mode="rgb_array" to film it.')
