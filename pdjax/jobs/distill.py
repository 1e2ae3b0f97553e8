"""`distill`: train in stages, keep the best student, and measure it once."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.objectives import choose_objective
from pdjax.distillation.supervised import supervised_distillation
from pdjax.errors import TrainingError, require_choice
from pdjax.jobs.episodes import RANDOM
from pdjax.jobs.evaluate import check_comparison_episodes, measure_kept
from pdjax.jobs.pairing import PolicyLike, as_policies, env_for
from pdjax.jobs.progress import Progress
from pdjax.jobs.results import DistillResult
from pdjax.jobs.run import Callback, Run
from pdjax.jobs.stopwatch import Stopwatch
from pdjax.jobs.validation import FEWEST_EPISODES, MOST_EPISODES, Player, Validator, Verdict
from pdjax.policy.policy import Policy

METHODS = {
    "supervised": SupervisedConfig(),
    "cloning": SupervisedConfig(actor="teacher"),
    "dagger": SupervisedConfig(actor="dagger"),
    "dart": SupervisedConfig(actor="dart"),
}
_FEWER_STEPS = {"steps_per_round": 32, "max_samples": 400_000}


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

    recipe = jax.tree_util.Partial(supervised_distillation, teachers, env, config)
    with contextlib.closing(env), Progress(progress) as shown:
        run = Run(recipe, env, config, seed, stopwatch, shown, callback)
        stop_reason = _run_stages(run, teachers, config)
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


def _run_stages(run: Run, teachers: tuple[Policy, ...], config: SupervisedConfig) -> str:
    """Train until there is a reason to stop, and give it."""
    validator = None

    def judge(student: Policy) -> Verdict:
        nonlocal validator
        players = (student, *teachers)
        validator = validator or _validator(run, players)
        return validator.judge(_player(run, players, [0]), loss)

    for rounds in config.stages():
        loss, _ = run.advance(rounds)
        if run.diverged and not run.log:
            raise TrainingError(
                "The loss became NaN or infinite before there was a student to keep. "
                "Lower learning_rate, or choose another loss."
            )
        if run.diverged:
            return "the loss diverged"
        verdict = run.validate(judge, loss, run.driver.steps * config.updates_per_round)
        if config.patience is not None:
            if verdict.matched:
                return "the student matched the teacher"
            if verdict.stages_without_gain >= config.patience:
                return "validation return stopped improving"
    return "max_samples was reached"


def _validator(run: Run, players: tuple[Policy, ...]) -> Validator:
    env = run.exact_env
    batch = FEWEST_EPISODES if env.skips_inactive else min(env.episode_batch, MOST_EPISODES)
    random = run.play(players, RANDOM, range(batch))
    teachers = _player(run, players, range(1, len(players)))
    return Validator(teachers, random.returns, random.lengths.min() < env.max_episode_steps)


def _player(run: Run, players: tuple[Policy, ...], indices: Sequence[int]) -> Player:
    def mean_returns(numbers: range) -> np.ndarray:
        returns = [run.play(players, index, numbers).returns for index in indices]
        return np.asarray(np.mean(returns, axis=0, dtype=np.float64))

    return mean_returns
