"""The live simulators behind a host environment, and the batches that they are lent to."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from pdjax.envs.callbacks import Guard
from pdjax.envs.host.copies import Copies, compare_copies
from pdjax.envs.host.simulator import GymEnv, Simulator
from pdjax.envs.host.snapshots import Snapshot
from pdjax.errors import InputError

Factory = Callable[[], GymEnv]
_MAX_LIVE_BATCHES = 8
_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class _Batch:
    simulators: list[Simulator]
    is_drawn: bool = False
    common: Snapshot | None = None  # What its simulators share, as it was at the start.


# Compiled code knows a pool only by its number, so that it can serve others and keeps none alive.
_pools = weakref.WeakValueDictionary[int, "Pool"]()
# By `Pool.resource`, the batch whose episode is running. Two pools may wrap one object.
_holders = weakref.WeakValueDictionary[int, _Batch]()


class Pool:
    """A batch has simulators of its own, unless there is only one, for which batches take turns."""

    def __init__(self, source: GymEnv | Factory, is_checked: bool = False) -> None:
        """A factory's copies are probed, unless they are known to be independent."""
        self.number = next(_numbers)
        self.guard: Guard | None = None
        self.has_drifted, self._is_checked = False, is_checked
        self._factory = None if isinstance(source, gym.Env) else source
        self._batches: dict[int, _Batch] = {}  # Least recently used first.
        self._idle: list[Simulator] = []
        self._sole = Simulator(source) if isinstance(source, gym.Env) else None
        self.copies = Copies.SAME
        if self._factory is not None:
            self._idle = [self._build()]
            self.copies = Copies.INDEPENDENT if is_checked else self._probe_copies()
        _pools[self.number] = self

    @staticmethod
    def numbered(number: int) -> "Pool":
        if (pool := _pools.get(number)) is None:
            raise InputError("This environment is gone. Keep it for as long as you step it.")
        return pool

    @property
    def resource(self) -> int:
        """What only one episode at a time can use."""
        core = self.example.env.unwrapped
        return id(type(core) if self.copies is Copies.SHARED else core)

    @property
    def example(self) -> Simulator:
        """One that no batch has to itself."""
        if self.copies.one_at_a_time:
            self._sole = self._sole or self._build()
            return self._sole
        self._idle = self._idle or [self._build()]
        return self._idle[-1]

    def borrowed(self) -> Simulator:
        """The `example`, to step. Any episode that was running in it is over."""
        _holders.pop(self.resource, None)
        return self.example

    def open(self, count: int) -> int:
        if len(self._batches) >= _MAX_LIVE_BATCHES:
            self._forget(next(iter(self._batches)))
        if self.copies.one_at_a_time and count == 1:
            simulators = [self.example]
        else:
            simulators = [self._idle.pop() if self._idle else self._build() for _ in range(count)]
        handle = next(_numbers)
        self._batches[handle] = _Batch(simulators)
        return handle

    def to_reset(self, handle: int) -> list[Simulator]:
        batch = self._batch(handle)
        if batch.simulators[0] is self._sole:
            _holders[self.resource] = batch
        return batch.simulators

    def watch(self, handle: int) -> None:
        """Until it is released. Random steps do not reach the state that only good play changes."""
        batch = self._batch(handle)
        if len(batch.simulators) > 1 and self.guard is not None and not self._is_checked:
            batch.common = Snapshot.of_common(*(x.layers for x in batch.simulators[:2]))

    def to_step(self, handle: int) -> list[Simulator]:
        if self.was_interrupted(handle):
            raise InputError(
                "This episode is over, because its environment has been reset for another. Call "
                "reset() again, or pass a function that builds independent environments."
            )
        return self._batch(handle).simulators

    def to_draw(self, handle: int) -> Any:
        self._batch(handle).is_drawn = True
        return self.to_step(handle)[0].env

    def was_interrupted(self, handle: int) -> bool:
        batch = self._batch(handle)
        return batch.simulators[0] is self._sole and _holders.get(self.resource) is not batch

    def release(self, handle: int) -> None:
        batch = self._batches.get(handle)
        self._forget(handle)
        if batch is not None and batch.common is not None and batch.common.has_changed():
            raise InputError(
                "The copies of this environment changed a global or a class attribute that they "
                "share, so their returns are not those of one loop. Keep that state on the "
                "environment, or in Python pass one environment object."
            )

    def _forget(self, handle: int) -> None:
        if (batch := self._batches.pop(handle, None)) is not None:
            self._idle += [x for x in batch.simulators if x is not self._sole]

    def close(self) -> None:
        """The user's object stays open, and so does whatever copies share."""
        for handle in [handle for handle, batch in self._batches.items() if batch.is_drawn]:
            self._forget(handle)
        if self._sole is not None:
            self._sole.forget()
            if not self.copies.are_shared and not self._batches:
                self._idle, self._sole = [*self._idle, self._sole], None
        while self._idle and not self.copies.are_shared:
            self._idle.pop().env.close()

    def _batch(self, handle: int) -> _Batch:
        if handle not in self._batches:
            raise InputError(
                f"This batch was released, or {_MAX_LIVE_BATCHES} newer ones replaced it. "
                "Call reset() again."
            )
        self._batches[handle] = self._batches.pop(handle)
        return self._batches[handle]

    def _build(self) -> Simulator:
        assert self._factory is not None
        if not isinstance(env := self._factory(), gym.Env):
            raise InputError(f"The function must return a Gymnasium environment, not {env!r}.")
        return Simulator(env)

    def _probe_copies(self) -> Copies:
        self._idle.append(self._build())
        try:
            return compare_copies(*self._idle)
        except Exception as error:
            error.add_note("pdjax was trying two copies of this environment with random actions.")
            raise
