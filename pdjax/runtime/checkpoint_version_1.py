"""Reading checkpoint format 1 into job states.

That format holds the learner's arrays, and a journal without names: the metrics, policies and
episodes that the job was given, in the order in which it asked for them. So the jobs' own
decisions are taken again and answered from the journal, and nothing is trained or played. A change
to what a narrow job asks for, or to an algorithm's state, must keep the old way here
or in `validation_version_1`.
"""

import copy
import dataclasses
import math
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.core.store import Store
from pdjax.envs.base import Env
from pdjax.envs.team_env import TeamEnv
from pdjax.errors import InputError
from pdjax.evaluation.evaluator import Evaluate
from pdjax.runtime.checkpoints import Checkpoint
from pdjax.runtime.job import Conclude, Job, Request, Snapshot, Stop, Train, decide
from pdjax.runtime.learners import (
    CHUNK_ROUNDS,
    Learning,
    is_pure,
    parts_of,
    run_chunk,
    state_shapes,
)
from pdjax.runtime.playing import Piece, joined, pieces_of, program_of
from pdjax.runtime.settings import require_same, settings_of
from pdjax.runtime.state import Clock, JobState
from pdjax.runtime.state_tree import bit_shapes, fitted
from pdjax.runtime.validation_version_1 import ValidationVersion1
from pdjax.runtime.waves import groups_of

# It had no wide plan, and MAML's default has changed since.
_DEFAULTS = {"student_obs": None, "plan": "narrow", "inner_rate": 0.2}
_SCHEDULE = ("steps_per_round", "updates_per_round", "first_stage_rounds", "max_samples")
_HOST_BATCH = 20  # Episodes. It played copies, where there may now be a single simulator.
_NUMPY = re.compile(r"np\.((?:u?int|float)\d+|str_)\(([^()]*)\)|np\.(True|False)_")
Entry = list[np.ndarray]


def with_header(checkpoint: Checkpoint) -> Checkpoint:
    """With the fields of format 2 that are read before a job is built."""
    saved = checkpoint.description
    settings = [
        {k: _NUMPY.sub(_as_python, x) for k, x in each.items()} for each in saved["settings"]
    ]
    saved = saved | {"settings": settings}
    keywords, defaults = settings[0], dict(_DEFAULTS)
    # Only a method that was given by its name took the shorter schedules.
    if keywords["job"] == repr("distill") and "method" not in keywords and settings[1:]:
        defaults |= {name: int(settings[1][name]) for name in _SCHEDULE if name in settings[1]}
    if settings[1:] and settings[1].get("history") == "1":  # Even with memory.
        defaults["history"] = 1
    header = {"keywords": keywords, "defaults": [defaults]}
    header |= {"clock": saved["clock"][-1][1:], "readings": saved["clock"]}
    return checkpoint._replace(description=saved | header)


def _as_python(number: re.Match[str]) -> str:
    """A setting that was one of NumPy's scalars was written as such, as in "np.int64(200)"."""
    kind, text, flag = number.groups()
    return flag or (text if kind == "str_" else repr(np.dtype(kind).type(text).item()))


def migrate(checkpoint: Checkpoint, jobs: Sequence[Job], swept: bool) -> dict[int, JobState]:
    journal, states = _Journal(checkpoint), dict[int, JobState]()
    recipes = {run: job.recipe(job.initial_state().selection, 0) for run, job in enumerate(jobs)}
    for group in groups_of(recipes):
        while group and not journal.ended:
            packed = swept and is_pure(recipes[group[0]])
            width, count = journal.wave_shape(jobs[group[0]]) if packed else (0, 1)
            wave, group = group[:count], group[count:]
            states |= _Wave(journal, jobs, wave, width).replay()
    if not journal.ended:
        raise _astray()
    return states


def _astray() -> InputError:
    return InputError(
        "it does not follow this job's course. Resume it with the call, the kind of device and the "
        "float width that wrote it."
    )


class _Journal:
    def __init__(self, checkpoint: Checkpoint) -> None:
        saved, data, offset = checkpoint.description, checkpoint.arrays["bytes"], 0
        self._entries: list[Entry] = []
        for layout in saved["arrays"]:
            self._entries.append([])
            for dtype, shape in layout:
                array = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
                self._entries[-1].append(array.copy())
                offset += array.nbytes
        self.learners, self.position = self._entries.pop(), 0
        self.is_shrink = saved["keywords"]["job"] == repr("shrink")
        self.settings = deque(saved["settings"][1:])  # Of each algorithm that was started.
        self.readings = defaultdict[int, list[Clock]](list)  # By the position that they were at.
        for position, *clock in saved["readings"][1:-1]:
            self.readings[position].append(Clock(*clock))

    @property
    def ended(self) -> bool:
        return self.position == len(self._entries)

    def peek(self) -> Entry:
        if self.ended:
            raise _astray()
        return self._entries[self.position]

    def take(self) -> Entry:
        entry = self.peek()
        self.position += 1
        return entry

    def clocks(self) -> list[Clock]:
        """The readings here; or else the last before."""
        earlier = [position for position in self.readings if position <= self.position]
        found = self.readings[max(earlier)] if earlier else [Clock()]
        return found if self.position in earlier else found[-1:]

    def wave_shape(self, job: Job) -> tuple[int, int]:
        """The width of the next wave's packs, and the most runs that it has."""
        state, entry = job.initial_state(), self.peek()
        request = decide(job, state)
        like = _metrics(job, state)
        if isinstance(request, Train) and not request.until:  # It starts with a validation.
            like = job.snapshot(0)(state_shapes(job.recipe(state.selection, 0)))
        shapes = jax.tree.leaves(like)
        width = next(len(x) for x, one in zip(entry, shapes, strict=False) if x.ndim > one.ndim)
        return width, width * len(entry) // len(shapes)


