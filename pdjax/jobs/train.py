"""`train`: reinforcement learning in stages, keeping the best policy and measuring it once."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from pdjax.envs.base import Env
from pdjax.errors import InputError, option, require_between, require_count
from pdjax.evaluation.evaluator import Evaluator
from pdjax.jobs.evaluate import MAX_EPISODES, POLICY
from pdjax.jobs.pairing import PolicyLike, as_policies, env_for, paired
from pdjax.jobs.planning import planned
from pdjax.jobs.stage_results import measured, run_fields
from pdjax.jobs.stages import GrowingStages, StagedJob, learners_stopper
from pdjax.reports.results import TrainResult
from pdjax.rl.config import LearnerConfig
from pdjax.rl.learners import config_for, learner
from pdjax.runtime.context import Runtime, long_job
from pdjax.runtime.job import RecipeFor
from pdjax.runtime.loop import Callback, Finished, run_job
from pdjax.runtime.progress import Progress


@long_job
def train(
    runtime: Runtime,
    algorithm: str | LearnerConfig,
    env: Any = None,
    *,
    init: PolicyLike | None = None,
    target_return: float | None = None,
    seed: int = 0,
    episodes: int = 100,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> TrainResult:
    """Train a policy until its validation return stops improving.

    Args:
        algorithm: "ppo", "pg", "gasil", "dqn", "td3", "ddpg", "gumbel_td3" or "sac"; or the
            config of one, such as `PPOConfig()`.
        env: Anything that `make_env` takes; by default the task that `init` was trained on.
        init: A policy, or its path, to continue from. It is returned if nothing beats it.
        target_return: Stop as soon as the validation return reaches this.
        seed: Decides the first weights, the exploration and all episodes.
        episodes: How many fresh episodes the reported return comes from.
        progress: Whether to show progress on standard error.
        callback: Called after each stage with its log entry and its policy.
        **options: Fields of the config, such as `hidden=(128, 128)` or `max_samples=10**6`.
    """
    starts = () if init is None else as_policies([init])
    env = env_for(starts, env)
    goal: dict[str, Any] = {"target_return": target_return, "episodes": episodes}
    job = train_job(runtime, algorithm, env, seed, init=next(iter(starts), None), **goal, **options)
    with contextlib.closing(env), Progress(progress) as shown:
        finished = run_job(runtime, job, shown, callback)
    return train_results(runtime, [finished])[0]


def train_job(
    runtime: Runtime,
    algorithm: str | LearnerConfig,
    env: Env,
    seed: int,
    /,
    *,
    init: PolicyLike | None = None,
    target_return: float | None = None,
    episodes: int = 100,
    **options: Any,
) -> StagedJob:
    check_goal(target_return, episodes)
    if not env.has_reward:
        raise InputError(f"{env} has no reward to learn from. Give it one, or distil a teacher.")
    starts = () if init is None else as_policies([init])
    if starts and (shaping := sorted(options.keys() & {"hidden", "network"})):
        raise InputError(
            f"{option('init')} brings its own network. Leave out {option(shaping[0])}."
        )
    starts, trained_on = paired(starts, env) if starts else ((), env)
    recipe_for = RecipeFor(learner, after=(trained_on, *starts))
    config = planned(runtime, config_for(algorithm), options, [env], recipe_for)
    evaluator = Evaluator(env.exact, together=config.is_wide)
    return StagedJob(
        recipe_for,
        config,
        (evaluator,),
        learners_stopper(evaluator, target_return),
        GrowingStages(continuing=bool(starts)),
        episodes,
        seed,
        reports_floor=False,
        target_return=target_return,
    )


def train_results(runtime: Runtime, runs: Sequence[Finished]) -> list[TrainResult]:
    times, played = runtime.compiler.clock().times, [measured(run)[0] for run in runs]
    return [
        TrainResult(
            **run_fields(run, own.evaluation(own.name, POLICY, times)),
            policy=own.policy,
            algorithm=run.job.config.name,
            diverged=run.state.selection.training.diverged,
        )
        for run, own in zip(runs, played, strict=True)
    ]


def check_goal(target_return: float | None, episodes: int) -> None:
    require_count("episodes", episodes, most=MAX_EPISODES)
    if target_return is not None:
        require_between("target_return", target_return, least=-math.inf)
