"""`distill`: train in stages, keep the best student, and measure it once."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.objectives import choose_objective
from pdjax.distillation.supervised import supervised_distillation
from pdjax.envs.base import Env
from pdjax.errors import TrainingError, require_choice
from pdjax.jobs.driver import Driver
from pdjax.jobs.episodes import RANDOM, play_episodes
from pdjax.jobs.evaluate import check_comparison_episodes, measure_kept
from pdjax.jobs.pairing import PolicyLike, as_policies, env_for
from pdjax.jobs.progress import Progress
from pdjax.jobs.results import DistillResult, Stage
from pdjax.jobs.seeds import Stream, stream_key
from pdjax.jobs.stopwatch import Stopwatch
from pdjax.jobs.validation import FEWEST_EPISODES, MOST_EPISODES, Validator
from pdjax.policy.policy import Policy

METHODS = {
    "supervised": SupervisedConfig(),
    "cloning": SupervisedConfig(actor="teacher"),
    "dagger": SupervisedConfig(actor="dagger"),
    "dart": SupervisedConfig(actor="dart"),
}
_FEWER_STEPS = {"steps_per_round": 32, "max_samples": 400_000}
Callback = Callable[[Stage, Policy], object]


def distill(
    teacher: PolicyLike | Sequence[PolicyLike],
    env: Any = None,
    *,
    method: str | SupervisedConfig = "supervised",
    seed: int = 0,
    episodes: int = 100,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> DistillResult:
    """Distil a teacher until the student's validation return stops improving.

    Args:
        teacher: A policy or its path, or a list of them to pool on one task.
        env: Anything that `make_env` takes; by default the task that the teacher was trained on.
        method: "supervised", "cloning", "dagger" or "dart", or a `SupervisedConfig`.
        seed: Decides the student's start, its data and all episodes.
        episodes: How many fresh episodes the reported figures come from.
        progress: Whether to show progress on standard error.
        callback: Called after each stage with its log entry and its student.
        **options: Fields of `SupervisedConfig`, such as `hidden=(32, 32)` or `loss="kl"`.
    """
    stopwatch = Stopwatch()
    check_comparison_episodes(episodes)
    teachers = as_policies(teacher)
    env = env_for(teachers, env)
    if not isinstance(method, SupervisedConfig):
        require_choice("method", method, METHODS)
        method = METHODS[method].with_options(**_FEWER_STEPS if env.steps_are_slow else {})
    config = method.with_options(**options)
    loss, _ = choose_objective([each.head for each in teachers], config)

    with contextlib.closing(env), Progress(progress) as shown:
        run = _Run(teachers, env, config, seed, stopwatch, shown)
        stop_reason = run.train(callback)
        env.release(run.driver.state.rollout.env)
        players = (run.best, *teachers)
        comparison = measure_kept(run.exact_env, players, episodes, seed, stopwatch, shown)
    return DistillResult(
        **vars(dataclasses.replace(comparison, notes=(*comparison.notes, *run.notes()))),
        policy=run.best,
        state=run.driver.state,
        log=tuple(run.log),
        loss=loss,
        stop_reason=stop_reason,
        training_engine=env.engine,
    )


class _Run:
    best: Policy

    def __init__(
        self,
        teachers: tuple[Policy, ...],
        env: Env,
        config: SupervisedConfig,
        seed: int,
        stopwatch: Stopwatch,
        progress: Progress,
    ) -> None:
        self._teachers, self._env, self._config = teachers, env, config
        self._stopwatch, self._progress = stopwatch, progress
        self._key = stream_key(seed, Stream.VALIDATION)
        self._faulty, self._diverged = 0, False
        self.exact_env = env.exact
        self.log: list[Stage] = []
        recipe = jax.tree_util.Partial(supervised_distillation, teachers, env, config)
        self.driver = Driver(recipe, seed, stopwatch)

    def train(self, callback: Callback | None) -> str:
        """Run stages until there is a reason to stop, and give it."""
        validator = None
        for number, rounds in enumerate(self._config.stages(), start=1):
            loss = self._run_stage(number, rounds)
            if not math.isfinite(loss):
                return self._give_up()
            trained, compiling = self._stopwatch.seconds, self._stopwatch.compile_seconds
            # A copy, because the next chunk overwrites the state's arrays.
            student = jax.tree.map(lambda x: jnp.asarray(np.array(x)), self.driver.state.policy)
            self._progress.show(f"stage {number}: validating", 1, 1)
            validator = validator or self._validator(student)
            verdict = validator.judge(self._player(student, [0]), loss)
            if verdict.is_best:
                self.best = student
            stage = Stage(
                samples=self._samples,
                updates=self.driver.steps * self._config.updates_per_round,
                loss=loss,
                validation_return=verdict.mean_return,
                validation_kept=verdict.kept,
                validation_episodes=verdict.episodes,
                is_best=verdict.is_best,
                validation_seconds=self._stopwatch.seconds - trained,
                compile_seconds=compiling,
                seconds=self._stopwatch.seconds,
            )
            self.log.append(stage)
            self._progress.say(str(stage))
            if callback is not None:
                callback(stage, student)
            if self._config.patience is not None:
                if verdict.matched:
                    return "the student matched the teacher"
                if verdict.stages_without_gain >= self._config.patience:
                    return "validation return stopped improving"
        return "max_samples was reached"

    def notes(self) -> list[str]:
        notes = []
        if self._faulty:
            notes.append(
                f"{self._faulty:,} of {self._samples:,} samples had a NaN or infinity from the "
                "environment or the teacher, and were left out."
            )
        if self._diverged:
            notes.append("The loss became NaN or infinite; this is the best student before that.")
        return notes

    @property
    def _samples(self) -> int:
        return self.driver.steps * self._config.samples_per_round

    def _run_stage(self, number: int, rounds: int) -> float:
        """The mean loss of the stage's last chunk, or NaN as soon as a chunk has none."""
        done, loss = 0, math.nan
        for length, sums in self.driver.run(rounds):
            done, loss = done + length, sums["loss"] / length
            self._faulty += sums["faulty"]
            self._progress.show(f"stage {number}: training", done, rounds)
            if self._faulty == self._samples:
                raise TrainingError(
                    f"Every sample had a NaN or infinity, from {self._env} or from the teacher. "
                    "Check the observations, the rewards and the teacher's actions."
                )
            if not math.isfinite(loss):
                break
        return loss

    def _give_up(self) -> str:
        if not self.log:
            raise TrainingError(
                "The loss became NaN or infinite before there was a student to keep. "
                "Lower learning_rate, or choose another loss."
            )
        self._diverged = True
        return "the loss diverged"

    def _validator(self, student: Policy) -> Validator:
        env = self.exact_env
        batch = FEWEST_EPISODES if env.skips_inactive else min(env.episode_batch, MOST_EPISODES)
        players = (student, *self._teachers)
        random = play_episodes(env, players, RANDOM, self._key, range(batch), self._stopwatch)
        teachers = self._player(student, range(1, len(players)))
        return Validator(teachers, random.returns, random.lengths.min() < env.max_episode_steps)

    def _player(self, student: Policy, indices: Sequence[int]) -> Callable[[range], np.ndarray]:
        play = functools.partial(play_episodes, self.exact_env, (student, *self._teachers))

        def mean_returns(numbers: range) -> np.ndarray:
            returns = [play(i, self._key, numbers, self._stopwatch).returns for i in indices]
            return np.asarray(np.mean(returns, axis=0, dtype=np.float64))

        return mean_returns
