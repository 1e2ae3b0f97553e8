"""From what the user asked for to a disturbed task, calibrated on its teachers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.core.seeds import Stream, require_seed
from pdjax.envs.base import Env
from pdjax.envs.disturbances.kinds import Disturbances
from pdjax.envs.disturbed import DisturbedEnv, kinds_for
from pdjax.errors import InputError, option
from pdjax.evaluation.calibration import calibrated
from pdjax.evaluation.conditions import Conditions
from pdjax.evaluation.evaluator import Evaluator
from pdjax.runtime import playing
from pdjax.runtime.context import Runtime
from pdjax.runtime.job import RecipeFor
from pdjax.runtime.learners import blank_policy, parts_of
from pdjax.runtime.progress import Progress
from pdjax.runtime.runs import SingleRun

Disturb = Disturbances | bool | None
_SAVED = "calibrations"  # Among the defaults that a checkpoint keeps.


def wanted_for(disturb: Disturb, env: Env) -> Disturbances:
    """By default, all that the task can take."""
    possible = kinds_for(env)
    if disturb is None or isinstance(disturb, bool):
        return Disturbances(**dict.fromkeys((x.name for x in possible), disturb is not False))
    if not isinstance(disturb, Disturbances):
        raise InputError(
            f"{option('disturb')} must be True, False or a pdjax.Disturbances, not {disturb!r}."
        )
    if refused := [kind.name for kind in disturb.kinds if kind not in possible]:
        raise InputError(
            f"{env} cannot take the disturbance {' or '.join(refused)}. It can take: "
            f"{', '.join(kind.name for kind in possible)}."
        )
    return disturb


def refuse_disturbances(disturb: Disturb, what: str) -> None:
    if disturb is not None and disturb is not False:
        raise InputError(f"{what} cannot be disturbed. Leave {option('disturb')} out.")


def to_be_disturbed(runtime: Runtime, env: Env, disturb: Disturb) -> Env:
    """Not yet calibrated. By default, a job that was saved without disturbances goes on so."""
    saved = runtime.saved_defaults()
    was_plain = disturb is None and saved and _SAVED not in saved
    return DisturbedEnv(env) if wanted_for(disturb, env).kinds and not was_plain else env


def with_calibration[JobT: Any](
    runtime: Runtime, job: JobT, disturb: Disturb, progress: Progress, swept: bool = False
) -> JobT:
    """For the job whose config was the last to be planned.

    A checkpoint keeps what was found, so that episodes from before and after it stay paired.
    """
    recipe_for: RecipeFor = job.recipe_for
    if not (envs := parts_of(recipe_for, DisturbedEnv)):
        return job
    require_seed(job.seed)  # Before anything is compiled.
    recipe = job.recipe(job.initial_state().selection, 0)
    runs = SingleRun(runtime.compiler, None if swept else runtime.mesh)
    saved = runtime.saved_defaults(len(runtime.defaults) - 1).get(_SAVED)
    if not (swept or saved):
        runs.expect_training(recipe)
    tasks = sorted(job.evaluators, key=lambda x: x.task or "")  # As a recipe's dict has them.
    asked, found = [wanted_for(disturb, env.env) for env in envs], []
    for index, (evaluator, env, wanted) in enumerate(zip(tasks, envs, asked, strict=True)):
        key = tuple(map(id, (env.env, *evaluator.teachers))), wanted, evaluator.together
        if key not in runtime.calibrations and saved:
            kept = [np.array(x, np.float32) for x in saved[index % len(saved)]]
            # If it is another task's, resuming is about to refuse it.
            runtime.calibrations[key] = [kept[0], np.resize(kept[1], env.spread.shape), kept[2]]
        elif key not in runtime.calibrations:
            progress.show("calibrating")
            own, steps = calibrate(runs, evaluator, blank_policy(recipe), wanted)
            runtime.calibrations[key] = [own.limits, own.spread, np.float32(steps)]
        found.append(runtime.calibrations[key])
    runtime.defaults[-1][_SAVED] = [[x.tolist() for x in each] for each in found]
    ready = {
        evaluator.task: DisturbedEnv(env.env, limits, spread)
        for evaluator, env, (limits, spread, _) in zip(tasks, envs, found, strict=True)
    }
    teachers, _ = recipe_for.before
    return dataclasses.replace(
        job,
        recipe_for=recipe_for.replace(before=(teachers, ready.get(None, ready))),
        evaluators=tuple(each.disturbed_by(ready[each.task]) for each in job.evaluators),
        disturbances=tuple(asked),
        calibration_steps=int(sum(steps for *_, steps in found)),
    )


def calibrate(
    runs: SingleRun, evaluator: Evaluator, student: Any, wanted: Disturbances
) -> tuple[DisturbedEnv, int]:
    """And the steps in sequence that it took.

    The `student` does not play. It is there so that its own episodes reuse the program. No seed
    enters, so the runs of a sweep and a later stress test all meet the same strengths.
    """
    steps = 0

    def play(env: DisturbedEnv, players: Sequence[str], conditions: Conditions) -> list[Episodes]:
        nonlocal steps
        own = evaluator.disturbed_by(env).under(conditions, "calibration")
        count = len(conditions.table) * (conditions.starts or 1)
        # A pool's first member stands for it.
        games = tuple(own.games(Stream.CALIBRATION, {}, {x: count})[0] for x in players)
        answer = playing.play(runs, {0: (own.request(student, games), 0)})[0]
        steps += answer.sequential_steps
        return [answer.games[game] for game in games]

    return calibrated(play, DisturbedEnv(evaluator.env), wanted, evaluator.together), steps
