"""Resuming any job, by running it again with the answers that it got the first time.

A job decides only by what its executor tells it: metrics, returns, policies and the clock. Those
are kept in a journal, which is saved with the algorithm's state. On resuming, the journal answers
at once until it runs out, and the saved state takes over there. So no job saves anything itself.
"""

import dataclasses
import hashlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pdjax.core.config import Settings
from pdjax.core.rollout import RolloutState
from pdjax.envs.base import Env
from pdjax.envs.host import HostEnv
from pdjax.errors import InputError
from pdjax.formats.files import PathLike
from pdjax.jobs.checkpoints import Checkpoint, CheckpointFolder
from pdjax.jobs.devices import agreed
from pdjax.jobs.driver import Driver, Recipe, copied, parts_of, run_chunk
from pdjax.jobs.executor import Executor
from pdjax.jobs.logbook import Logbook
from pdjax.jobs.seeds import Stream, bits_of, typed_like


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
        self._saved = self._folder.read() or Checkpoint([], [], [])
        self._journal, self._answered = list(self._saved.journal), 0
        self._settings: list[dict[str, str]] = []
        self._earlier, self._saved_at = np.zeros(2), 0.0
        self._note_settings({name: repr(value) for name, value in settings.items()})

    @property
    def replaying(self) -> bool:
        return self._answered < len(self._saved.journal)

    def clock(self) -> tuple[float, float]:
        """It goes on from where it stood at the checkpoint."""
        replayed, now = self.replaying, np.array(super().clock())
        times = self.recall(lambda: self._earlier + now, lambda: now)
        self._earlier = times - now if replayed else self._earlier
        return float(times[0]), float(times[1])

    def call(self, function: Any, *args: Any) -> Any:
        return self.recall(
            lambda: self.compute(function, *args), lambda: self.shapes(function, *args)
        )

    def driver(self, recipe: Recipe, seed: int, stream: Stream | None = None) -> Driver:
        self._note_settings(_settings_of(recipe))
        return _ResumingDriver(recipe, seed, self, stream)

    def recall(self, find: Callable[[], Any], shapes: Callable[[], Any]) -> Any:
        """The journal's next answer, which has those `shapes`; or else a new one."""
        if self.replaying:
            answer = self._fitted(self._journal[self._answered], shapes())
        else:
            answer = jax.tree.map(np.array, find())
            self._journal.append(jax.tree.leaves(answer))
        self._answered += 1
        return answer

    def saved_state(self, like: Any) -> Any:
        state, self._saved.state[:] = self._fitted(self._saved.state, like), []
        return state

    def offer(self, state: Callable[[], Any]) -> None:
        """Save the job as it stands after a chunk, if that is due."""
        now = super().clock()[0]
        if not agreed(now - self._saved_at >= self._every):
            return
        try:
            self._folder.write(
                Checkpoint(self._settings, self._journal, jax.tree.leaves(state())), self.best
            )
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


class _ResumingDriver(Driver):
    """Until the journal runs out, `state` is only the first one."""

    _executor: ResumingExecutor

    def read(self, part: Callable[[Any], Any]) -> Any:
        return copied(self._executor.recall(lambda: part(self.state), lambda: part(self.state)))

    def _advance(self, last: int) -> dict[str, Any]:
        executor, replayed = self._executor, self._executor.replaying
        metrics: dict[str, Any] = executor.recall(
            lambda: Driver._advance(self, last),
            lambda: executor.shapes(run_chunk, *self._chunk_arguments(last))[1],
        )
        self.steps = last
        if not replayed:
            executor.offer(lambda: jax.tree.map(bits_of, self.state))
        elif not executor.replaying:
            self.state = self._restored(executor.saved_state(jax.tree.map(bits_of, self.state)))
        return metrics

    def _restored(self, saved: Any) -> Any:
        state = jax.tree.map(typed_like, self.state, saved)
        if not any(isinstance(env, HostEnv) for env in parts_of(self._recipe, Env)):
            return state
        # A host's simulators ended with its process, so their episodes start afresh.
        return jax.tree.map(
            lambda first, later: first if isinstance(first, RolloutState) else later,
            self.state,
            state,
            is_leaf=lambda node: isinstance(node, RolloutState),
        )


def _settings_of(recipe: Recipe) -> dict[str, str]:
    settings = {"env": ", ".join(map(repr, parts_of(recipe, Env)))}
    for config in parts_of(recipe, Settings):
        for field in dataclasses.fields(config):
            value = getattr(config, field.name)
            settings[field.name] = getattr(value, "__qualname__", None) or repr(value)
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(recipe, lambda node: isinstance(node, Settings)):
        if not isinstance(leaf, Settings):
            digest.update(np.ascontiguousarray(leaf))
    return settings | {"teacher, starting policy or dataset": digest.hexdigest()[:12]}
