"""What every training job does between validations: run a stage, and log it."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import jax

from pdjax.core.config import Config
from pdjax.core.rollout import Episodes
from pdjax.envs.base import Env, EnvState
from pdjax.errors import TrainingError
from pdjax.jobs.driver import Driver, Recipe, copied
from pdjax.jobs.episodes import play_episodes
from pdjax.jobs.progress import Progress
from pdjax.jobs.results import Stage
from pdjax.jobs.seeds import Stream, stream_key
from pdjax.jobs.stopwatch import Stopwatch
from pdjax.jobs.validation import Verdict
from pdjax.policy.policy import Policy

Callback = Callable[[Stage, Policy], object]


class Run:
    best: Policy

    def __init__(
        self,
        recipe: Recipe,
        env: Env | None,
        config: Config,
        seed: int,
        stopwatch: Stopwatch,
        progress: Progress,
        callback: Callback | None,
        recorded_samples: int | None = None,
    ) -> None:
        """A run that learns from `recorded_samples` needs `env` only to play episodes."""
        self._env, self._config, self._callback = env, config, callback
        self._stopwatch, self._progress, self._faulty = stopwatch, progress, 0
        self._key = stream_key(seed, Stream.VALIDATION)
        self._recorded_samples, self.loss = recorded_samples, math.nan
        self.log: list[Stage] = []
        self.diverged = False
        self.driver = Driver(recipe, seed, stopwatch)

    @functools.cached_property
    def exact_env(self) -> Env:
        assert self._env is not None
        return self._env.exact

    @property
    def samples(self) -> int:
        return self._recorded_samples or self.driver.steps * self._config.samples_per_round

    def advance(self, rounds: int, label: str | None = None) -> Counter[str]:
        """The stage's summed metrics; `loss` is then its last chunk's. Stops if it diverges."""
        done, totals, label = 0, Counter[str](), label or f"stage {len(self.log) + 1}"
        for length, sums in self.driver.run(rounds):
            done, self.loss = done + length, sums["loss"] / length
            totals.update(sums)
            self._faulty += sums.get("faulty", 0)
            self._progress.show(f"{label}: training", done, rounds)
            if self._faulty == self.samples:
                raise TrainingError(
                    f"Every sample had a NaN or infinity, from {self._env} or from the teacher or "
                    "policy. Check the observations, the rewards and the actions."
                )
            if not math.isfinite(self.loss):
                self.diverged = True
                break
        return totals

    def snapshot(self) -> Policy:
        return copied(self.driver.state.policy)

    def release(self) -> None:
        """Say that training is over, so that a host environment can reuse its simulators."""
        for part in jax.tree.leaves(self.driver.state, lambda node: isinstance(node, EnvState)):
            if self._env is not None and isinstance(part, EnvState):
                self._env.release(part)

    def play(self, players: Sequence[Policy], player: int, numbers: range) -> Episodes:
        """Validation episodes."""
        return play_episodes(self.exact_env, players, player, self._key, numbers, self._stopwatch)

    def validate(self, judge: Callable[[Policy], Verdict]) -> Verdict:
        """Have the current policy judged, keep it if it is the best, and log the stage."""
        trained, compiling = self._stopwatch.seconds, self._stopwatch.compile_seconds
        policy = self.snapshot()
        self._progress.show(f"stage {len(self.log) + 1}: validating", 1, 1)
        verdict = judge(policy)
        if verdict.is_best:
            self.best = policy
        stage = Stage(
            samples=self.samples,
            updates=self._config.updates_after(self.driver.steps),
            loss=self.loss,
            num_params=policy.num_params,
            validation_return=verdict.mean_return,
            validation_kept=verdict.kept,
            validation_episodes=verdict.episodes,
            validation_error=verdict.action_error,
            is_best=verdict.is_best,
            validation_seconds=self._stopwatch.seconds - trained,
            compile_seconds=compiling,
            seconds=self._stopwatch.seconds,
        )
        self.log.append(stage)
        self._progress.say(str(stage))
        if self._callback is not None:
            self._callback(stage, policy)
        return verdict

    def notes(self) -> list[str]:
        notes = []
        if self._faulty:
            notes.append(
                f"{self._faulty:,} of {self.samples:,} samples had a NaN or infinity in an "
                "observation, action or reward, and were left out."
            )
        if self.diverged:
            notes.append(
                "The loss became NaN or infinite; this is the best policy from before it "
                "diverged. Lower the learning rate."
            )
        return notes