class _Wave:
    """Runs that were trained together, in packs of `width`; or with no width, one run."""

    def __init__(self, journal: _Journal, jobs: Sequence[Job], wave: list[int], width: int) -> None:
        self._journal, self._width = journal, width
        self._jobs = {run: self._as_it_was(jobs[run], i) for i, run in enumerate(wave)}
        self._todays = jobs
        self._had_copies = any(x.width == 1 for x in parts_of(jobs[wave[0]].identity, Env))
        self._states = {run: job.initial_state() for run, job in self._jobs.items()}
        self._packs = self._in_packs(wave)
        self._blocks: dict[int, dict[Piece, Episodes]] = {run: {} for run in wave}

    def replay(self) -> dict[int, JobState]:
        servers: dict[type, Any] = {
            Conclude: self._conclude,
            Snapshot: self._snapshot,
            Evaluate: self._play,
            Train: self._train,
        }
        while not self._journal.ended:
            asked = {run: decide(self._jobs[run], x) for run, x in self._states.items()}
            requests: dict[int, Request] = {k: x for k, x in asked.items() if type(x) is not Stop}
            if not requests:
                return self._states
            kind = next(filter({type(x) for x in requests.values()}.__contains__, servers))
            servers[kind]({run: x for run, x in requests.items() if type(x) is kind})
        return self._with_learners()  # A checkpoint was always taken just after a chunk.

    def _as_it_was(self, job: Any, place: int) -> Any:
        """Its stages, and when it stopped, followed from the settings that may since differ."""
        if hasattr(job, "validation"):
            job = dataclasses.replace(job, validation=ValidationVersion1, check_teacher=False)
        if place >= len(self._journal.settings) or not hasattr(job, "with_limits"):
            return job
        saved = self._journal.settings[place]
        patience = None if saved["patience"] == "None" else int(saved["patience"])
        return job.with_limits(int(saved["max_samples"]), patience)

    def _train(self, requests: Mapping[int, Train]) -> None:
        journal = self._journal
        for run, request in requests.items():
            state, training = self._states[run], self._states[run].selection.training
            if not training.started and not request.works_in_init:
                job = self._todays[run]
                ours = settings_of(job.recipe(state.selection, training.phase))
                if not journal.settings:
                    raise _astray()
                saved = journal.settings.popleft()
                if self._had_copies:
                    steps = int(saved["num_envs"]) * int(saved["steps_per_round"])
                    saved = saved | {"num_envs": "1", "steps_per_round": str(steps)}
                require_same(saved, ours | {"seed": str(job.seed)})
                journal.position += journal.is_shrink  # It copied each new network.
            if training.rounds == training.first_round:
                self._states[run] = state.begun(None, journal.clocks()[-1])
        first = training.rounds
        if (last := min(first + CHUNK_ROUNDS, *(x.until for x in requests.values()))) == first:
            return
        self._packs = [pack for pack in self._packs if requests.keys() & pack]
        if len(self._in_packs(list(requests))) != len(self._packs):
            self._packs = self._in_packs(list(requests))
        rows = self._rows(journal.take(), _metrics(self._jobs[run], state), self._packs)
        for run, request in requests.items():
            sums = {name: value.item() for name, value in rows[run].items()}
            steps = request.steps_per_round
            self._states[run] = self._states[run].trained(None, last - first, sums, steps)

    def _snapshot(self, requests: Mapping[int, Snapshot]) -> None:
        run, clock = next(iter(requests)), self._journal.clocks()[0]
        job, selection = self._jobs[run], self._states[run].selection
        phase, entry = selection.training.phase, self._journal.take()
        like = job.snapshot(phase)(state_shapes(job.recipe(selection, phase)))
        if len(entry) < len(jax.tree.leaves(like)):  # Teaching read its curves and teams apart.
            entry = entry + self._journal.take()
        rows = self._rows(entry, like, self._packs)
        for run in requests:
            self._states[run] = self._states[run].with_candidate(rows[run], clock)

    def _play(self, requests: Mapping[int, Evaluate]) -> None:
        """Each run was given one block at a time, and like blocks were one entry."""
        requests = {run: x._replace(env=_with_copies(x.env)) for run, x in requests.items()}
        journal, (run, request) = self._journal, next(iter(requests.items()))
        if journal.is_shrink and not (self._states[run].selection.validation or self._blocks[run]):
            journal.position += 1  # It played a first block of the teacher's twice.
        if journal.peek()[-1].dtype != bool:  # A learner's first policy was copied twice.
            for each in requests:
                selection = self._states[each].selection
                training = selection.training._replace(ended=journal.clocks()[0])
                selection = selection._replace(training=training)
                self._states[each] = self._states[each]._replace(selection=selection)
            journal.take()
        alike = defaultdict[Any, dict[int, Piece]](dict)
        for run, request in requests.items():
            piece = pieces_of(request)[len(self._blocks[run])]
            alike[piece.game.player, program_of(request)][run] = piece
        for pieces in alike.values():
            env = requests[next(iter(pieces))].env
            returns, lengths, faulty, *_ = Episodes.unplayed(env.episode_batch)
            agents = dict.fromkeys(env.agents, returns) if isinstance(env, TeamEnv) else returns
            like = Episodes(agents, lengths, faulty, None, None, None)
            for run, block in self._rows(journal.take(), like, self._in_packs([*pieces])).items():
                if isinstance(env, TeamEnv):
                    by_agent = np.stack([block.returns[name] for name in env.agents], -1)
                    block = block._replace(returns=by_agent)
                if np.count_nonzero(block.lengths) != len(pieces[run].numbers):
                    raise _astray()
                self._blocks[run][pieces[run]] = Episodes.of(*block[:3])
        for run, request in requests.items():
            if len(blocks := self._blocks[run]) == len(pieces_of(request)):
                steps = sum(int(block.lengths.max()) for block in blocks.values())
                self._states[run] = self._states[run].played(joined(blocks), steps)
                self._blocks[run] = {}

    def _conclude(self, requests: Mapping[int, Conclude]) -> None:
        first, *later = self._journal.clocks()
        for run, request in requests.items():
            job, before = self._jobs[run], self._states[run]
            state = job.conclude(before, request.verdict, first)
            if later and "validation_seconds" in job.entry_type._fields:  # It read the clock again.
                entry = state.log[-1]._replace(seconds=later[0].seconds)
                state = state._replace(log=(*state.log[:-1], entry))
            self._states[run] = state

    def _with_learners(self) -> dict[int, JobState]:
        run = self._packs[0][0]
        selection = self._states[run].selection
        like = state_shapes(self._todays[run].recipe(selection, selection.training.phase))
        learners = self._rows(self._journal.learners, like, self._packs)
        furthest = max(state.selection.training.rounds for state in self._states.values())
        return {
            run: state._replace(learner=learners.get(run))
            if state.selection.training.rounds == furthest
            else state
            for run, state in self._states.items()
        }

    def _rows(self, entry: Entry, like: Any, packs: list[list[int]]) -> dict[int, Any]:
        """Each run's tree. An array that a pack's runs had in common was saved once."""
        bits = bit_shapes(like)
        shapes, stored = jax.tree.leaves(bits), set(map(id, jax.tree.leaves(parts_of(bits, Store))))
        if len(entry) != len(shapes) * len(packs):
            raise _astray()

        def own(array: np.ndarray, wanted: Any, place: int) -> np.ndarray:
            row = np.array(array[place]) if array.ndim > wanted.ndim else array
            if self._had_copies and row.shape != wanted.shape and id(wanted) not in stored:
                return np.zeros(wanted.shape, wanted.dtype)  # Of the copies' running episodes.
            # A host's pixels and flags were stored as floats.
            return row.astype(wanted.dtype) if wanted.dtype.itemsize < 4 else row

        return {
            run: fitted(like, [own(x, y, place) for x, y in zip(arrays, shapes, strict=False)])
            for index, pack in enumerate(packs)
            for arrays in [entry[index * len(shapes) :]]
            for place, run in enumerate(pack)
        }

    def _in_packs(self, runs: list[int]) -> list[list[int]]:
        width = self._width or 1
        return [runs[first : first + width] for first in range(0, len(runs), width)]


def _with_copies(env: Env) -> Env:
    if env.width == 1:
        env = copy.copy(env)
        env.episode_batch = _HOST_BATCH
    return env


def _metrics(job: Job, state: JobState) -> Any:
    """It had their sums, and no reward among them."""
    learning = Learning.of(job, state.selection)
    shapes, none = state_shapes(learning.recipe), np.int32(0)
    _, metrics = run_chunk.eval_shape(learning, shapes, none, none)
    return {k: jax.ShapeDtypeStruct((), x.dtype) for k, x in metrics.items() if k != "reward"}
