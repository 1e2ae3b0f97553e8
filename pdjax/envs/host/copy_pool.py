"""A pool of Gymnasium environments: copies that a function builds, or the user's one object."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pdjax.envs.host.copies import Copies, compare_copies
from pdjax.envs.host.identity import reproducible_numbers
from pdjax.envs.host.pool import (
    Batch,
    Controls,
    Description,
    Pool,
    Results,
    require_pictures,
    write_rows,
)
from pdjax.envs.host.simulator import GymEnv, Simulator, name_of, time_limit
from pdjax.envs.host.snapshots import Snapshot
from pdjax.envs.host.workers import Worker, start_workers, stop_all
from pdjax.envs.mujoco_drawing import draw_scene
from pdjax.errors import InputError
from pdjax.machine import core_count

Factory = Callable[[], GymEnv]
_SLOW_SECONDS = 250e-6  # Of a step. Asking a worker takes about half as long.


@dataclasses.dataclass(eq=False)
class _Copies(Batch):
    simulators: dict[int, Simulator]  # By row.
    slots: dict[Worker, dict[int, int]] = dataclasses.field(default_factory=dict)  # Of the others.
    is_drawn: bool = False
    common: Snapshot | None = None  # What its simulators share, as it was at the start.


class CopyPool(Pool[_Copies]):
    """A batch has simulators of its own, unless there is only one, for which batches take turns."""

    def __init__(
        self, first: GymEnv, factory: Factory | None = None, is_checked: bool = False
    ) -> None:
        """The `factory` built the `first`. Its copies are probed, unless they are checked."""
        super().__init__()
        self._factory, self._is_checked, self._has_drifted = factory, is_checked, False
        self._worker_count: int | None = None
        self._workers: list[Worker] = []
        self._why_no_workers: str | None = None
        self._sole = None if factory else Simulator(first)
        self._idle = [Simulator(first)] if factory else []
        self.copies = Copies.SAME
        if factory is not None:
            self.copies = Copies.INDEPENDENT if is_checked else self._probe_copies()
        if self.copies.one_at_a_time:
            self.width = self.episode_batch = 1
        env, wrappers = self.example.env, tuple(type(x).__name__ for x in self.example.layers)
        spaces, fps = (env.observation_space, env.action_space), env.metadata.get("render_fps")
        self.description = Description(name_of(env), *spaces, time_limit(env), fps, wrappers)
        self.physical_kinds = self.example.physical_kinds

    @property
    def resource(self) -> int:
        core = self.example.env.unwrapped
        return id(type(core) if self.copies is Copies.SHARED else core)

    @property
    def refusal(self) -> str | None:
        causes = {Copies.SAME: "is one object", Copies.SHARED: "has copies that share state"}
        return causes.get(self.copies)

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        name, notes = self.description.name, []
        if self.copies not in (Copies.INDEPENDENT, Copies.SAME):
            notes.append(f"Copies of {name} {self.copies.value}, so only one was played.")
        if self._why_no_workers:
            notes.append(f"{name} {self._why_no_workers}, so one core stepped all of its copies.")
        if self._has_drifted:
            notes.append(
                f"The wrappers of {name} have statistics that changed as it was played. "
                "Episodes that were compared started from the same ones."
            )
        return tuple(notes)

    @property
    def example(self) -> Simulator:
        """One that no batch has to itself."""
        if self.copies.one_at_a_time:
            self._sole = self._sole or self._build()
            return self._sole
        self._idle = self._idle or [self._build()]
        return self._idle[-1]

    def use_workers(self, count: int) -> None:
        """In place of as many as its speed and the machine call for."""
        self._worker_count = count

    def _borrowed(self) -> Simulator:
        """The `example`, to step. Any episode that was running in it is over."""
        self._interrupt()
        return self.example

    def _lend(self, count: int) -> _Copies:
        if self.copies.one_at_a_time and count == 1:
            return _Copies(count, True, {0: self.example})
        if count > 1 and not self._workers and not self.copies.one_at_a_time:
            self._start_workers()
        batch = _Copies(count, False, {})
        for row, worker in zip(range(count), itertools.cycle([None, *self._workers])):
            if worker is None:
                batch.simulators[row] = self._idle.pop() if self._idle else self._build()
            else:
                batch.slots.setdefault(worker, {})[row] = worker.take_slot()
        return batch

    def _start_workers(self) -> None:
        """This process steps a share too, so it counts for one of the cores."""
        if self._worker_count is None:
            is_slow = self.example.step_seconds() > _SLOW_SECONDS
            self._worker_count = is_slow * (min(core_count(), self.episode_batch) - 1)
        if self._worker_count and not self._why_no_workers:
            assert self._factory is not None
            started = start_workers(self._worker_count, self._factory, self.example)
            self._workers, self._why_no_workers = started

    def _reset(
        self, batch: _Copies, rows: np.ndarray, seeds: np.ndarray, obs: Any, is_measured: bool
    ) -> None:
        if is_measured and batch.count > 1 and self.guard is not None and not self._is_checked:
            # Until it is released. Random steps do not reach the state that good play changes.
            first, *others = batch.simulators.values()
            second = others[0] if others else self.example
            batch.common = Snapshot.of_common(first.layers, second.layers)
        arguments = [(seed,) for seed in seeds.tolist()]
        for row, started in self._each(batch, "reset", rows, arguments, is_measured):
            write_rows(obs, row, started)

    def _step(self, batch: _Copies, rows: np.ndarray, controls: Controls, out: Results) -> None:
        changes = [None] * batch.count if controls.changes is None else controls.changes
        arguments = {row: (controls.actions[row], changes[row]) for row in rows.tolist()}
        for row, (obs, *signals) in self._each(batch, "step", rows, arguments):
            write_rows(out.obs, row, obs)
            out.reward[row], out.terminated[row], out.truncated[row], out.success[row] = signals

    def _each(
        self, batch: _Copies, method: str, rows: np.ndarray, arguments: Any, *local: Any
    ) -> list[tuple[int, Any]]:
        """Call that method of each row's simulator, with the row's arguments."""
        wanted = set(rows.tolist())
        asked = {x: own for x, slots in batch.slots.items() if (own := slots.keys() & wanted)}
        try:
            for worker, own in asked.items():
                worker.send(method, {batch.slots[worker][row]: arguments[row] for row in own})
            answers = [
                (row, getattr(simulator, method)(*arguments[row], *local))
                for row, simulator in batch.simulators.items()
                if row in wanted
            ]
            for worker, own in asked.items():
                answers += zip(own, worker.receive(), strict=True)
            return answers
        except BaseException:
            self._stop_workers()  # Their replies would be out of step.
            raise

    def _stop_workers(self) -> None:
        for handle in [handle for handle, batch in self._batches.items() if batch.slots]:
            self._forget(handle)
        stop_all(self._workers)

    def _draw(self, batch: _Copies) -> np.ndarray:
        batch.is_drawn, env = True, batch.simulators[0].env
        require_pictures(env, self.description.name)
        uses_mujoco = hasattr(env.unwrapped, "mujoco_renderer")
        return draw_scene(env.render) if uses_mujoco else np.asarray(env.render())

    def prepare_comparison(self) -> bool:
        drifts = self.copies.one_at_a_time and self._borrowed().find_drift()
        self._has_drifted |= drifts
        return drifts

    def probe(self) -> dict[str, list[float]]:
        return reproducible_numbers(self._borrowed())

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
            self._idle += [x for x in batch.simulators.values() if x is not self._sole]
            for worker, slots in batch.slots.items():
                worker.free_slots += slots.values()

    def close(self) -> None:
        """Whatever copies share stays open too."""
        for handle in [handle for handle, batch in self._batches.items() if batch.is_drawn]:
            self._forget(handle)
        if not any(batch.slots for batch in self._batches.values()):
            self._stop_workers()
        if self._sole is not None:
            self._sole.forget()
            if not self.copies.are_shared and not self._batches:
                self._idle, self._sole = [*self._idle, self._sole], None
        while self._idle and not self.copies.are_shared:
            self._idle.pop().env.close()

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
