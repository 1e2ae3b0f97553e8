"""Running many ordinary jobs as one batch.

Each job has a thread, its *lane*, and only one lane runs at a time. A lane that needs the device
leaves a request and waits. Once all wait, like requests are served together under `vmap`. So every
run validates and stops exactly as it would alone.
"""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from pdjax.core.rollout import Episodes
from pdjax.envs.base import Env
from pdjax.jobs.execution.driver import Driver, Recipe
from pdjax.jobs.execution.executor import Executor
from pdjax.jobs.execution.job import executing_on
from pdjax.jobs.execution.packs import Packs, Start
from pdjax.jobs.execution.seeds import Stream


class _Abandoned(BaseException):
    """Ends a lane whose batch has stopped."""


@dataclasses.dataclass
class _Request:
    kind: str  # The method of `Packs` that serves it.
    arguments: Any
    answer: Any = None
    answered: bool = False


class Batch:
    def __init__(self, executor: Executor, packs: Packs, report: Callable[[int], object]) -> None:
        """`report` is given the count of jobs that have ended."""
        self.executor, self.packs, self._report = executor, packs, report
        self._turn = threading.Lock()
        self._all_wait, self._served = (threading.Condition(self._turn) for _ in range(2))
        self._requests: dict[int, _Request] = {}
        self._running, self._abandoned = 0, False
        self.outcomes: dict[int, Any] = {}  # Each job's result, or the exception that ended it.

    def run(self, jobs: Mapping[int, Callable[[], Any]]) -> None:
        """`jobs` are by their lanes' numbers."""
        lanes = [threading.Thread(target=self._lane, args=x, daemon=True) for x in jobs.items()]
        with self._turn:
            self._running = len(lanes)
            for lane in lanes:
                lane.start()
            try:
                while self._all_wait.wait_for(lambda: not self._running) and self._requests:
                    self._report(len(self.outcomes))
                    self._serve()
                    self._served.notify_all()
            finally:
                self._abandoned = True
                self._served.notify_all()

    def ask(self, lane: int, kind: str, arguments: Any) -> Any:
        request = self._requests[lane] = _Request(kind, arguments)
        self._pause()
        self._served.wait_for(lambda: request.answered or self._abandoned)
        if self._abandoned:
            raise _Abandoned
        return request.answer

    def _pause(self) -> None:
        self._running -= 1
        if not self._running:
            self._all_wait.notify()

    def _lane(self, lane: int, job: Callable[[], Any]) -> None:
        with self._turn, executing_on(_LaneExecutor(self, lane)):
            try:
                self.outcomes[lane] = job()
            except _Abandoned:
                return
            except BaseException as error:
                self.outcomes[lane] = error
            self._pause()

    def _serve(self) -> None:
        """Training waits for all else, so that the runs keep in step. Every host has this order."""
        by_kind = defaultdict[str, dict[int, Any]](dict)
        for lane, request in sorted(self._requests.items()):
            by_kind[request.kind][lane] = request.arguments
        kind = next(kind for kind in ("start", "snapshot", "play", "advance") if kind in by_kind)
        for lane, answer in getattr(self.packs, kind)(by_kind[kind]).items():
            request = self._requests.pop(lane)
            request.answer, request.answered = answer, True
            self._running += 1


class _LaneExecutor(Executor):
    def __init__(self, batch: Batch, lane: int) -> None:
        super().__init__()
        self._batch, self._lane = batch, lane

    def clock(self) -> tuple[float, float]:
        return self._batch.executor.clock()

    def record(self, entry: Any, run: int | None = None) -> None:
        self._batch.executor.record(entry, self._lane)

    def play(self, batches: Sequence[tuple[Any, ...]]) -> list[Episodes]:
        return [self._batch.ask(self._lane, "play", arguments) for arguments in batches]

    def driver(self, recipe: Recipe, seed: int, stream: Stream | None = None) -> Driver:
        self._batch.ask(self._lane, "start", Start(recipe, seed))
        return _LaneDriver(self._batch, self._lane)


class _LaneDriver(Driver):
    """Its state stays in the batch."""

    def __init__(self, batch: Batch, lane: int) -> None:
        self._batch, self._lane, self.state, self.steps = batch, lane, None, 0

    def snapshot(self) -> Any:
        return self._batch.ask(self._lane, "snapshot", None)

    def release(self, env: Env) -> None:
        pass

    def _advance(self, last: int) -> dict[str, Any]:
        self.steps, metrics = self._batch.ask(self._lane, "advance", last)
        return cast(dict[str, Any], metrics)
