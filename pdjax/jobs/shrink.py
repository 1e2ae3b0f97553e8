"""`shrink`: find the smallest student that keeps a share of the return, and measure it once."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from pdjax.core.teacher import as_teacher
from pdjax.distillation.config import SupervisedConfig
from pdjax.distillation.gradual_pruning import gradual_pruning
from pdjax.distillation.objectives import choose_objective
from pdjax.errors import InputError, option, require_count, require_flag, require_positive
from pdjax.evaluation.evaluator import Evaluator
from pdjax.evaluation.robustness import ALLOWANCE
from pdjax.jobs.disturbing import Disturb, to_be_disturbed, with_calibration
from pdjax.jobs.evaluate import check_comparison_episodes
from pdjax.jobs.pairing import PolicyLike, paired
from pdjax.jobs.planning import planned
from pdjax.jobs.report import Reporter, call_text
from pdjax.jobs.shrink_job import ShrinkJob
from pdjax.jobs.size_search import Budget, SizeSearch
from pdjax.jobs.stage_results import curve_of, plan_of
from pdjax.policy.policy import Policy
from pdjax.policy.view import View
from pdjax.reports.measured import Measured, comparisons
from pdjax.reports.results import Pruning
from pdjax.reports.shrink_result import ShrinkResult, Trial
from pdjax.runtime.context import Runtime, long_job
from pdjax.runtime.job import RecipeFor
from pdjax.runtime.loop import Finished, run_job
from pdjax.runtime.progress import Progress

_TRIALS = SupervisedConfig(convolutions=(), weight_decay=0.01, first_stage_rounds=40)
_NARROW = {"steps_per_round": 32, "capacity": 65_536}
# Testing a student takes 100,000 such steps or more, and longest if it only just passes.
_COSTLY = {"steps_per_round": 64, "updates_per_round": 512, "capacity": 131_072}
_USUAL_SECONDS = 420
_UNUSED = ("convolutions", "max_samples", "memory", "network", "patience", "stochastic")


@long_job
def shrink(
    runtime: Runtime,
    teacher: PolicyLike | Sequence[PolicyLike],
    env: Any = None,
    *,
    keep: float = 0.95,
    max_params: int | None = None,
    max_seconds: float | None = None,
    disturb: Disturb = None,
    seed: int = 0,
    episodes: int = 100,
    check_teacher: bool = True,
    progress: bool = True,
    callback: Callable[[Trial, Policy], object] | None = None,
    **options: Any,
) -> ShrinkResult:
    """The smallest student found that keeps `keep`; or, with `met` false, the best one.

    Args:
        teacher: A policy or its path, or a list of them to pool on one task.
        env: Anything that `make_env` takes; by default the task that the teacher was trained on.
        keep: The share that the lower end of a student's validation interval must reach.
        max_params: Try no student that is larger.
        max_seconds: Start no trial that would take the job past this. By default the search
            ends by itself, or after about 7 minutes once some student has passed.
        disturb: As `distill` takes it. A student passes only if it also keeps `keep`, less five
            points, in disturbed episodes.
        seed: Decides the students' starts, their data and all episodes.
        episodes: How many fresh episodes the reported figures come from.
        check_teacher: Whether to refuse a teacher that earns far less than its file records.
        progress: Whether to show progress on standard error.
        callback: Called after each trial with its log entry and its student.
        **options: Fields of `SupervisedConfig`. `hidden` is then the only network to be pruned.
    """
    check_comparison_episodes(episodes)
    require_flag("check_teacher", check_teacher)
    require_positive(f"{option('keep')}, a share such as 0.95,", keep, most=10)
    if max_seconds is not None:
        require_positive("max_seconds", max_seconds)
    if unused := sorted(options.keys() & _UNUSED):
        raise InputError(f"shrink has no use for {option(unused[0])}. Leave it out.")
    given: dict[str, Any] = {"keep": keep, "max_params": max_params, "max_seconds": max_seconds}
    given |= {
        "seed": seed,
        "disturb": disturb,
        "episodes": episodes,
        "check_teacher": check_teacher,
    }
    command = call_text(shrink, {"teacher": teacher, "env": env}, given | options)
    teachers, env = paired(teacher, env)
    trained_in = to_be_disturbed(runtime, env, disturb)
    heads = [each.head for each in teachers]
    if options.get("loss") is None and all(head.kind == "gaussian" for head in heads):
        options["loss"] = "weighted_mse"
    recipe_for = RecipeFor(gradual_pruning, (as_teacher(teachers), trained_in))
    config = planned(
        runtime, _TRIALS, options, [env], recipe_for, _COSTLY if env.is_costly else _NARROW
    )
    only, outputs = config.hidden if "hidden" in options else None, env.action_space.size
    if max_params is not None:
        require_count("max_params", max_params, least=outputs + 1 + 2 * len(only or ()))
    loss, objective = choose_objective(heads, config)
    if objective.student == "gaussian":
        raise InputError(f"shrink makes deterministic students, and the loss {loss!r} does not.")

    view = View.of(env.observation_space, config.student_obs, config.history)
    inputs = view.space(env.observation_space).size * view.history
    budget = Budget(max_params or math.inf, max_seconds or _USUAL_SECONDS, max_seconds is None)
    search = SizeSearch(inputs, outputs, keep, budget, only)
    evaluator = Evaluator(env.exact, teachers, config.is_wide)
    job = ShrinkJob(recipe_for, config, search, (evaluator,), episodes, seed, check_teacher)
    with contextlib.closing(env), Progress(progress) as shown:
        job = with_calibration(runtime, job, disturb, shown)
        finished = run_job(runtime, job, shown, callback)
    reporter = Reporter(teachers, env, job.disturbances, seed, command)
    return _result(runtime, finished, loss, env.engine, reporter)


def _result(
    runtime: Runtime, finished: Finished, loss: str, engine: str, reporter: Reporter
) -> ShrinkResult:
    job, state, stop = finished
    selection, keep, chosen = state.selection, job.search.keep, job.search.choice(state.log)
    assert selection.best is not None
    student, trial = job.policy(selection, selection.best), state.log[chosen]
    played = Measured(job.evaluator, selection.best, student, state.report)
    (comparison,) = comparisons([played], runtime.compiler.clock().times)
    notes = [*comparison.notes, *dict.fromkeys(selection.rule.notes)]
    met = trial.passed and comparison.kept >= keep
    if not met:
        advice = f"Lower {option('keep')}, or raise any budget."
        if trial.passed:
            advice = "This one passed validation, but the reported episodes do not bear that out."
        elif trial.kept_disturbed < keep - ALLOWANCE:
            fix = option("disturb", False)
            advice = f"This one falls short when it is disturbed. With {fix}, that is not tested."
        elif trial.kept >= keep:
            advice = "This one may well do so, but returns vary too much to be sure."
        notes.append(f"No student was shown to keep {keep:.1%}. {advice}")
    return ShrinkResult(
        **vars(dataclasses.replace(comparison, notes=tuple(notes))),
        policy=student,
        state=state.learner,
        log=state.log,
        loss=loss,
        stop_reason=stop.reason,
        training_engine=engine,
        plan=plan_of(finished),
        pruning=Pruning.of(student, selection.candidates[selection.best], comparison.teacher),
        diagnosis=None,
        curve=curve_of(finished),
        _reporter=reporter,
        keep=keep,
        met=met,
        chosen=chosen,
    )
