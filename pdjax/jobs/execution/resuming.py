"""Resuming any job, by running it again with the answers that it got the first time.

A job decides only by what its executor tells it: metrics, returns, policies and the clock. Those
are kept in a journal, which is saved with the algorithm's state. On resuming, the journal answers
at once until it runs out, and the saved state takes over there. So no job saves anything itself.
"""

import collections
import dataclasses
import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pdjax.core.config import Settings
from pdjax.envs.base import Env
from pdjax.errors import InputError
from pdjax.formats.files import PathLike
from pdjax.jobs.execution.checkpoints import Checkpoint, CheckpointFolder
from pdjax.jobs.execution.devices import agreed, on_host
from pdjax.jobs.execution.driver import Recipe, parts_of
from pdjax.jobs.execution.executor import Executor, Stateful
from pdjax.jobs.execution.logbook import Logbook
from pdjax.jobs.execution.seeds import bits_of, typed_like


class ResumingExecutor(Executor):
    def __init__(
        self,
        mesh: Mesh | None,
        logbook: Logbook,
        folder: PathLike,
        every_seconds: float,
        settings: dict[str, Any],
    ) -> None:
        super().__init__(mesh, logbook)
        self._folder, self._every = CheckpointFolder(folder), every_seconds
        self._saved = self._folder.read() or Checkpoint([], [], [], [(0, 0.0, 0.0)] * 2)
        self._journal, self._answered = list(self._saved.journal), 0
        self._settings: list[dict[str, str]] = []
        # Each is the count of answers so far, then the clock. The last is the checkpoint's own.
        first, *later, last = map(tuple, self._saved.clock)
        self._readings: list[Any] = [first]
        self._replayed, self._earlier = collections.deque(later), np.array(last[1:])
        self._saved_at = 0.0
        self._note_settings({name: repr(value) for name, value in settings.items()})

    @property
    def replaying(self) -> bool:
        return self._answered < len(self._saved.journal)

    def clock(self) -> tuple[float, float]:
        """It goes on from where it stood at the checkpoint."""
        if not self.replaying:
            self._readings.append((self._answered, *self._now()))
        elif self._replayed and self._replayed[0][0] <= self._answered:
            self._readings.append(self._replayed.popleft())
        _, seconds, compiling = self._readings[-1]
        return seconds, compiling

    def _now(self) -> tuple[float, float]:
        seconds, compiling = self._earlier + super().clock()
        return float(seconds), float(compiling)

    def starting(self, recipe: Recipe, seed: int) -> None:
        self._note_settings({"seed": str(seed)} | _settings_of(recipe))

    def answer(self, find: Callable[[], Any], shapes: Callable[[], Any]) -> Any:
        """The journal's next answer, which has those `shapes`; or else a new one."""
        if self.replaying:
            answer = self._fitted(self._journal[self._answered], shapes())
        else:
            answer = jax.tree.map(np.array, find())
            self._journal.append(jax.tree.leaves(answer))
        self._answered += 1
        return answer

    def advance(
        self, learner: Stateful, chunk: Callable[[], Any], shapes: Callable[[], Any]
    ) -> Any:
        replayed, metrics = self.replaying, self.answer(chunk, shapes)
        if not replayed and self.saving:
            self._save_if_due(learner)
        elif replayed and not self.replaying:  # A checkpoint is always taken just after a chunk.
            saved = self._fitted(self._saved.state, jax.eval_shape(_bits, learner.state))
            self._saved.state.clear()
            learner.resume(jax.tree.map(typed_like, learner.state, saved))
        return metrics

    def _save_if_due(self, learner: Stateful) -> None:
        now = super().clock()[0]
        if not agreed(now - self._saved_at >= self._every):
            return
        state = jax.tree.leaves(on_host(_bits(learner.state)))
        clock = [*self._readings, (self._answered, *self._now())]
        try:
            self._folder.write(Checkpoint(self._settings, self._journal, state, clock), self.best)
        except OSError as error:
            warnings.warn(f"{error} The job goes on, and will try again.", stacklevel=1)
        self._saved_at = super().clock()[0]

    def close(self) -> None:
        self._folder.close()

    def _note_settings(self, settings: dict[str, str]) -> None:
        if len(self._settings) < len(self._saved.settings):
            before = self._saved.settings[len(self._settings)]
            for name in before:  # A setting that is newer than the checkpoint cannot differ.
                if before[name] != settings.get(name):
                    raise InputError(
                        f"The checkpoint in {self._folder} has {name}={before[name]}, but this "
                        f"job has {settings.get(name)}. Use that setting, or another folder."
                    )
        self._settings.append(settings)

    def _fitted(self, arrays: list[np.ndarray], like: Any) -> Any:
        wanted, structure = jax.tree.flatten(like)
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in wanted]:
            raise InputError(
                f"The checkpoint in {self._folder} does not follow this job's course. Resume it "
                "with the pdjax, the kind of device and the float width that wrote it."
            )
        return jax.tree.unflatten(structure, arrays)


def _bits(state: Any) -> Any:
    return jax.tree.map(bits_of, state)


def _settings_of(recipe: Recipe) -> dict[str, str]:
    settings = {"env": ", ".join(map(repr, parts_of(recipe, Env)))}
    for config in parts_of(recipe, Settings):
        for field in dataclasses.fields(config):
            value = getattr(config, field.name)
            settings[field.name] = getattr(value, "__qualname__", None) or repr(value)
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(recipe, lambda node: isinstance(node, Settings)):
        if not isinstance(leaf, Settings):
            digest.update(np.ascontiguousarray(leaf).data)
    return settings | {"teacher, starting policy or dataset": digest.hexdigest()[:12]}
