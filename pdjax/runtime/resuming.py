"""Saving the states of a call's runs, and giving them back to the same call."""

import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from pdjax.core.config import hashable
from pdjax.core.seeds import typed_like
from pdjax.envs.base import Env
from pdjax.formats.files import PathLike
from pdjax.runtime import checkpoint_version_1, state_tree
from pdjax.runtime.answers import answers_of, require_same_answers
from pdjax.runtime.checkpoints import Checkpoint, CheckpointFolder
from pdjax.runtime.devices import agreed
from pdjax.runtime.job import Job
from pdjax.runtime.learners import is_pure, parts_of, state_shapes
from pdjax.runtime.settings import as_settings, require_same, settings_of
from pdjax.runtime.state import Clock, JobState


class Checkpoints:
    def __init__(self, folder: PathLike, every_seconds: float, keywords: Mapping[str, Any]) -> None:
        self._folder, self._every = CheckpointFolder(folder), every_seconds
        self._keywords, self._saved_at = as_settings(keywords), time.monotonic()
        self._identity: dict[str, Any] = {}
        self._saved, self.clock = self._folder.read(), Clock()
        if self._saved is not None:
            with self._folder.reading():
                if self._saved.description["version"] == 1:
                    self._saved = checkpoint_version_1.with_header(self._saved)
                self.clock = Clock(*self._saved.description["clock"])
                require_same(self._saved.description["keywords"], self._keywords)

    def defaults(self, config: int) -> Mapping[str, Any]:
        """The settings that pdjax chose for the call's config of that number."""
        saved = [] if self._saved is None else self._saved.description["defaults"]
        return dict(hashable(saved[min(config, len(saved) - 1)])) if saved else {}

    def restore(self, jobs: Sequence[Job], swept: bool) -> dict[int, JobState]:
        """The runs that had started."""
        self._identity, saved, self._saved = _identity(jobs), self._saved, None
        if saved is None:
            return {}
        with self._folder.reading():
            if saved.description["version"] == 1:
                states = checkpoint_version_1.migrate(saved, jobs, swept)
            else:
                _require_same_runs(saved.description, self._identity)
                states = state_tree.from_tree(saved.description["runs"], saved.arrays, jobs)
                states = {run: _unreported(jobs[run], state) for run, state in states.items()}
        return {run: _placed(jobs[run], state, swept) for run, state in states.items()}

    def is_due(self) -> bool:
        return bool(agreed(time.monotonic() - self._saved_at >= self._every))

    def save(
        self, states: Mapping[int, JobState], defaults: Sequence[Any], clock: Clock, best: Any
    ) -> None:
        runs, arrays = state_tree.to_tree(states)
        header = {"keywords": self._keywords, "defaults": defaults, "clock": clock}
        try:
            self._folder.write(Checkpoint(header | self._identity | {"runs": runs}, arrays), best)
        except OSError as error:
            warnings.warn(f"{error} The job goes on, and will try again.", stacklevel=1)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._folder.close()


def _identity(jobs: Sequence[Job]) -> dict[str, Any]:
    """The distinct `settings` and `answers`; and for each run, their index and its seed."""
    settings: list[dict[str, str]] = []
    places: dict[tuple[int, ...], int] = {}
    seeds, answers = [], []
    for job in jobs:
        if (key := tuple(map(id, job.identity))) not in places:
            places[key] = len(settings)
            settings.append(settings_of(job.identity) | as_settings(job.options))
            answers.append(answers_of(job))
        seeds.append((places[key], int(job.seed)))
    return {"settings": settings, "answers": answers, "seeds": seeds}


def _require_same_runs(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    require_same(*(as_settings({"runs": len(x["seeds"])}) for x in (saved, ours)))
    for theirs, own in zip(saved["seeds"], ours["seeds"], strict=True):
        require_same(
            saved["settings"][theirs[0]] | {"seed": str(theirs[1])},
            ours["settings"][own[0]] | {"seed": str(own[1])},
        )
        require_same_answers(saved["answers"][theirs[0]], ours["answers"][own[0]])


def _unreported(job: Job, state: JobState) -> JobState:
    """The user's own task may have changed unseen, so its reported episodes are played again."""
    is_known = all(env.cache_key is not None for env in parts_of(job.identity, Env))
    return state if is_known else state._replace(report={})


def _placed(job: Job, state: JobState, swept: bool) -> JobState:
    """On the device; but runs that will be packed stay on the host until their turn."""
    selection, learner = state.selection, state.learner
    recipe = job.recipe(selection, selection.training.phase)
    if swept and is_pure(recipe):
        return state
    if learner is not None:
        learner = jax.tree.map(typed_like, state_shapes(recipe), learner)
    selection = selection._replace(candidates=jax.device_put(selection.candidates))
    return state._replace(learner=learner, selection=selection)
