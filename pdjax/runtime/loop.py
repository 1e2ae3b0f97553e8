"""The one training loop. It asks each run what it needs, and serves like requests together."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pdjax.core.python.policy import python_policies
from pdjax.errors import InputError, TrainingError, option
from pdjax.evaluation.evaluator import Evaluate
from pdjax.runtime import memory, playing
from pdjax.runtime.context import Runtime
from pdjax.runtime.interrupts import uninterrupted
from pdjax.runtime.job import Conclude, Job, Request, Snapshot, Stop, Train, decide
from pdjax.runtime.learners import CHUNK_ROUNDS, Learning, is_pure, release, with_fresh_episodes
from pdjax.runtime.progress import Progress
from pdjax.runtime.runs import Runs
from pdjax.runtime.state import JobState
from pdjax.runtime.waves import Wave, waves_of

Callback = Callable[[Any, Any], object]  # Given a log entry and its policy.
_SPARE_HOST_MEMORY = 0.1  # For the learners of a sweep's finished runs.


class Finished(NamedTuple):
    job: Any
    state: JobState
    stop: Stop


def run_job(
    runtime: Runtime, job: Job, progress: Progress, callback: Callback | None = None
) -> Finished:
    """A batch of one."""
    loop = Loop(runtime, [job], progress, callback)
    loop.run()
    if (finished := loop.finished[0]).stop.failed:
        raise TrainingError(finished.stop.reason)
    return finished


class Loop:
    def __init__(
        self,
        runtime: Runtime,
        jobs: Sequence[Job],
        progress: Progress,
        callback: Callback | None = None,
        swept: bool = False,
    ) -> None:
        """Jobs that are `swept` have one algorithm each, and run under `vmap`."""
        self._runtime, self._jobs, self._swept = runtime, jobs, swept
        self._progress, self._callback = progress, callback
        self._learnings: dict[int, tuple[int, Learning]] = {}
        self._spare_bytes = _SPARE_HOST_MEMORY * memory.host_bytes()
        saved = runtime.restore(jobs, swept)
        self._states = [saved.get(run) or job.initial_state() for run, job in enumerate(jobs)]
        self._restored = set(saved)  # Runs whose learners have not trained in this process.
        self._unsaved = False  # Whether the states are whole, and ahead of the checkpoint.
        self.finished: dict[int, Finished] = {}
        self._note_best(0)

    def run(self, round_bytes: int = 0) -> None:
        """`round_bytes` is the most that a round of one run of a sweep works in."""
        runtime, waves = self._runtime, [Wave([0], self._runtime.single_run())]
        if self._swept:
            recipes = {run: self._learning(run).recipe for run in range(len(self._jobs))}
            with runtime.compiler.building():
                waves = list(waves_of(recipes, round_bytes, runtime.compiler, runtime.mesh))
        for wave in waves:
            try:
                self._run_wave(wave)
            except BaseException:
                if self._unsaved and jax.process_count() == 1:  # Hosts can only save together.
                    self._save(wave.runs, always=True)
                raise
            if self._swept:
                self._progress.say(f"{self._count()}  {runtime.compiler.clock().seconds:.1f} s")
        self._save(waves[-1].runs, always=not all(x.stop.failed for x in self.finished.values()))

    def _run_wave(self, wave: Wave) -> None:
        # Training waits for all else, so that the runs keep in step. Every host has this order.
        servers: dict[type, Any] = {
            Stop: self._stop,
            Conclude: self._conclude,
            Snapshot: self._snapshot,
            Evaluate: self._evaluate,
            Train: self._train,
        }
        requests: dict[int, Request] = {}
        served: Iterable[int] = wave.run_ids
        while True:
            for run in served:
                if run in self.finished:
                    del requests[run]
                else:
                    requests[run] = decide(self._jobs[run], self._states[run])
            if not requests:
                return
            kind = next(filter({type(x) for x in requests.values()}.__contains__, servers))
            served = servers[kind](
                wave.runs, {k: x for k, x in requests.items() if type(x) is kind}
            )

    def _train(self, runs: Runs, requests: dict[int, Train]) -> Iterable[int]:
        """Those that are furthest behind go as far as the nearest of their aims."""
        trainings = {run: self._states[run].selection.training for run in requests}
        first = min(training.rounds for training in trainings.values())
        requests = {run: x for run, x in requests.items() if trainings[run].rounds == first}
        self._start(runs, requests)
        last = min(first + CHUNK_ROUNDS, *(request.until for request in requests.values()))
        if last == first or not all(trainings[run].started for run in requests):
            return requests
        learners = {run: (self._learning(run), self._states[run].learner) for run in requests}
        with self._savable_if_stopped(runs, requests):
            for run, (learner, metrics) in runs.advance(learners, first, last).items():
                sums = {name: x.cumsum(dtype=x.dtype)[-1].item() for name, x in metrics.items()}
                state, steps = self._states[run].with_rounds(metrics), requests[run].steps_per_round
                self._states[run] = state.trained(learner, last - first, sums, steps)
        self._note_unvalidated(runs, run)
        request, began = requests[run], trainings[run].first_round
        self._show(f"{request.label}: training", last - began, request.until - began)
        self._save(runs)
        return requests

    @contextlib.contextmanager
    def _savable_if_stopped(self, runs: Runs, training: Collection[int]) -> Iterator[None]:
        """A chunk consumes its learners, so a signal waits for it.

        On the host, where a chunk can be slow and the user's code can raise, they are copied.
        """
        if not self._runtime.checkpoints:
            yield
        elif is_pure(self._learning(next(iter(training))).recipe):
            with uninterrupted():
                self._unsaved = False
                yield
                self._unsaved = True
        else:
            before = {run: self._states[run] for run in training}
            copies = jax.tree.map(np.array, runs.fetch({k: x.learner for k, x in before.items()}))
            try:
                yield
            except BaseException:
                for run, state in before.items():
                    self._states[run] = state._replace(learner=copies[run])
                raise
            self._unsaved = True

    def _start(self, runs: Runs, requests: dict[int, Train]) -> None:
        """Give each run its learner, as it must be for its next rounds."""
        learners = {run: self._states[run].learner for run in requests}
        new = [run for run in requests if not self._states[run].selection.training.started]
        if any(x is None and run not in new for run, x in learners.items()):
            raise InputError(
                "This checkpoint kept no training state for the sweep's finished runs, so they "
                f"cannot go on. Use its {option('max_samples')} and patience, or another folder."
            )
        restored = [run for run in requests if run in self._restored and run not in new]
        new += [run for run in restored if not is_pure(self._learning(run).recipe)]
        if new:
            works_in_init = requests[new[0]].works_in_init
            started = runs.start({run: self._learning(run) for run in new}, works_in_init)
            for run, learner in started.items():
                saved = learners[run]
                learners[run] = learner if saved is None else with_fresh_episodes(saved, learner)
            if not self._swept and (example := self._jobs[run].first_evaluation(learner)):
                playing.expect(runs, example)
        clock = self._runtime.compiler.agreed_clock()
        for run, learner in learners.items():
            self._restored.discard(run)
            state = self._states[run]._replace(learner=learner)
            if state.selection.training.rounds == state.selection.training.first_round:
                state = state.begun(self._jobs[run].at_stage_start(state.selection, learner), clock)
            self._states[run] = state

    def _snapshot(self, runs: Runs, requests: dict[int, Snapshot]) -> Iterable[int]:
        run, clock = next(iter(requests)), self._runtime.compiler.agreed_clock()
        part = self._jobs[run].snapshot(self._states[run].selection.training.phase)
        learners = {run: self._states[run].learner for run in requests}
        for run, candidate in runs.read(learners, part).items():
            self._states[run] = self._states[run].with_candidate(candidate, clock)
        return requests

    def _evaluate(self, runs: Runs, requests: dict[int, Evaluate]) -> Iterable[int]:
        validating = self._states[next(iter(requests))].selection.pending is not None
        self._show("validating" if validating else "measuring", 1, 1)
        seeded = {run: (request, self._jobs[run].seed) for run, request in requests.items()}
        for run, answer in playing.play(runs, seeded).items():
            self._states[run] = self._states[run].played(*answer)
        return requests

    def _conclude(self, runs: Runs, requests: dict[int, Conclude]) -> Iterable[int]:
        clock = self._runtime.compiler.agreed_clock()
        for run, request in requests.items():
            job, before = self._jobs[run], self._states[run]
            self._states[run] = after = job.conclude(before, request.verdict, clock)
            if after.learner is None:
                self._release(run, before)
            self._note_best(run)
            self._unsaved = True
            for old, entry in zip((*before.log, None), after.log, strict=False):
                if entry is not old and not self._swept:
                    self._progress.say(str(entry))
            if len(after.log) > len(before.log):
                self._runtime.logger.write(after.log[-1]._asdict(), run if self._swept else None)
                if self._callback is not None and (name := before.selection.pending):
                    self._callback(after.log[-1], job.policy(before.selection, name))
        return requests

    def _stop(self, runs: Runs, requests: dict[int, Stop]) -> Iterable[int]:
        spared = self._spared(runs, requests) if self._swept else {}
        for run, stop in requests.items():
            state = self._states[run]
            self._release(run, state)
            if self._swept:
                self._states[run] = state = state._replace(learner=spared.get(run))
            self.finished[run] = Finished(self._jobs[run], state, stop)
        self._show("measuring", 1, 1)
        return requests

    def _spared(self, runs: Runs, stops: dict[int, Stop]) -> dict[int, Any]:
        """A sweep's finished runs give up their room, unless its checkpoint needs them to go on."""
        if not self._runtime.checkpoints or self._spare_bytes <= 0:
            return {}
        learners = runs.fetch(
            {k: self._states[k].learner for k, x in stops.items() if x.could_go_on}
        )
        self._spare_bytes -= memory.tree_bytes(learners)
        return learners

    def _release(self, run: int, state: JobState) -> None:
        if run not in self._restored and run in self._learnings:
            recipe = self._learnings[run][1].recipe
            if not is_pure(recipe):
                release(recipe, state.learner)

    def _learning(self, run: int) -> Learning:
        selection = self._states[run].selection
        if run not in self._learnings or self._learnings[run][0] != selection.training.phase:
            self._learnings[run] = selection.training.phase, Learning.of(self._jobs[run], selection)
        return self._learnings[run][1]

    def _note_best(self, run: int) -> None:
        selection = self._states[run].selection
        if selection.best is not None and not self._swept:
            self._runtime.best = self._jobs[run].policy(selection, selection.best)

    def _note_unvalidated(self, runs: Runs, run: int) -> None:
        """A Python teacher's labels are slow to get, and it may fail before any stage has ended."""
        state = self._states[run]
        if self._swept or state.selection.best or not python_policies(self._learning(run).recipe):
            return
        part = self._jobs[run].snapshot(state.selection.training.phase)
        self._runtime.best = runs.read({run: state.learner}, part)[run]

    def _save(self, runs: Runs, always: bool = False) -> None:
        runtime = self._runtime
        if runtime.checkpoints and (always or runtime.checkpoints.is_due()):
            started = {
                i: x
                for i, x in enumerate(self._states)
                if x.selection.phases or x.selection.training.started
            }
            with uninterrupted():
                self._unsaved = False
                learners = runs.fetch({i: x.learner for i, x in started.items()})
                runtime.save({i: x._replace(learner=learners[i]) for i, x in started.items()})

    def _show(self, activity: str, done: int, total: int) -> None:
        if self._swept:
            activity, done, total = self._count(), len(self.finished), len(self._jobs)
        self._progress.show(activity, done, total)

    def _count(self) -> str:
        return f"{len(self.finished):,} of {len(self._jobs):,} runs"
