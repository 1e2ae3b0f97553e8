"""`distill` for several tasks at once."""

import contextlib
from collections.abc import Mapping
from typing import Any

from pdjax.core.teacher import as_teacher
from pdjax.distillation.config import MultiTaskConfig
from pdjax.distillation.multi_task import multi_task_distillation
from pdjax.errors import InputError, require_count
from pdjax.evaluation.evaluator import Evaluator
from pdjax.evaluation.robustness import RobustStopper
from pdjax.evaluation.teacher_match import EveryTaskStopper
from pdjax.jobs import stage_results, stages
from pdjax.jobs.disturbing import Disturb, to_be_disturbed, with_calibration
from pdjax.jobs.evaluate import check_comparison_episodes
from pdjax.jobs.pairing import paired
from pdjax.jobs.planning import planned
from pdjax.reports.measured import comparisons
from pdjax.reports.multi_task_result import MultiTaskResult
from pdjax.runtime.context import Runtime
from pdjax.runtime.job import RecipeFor
from pdjax.runtime.loop import Callback, run_job
from pdjax.runtime.progress import Progress

_MOST_TASKS = 64


def distill_tasks(
    runtime: Runtime,
    teachers: Mapping[str, Any],
    envs: Any,
    base: MultiTaskConfig,
    options: Mapping[str, Any],
    disturb: Disturb,
    seed: int,
    episodes: int,
    check_teacher: bool,
    progress: Progress,
    callback: Callback | None,
) -> MultiTaskResult:
    check_comparison_episodes(episodes)
    pairs = {name: paired([teachers[name]], env) for name, env in _named(teachers, envs).items()}
    labellers = {name: as_teacher(policies) for name, (policies, _) in pairs.items()}
    built = {name: env for name, (_, env) in pairs.items()}
    trained_in = {name: to_be_disturbed(runtime, env, disturb) for name, env in built.items()}
    recipe_for = RecipeFor(multi_task_distillation, (labellers, trained_in))
    config = planned(runtime, base, options, list(built.values()), recipe_for)
    evaluators = tuple(
        Evaluator(env.exact, policies, config.is_wide, config.is_wide, index, name)
        for index, (name, (policies, env)) in enumerate(pairs.items())
    )
    stopper = EveryTaskStopper(len(evaluators), RobustStopper())
    job = stages.StagedJob(
        recipe_for,
        config,
        evaluators,
        stopper,
        stages.fixed_stages,
        episodes,
        seed,
        check_teacher=check_teacher,
    )
    with contextlib.ExitStack() as stack, progress:
        for env in built.values():
            stack.callback(env.close)
        job = with_calibration(runtime, job, disturb, progress)
        finished = run_job(runtime, job, progress, callback)
    reports = comparisons(stage_results.measured(finished), runtime.compiler.clock().times)
    return MultiTaskResult(
        policy=job.final_policy(finished.state),
        tasks=dict(zip(pairs, reports, strict=True)),
        state=finished.state.learner,
        log=finished.state.log,
        stop_reason=stage_results.stop_reason(finished, reports),
        plan=stage_results.plan_of(finished),
        notes=tuple(stage_results.run_notes(finished)),
    )


def _named(teachers: Mapping[str, Any], envs: Any) -> dict[str, Any]:
    """Each teacher's task; None for the one that it was trained on."""
    require_count("The number of tasks", len(teachers), most=_MOST_TASKS)
    if not all(isinstance(name, str) for name in teachers):
        raise InputError(f"Tasks are named by text, not as in {list(teachers)}.")
    if envs is None:
        return dict.fromkeys(teachers)
    if not isinstance(envs, Mapping) or envs.keys() != teachers.keys():
        found = f"are for {', '.join(map(str, envs))}" if isinstance(envs, Mapping) else "are not"
        raise InputError(
            f"The teachers are named {', '.join(teachers)}, but the environments {found}. "
            "Pass a dict of environments with the same names."
        )
    return {name: envs[name] for name in teachers}
