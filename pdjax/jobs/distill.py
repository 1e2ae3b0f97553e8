"""`distill`: train in stages, keep the best student, and measure it once."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, overload

from pdjax.core.dataset import Dataset
from pdjax.core.teacher import as_teacher
from pdjax.distillation.bayesian import bayesian_distillation
from pdjax.distillation.config import (
    VARIANTS,
    BPDConfig,
    GuidedConfig,
    MultiTaskConfig,
    SupervisedConfig,
)
from pdjax.distillation.guided import guided_distillation
from pdjax.distillation.objectives import choose_objective
from pdjax.distillation.offline import offline_distillation
from pdjax.distillation.supervised import supervised_distillation
from pdjax.errors import InputError, require_choice, require_flag
from pdjax.evaluation import held_out
from pdjax.evaluation.evaluator import Evaluator
from pdjax.evaluation.plateau import PlateauStopper
from pdjax.evaluation.robustness import RobustStopper
from pdjax.evaluation.stopping import Stopper
from pdjax.jobs import diagnosis, stage_results, stages
from pdjax.jobs.distill_tasks import distill_tasks
from pdjax.jobs.disturbing import Disturb, refuse_disturbances, to_be_disturbed, with_calibration
from pdjax.jobs.evaluate import check_comparison_episodes
from pdjax.jobs.pairing import PolicyLike
from pdjax.jobs.planning import narrow_defaults, planned
from pdjax.jobs.report import Reporter, call_text
from pdjax.jobs.sources import Sources
from pdjax.policy.heads import Head
from pdjax.policy.team import Team
from pdjax.reports.measured import comparisons
from pdjax.reports.multi_task_result import MultiTaskResult
from pdjax.reports.recorded import against_dataset
from pdjax.reports.results import DistillResult, Pruning
from pdjax.runtime.context import Runtime, long_job
from pdjax.runtime.job import RecipeFor
from pdjax.runtime.loop import Callback, Finished, run_job
from pdjax.runtime.progress import Progress

Method = SupervisedConfig | BPDConfig | GuidedConfig
METHODS: dict[str, Method] = {
    "supervised": SupervisedConfig(),
    "cloning": SupervisedConfig(actor="teacher"),
    "dagger": SupervisedConfig(actor="dagger"),
    "dart": SupervisedConfig(actor="dart"),
    "bpd": BPDConfig(),
    **{variant: GuidedConfig(variant=variant) for variant in VARIANTS},
}


@overload
def distill(
    teacher: Mapping[str, PolicyLike], env: Any = None, **options: Any
) -> MultiTaskResult: ...
@overload
def distill(
    teacher: PolicyLike | Sequence[PolicyLike] | Dataset, env: Any = None, **options: Any
) -> DistillResult: ...
@long_job
def distill(
    runtime: Runtime,
    teacher: PolicyLike | Sequence[PolicyLike] | Mapping[str, PolicyLike] | Dataset,
    env: Any = None,
    *,
    method: str | Method = "supervised",
    dataset: Any = None,
    disturb: Disturb = None,
    seed: int = 0,
    episodes: int = 100,
    check_teacher: bool = True,
    diagnose: bool = True,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> DistillResult | MultiTaskResult:
    """Distil a teacher until the student stops improving on validation.

    Args:
        teacher: A policy or its path, or a list of them to pool on one task. A dataset can stand
            in for it. A dict of policies, with a dict of environments, gives one student for all.
        env: Anything that `make_env` takes; by default the task that the teacher was trained on.
            A dataset needs none, but return is then not measured.
        method: "supervised", "cloning", "dagger", "dart", "bpd", "ppd", "kickstart" or another
            variant of `GuidedConfig`; or a config.
        dataset: Anything that `load_dataset` takes. The student learns from it alone, and the
            teacher is only what it is measured against.
        disturb: A `Disturbances` to train under beside plain episodes, or False for none. By
            default the supervised methods use all that the task can take, up to the strengths at
            which the teacher starts to fail.
        seed: Decides the student's start, its data and all episodes.
        episodes: How many fresh episodes the reported figures come from.
        check_teacher: Whether to refuse a teacher that earns far less than its file records.
        diagnose: Whether to look for the cause when a supervised student keeps under 90%.
        progress: Whether to show progress on standard error.
        callback: Called after each stage with its log entry and its student.
        **options: Fields of the method's config, such as `hidden=(32, 32)` or `loss="kl"`.
    """
    shown = Progress(progress)
    if isinstance(teacher, Mapping) and not isinstance(teacher, Team):
        if {"observations", "actions"} <= teacher.keys():
            raise InputError("A dict is of teachers by task. For steps, pass pdjax.Dataset(**it).")
        base = _multi_task_config(method, dataset)
        settings = disturb, seed, episodes, check_teacher
        return distill_tasks(runtime, teacher, env, base, options, *settings, shown, callback)
    sources = Sources.of(teacher, env, dataset)
    with contextlib.closing(sources.env) if sources.env else contextlib.nullcontext(), shown:
        options |= {"method": method, "episodes": episodes, "disturb": disturb}
        job = distill_job(runtime, sources, seed, check_teacher=check_teacher, **options)
        given = {"dataset": dataset, "seed": seed, "check_teacher": check_teacher} | options
        job = dataclasses.replace(job, call=({"teacher": teacher, "env": env}, given))
        job = with_calibration(runtime, job, disturb, shown)
        finished = run_job(runtime, job, shown, callback)
        (result,) = distill_results(runtime, [finished])
        live = isinstance(job.config, SupervisedConfig) and sources.parts is None
        diverged = finished.state.selection.training.diverged
        if diagnose and live and result.kept < diagnosis.SHORT and not diverged:
            shown.show("diagnosing")
            return diagnosis.diagnosed(runtime, result, sources.teachers, job, shown)
    return result


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillJob(stages.StagedJob):
    sources: Sources
    loss: str
    call: tuple[Mapping[str, Any], Mapping[str, Any]]  # The arguments and keywords that repeat it.


def distill_job(
    runtime: Runtime,
    sources: Sources,
    seed: int,
    /,
    *,
    method: str | Method = "supervised",
    disturb: Disturb = None,
    episodes: int = 100,
    check_teacher: bool = True,
    **options: Any,
) -> DistillJob:
    check_comparison_episodes(episodes)
    require_flag("check_teacher", check_teacher)
    (teachers, env, _, parts), base = sources, config_for(method)
    if parts is None and isinstance(base, SupervisedConfig):
        trained_in = to_be_disturbed(runtime, env, disturb)
    else:
        trained_in = env
        refuse_disturbances(disturb, "A dataset" if parts else "This method's episodes")
    recipe_for = _recipe_for(sources._replace(env=trained_in), base)
    envs = [env] if parts is None else []
    narrow = narrow_defaults(base, options, envs, teachers)
    config = planned(runtime, base, options, envs, recipe_for, narrow)
    supervised, pruning = isinstance(config, SupervisedConfig), isinstance(config, BPDConfig)
    matching = bool(teachers) and supervised
    evaluators: tuple[Evaluator, ...] = (
        ()
        if env is None
        else (
            Evaluator(
                env.exact, teachers, config.is_wide, reports_early=config.is_wide and matching
            ),
        )
    )
    stopper: Stopper
    schedule: stages.Schedule = stages.whole_schedule if pruning else stages.fixed_stages
    if isinstance(config, GuidedConfig):
        stopper, schedule = (
            stages.learners_stopper(evaluators[0], None),
            stages.GrowingStages(False),
        )
    elif matching:
        stopper = RobustStopper()
    elif evaluators and (env.has_reward or parts is None):
        # BPD's earlier students may earn more, but they have not been pruned yet.
        stopper = PlateauStopper(evaluators[0].batch, keeps_last=pruning)
    else:
        assert parts is not None
        stopper = held_out.HeldOutStopper(parts.validation, keeps_last=pruning)
    keywords = {"method": method, "episodes": episodes, "disturb": disturb} | options
    return DistillJob(
        *(recipe_for, config, evaluators, stopper, schedule, episodes, seed),
        recorded_samples=parts and len(parts.training),
        trims=pruning,
        check_teacher=check_teacher,
        sources=sources,
        loss=_loss_name(sources, config),
        call=({"teacher": sources, "env": env}, keywords | {"dataset": sources.dataset}),
    )


def distill_results(runtime: Runtime, runs: Sequence[Finished]) -> list[DistillResult]:
    times, results = runtime.compiler.clock().times, []
    played = [next(iter(stage_results.measured(run)), None) for run in runs]
    compared = iter(comparisons([x for x in played if x and x.evaluator.teachers], times))
    for run, own in zip(runs, played, strict=True):
        (teachers, env, dataset, parts), selection = run.job.sources, run.state.selection
        student = own.policy if own else run.job.final_policy(run.state)
        report = next(compared) if teachers else against_dataset(own, student, dataset, times)
        if parts:
            error = held_out.action_error(student, parts.report)
            report = report.with_action_error(error, student.action_space, "held-out steps")
        arguments, keywords = run.job.call
        command = call_text(distill, arguments, {**keywords, "seed": run.job.seed})
        padded = selection.candidates[str(selection.best)]
        result = DistillResult(
            **stage_results.run_fields(run, report),
            policy=student,
            loss=run.job.loss,
            pruning=Pruning.of(student, padded, report.teacher) if run.job.trims else None,
            diagnosis=None,
            _reporter=Reporter(teachers, env, run.job.disturbances, run.job.seed, command),
        )
        results.append(result)
    return results


def config_for(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    require_choice("method", method, METHODS)
    return METHODS[method]


def _multi_task_config(method: str | Method, dataset: Any) -> MultiTaskConfig:
    config = config_for(method)
    if dataset is not None or not isinstance(config, SupervisedConfig):
        raise InputError("Several tasks need live teachers and a supervised method.")
    if isinstance(method, str):
        return MultiTaskConfig(actor=config.actor)
    usual = MultiTaskConfig().as_dict()
    differing = {name: x for name, x in config.as_dict().items() if x != usual[name]}
    return MultiTaskConfig(**differing | config.given_fields())


def _recipe_for(sources: Sources, config: Method) -> RecipeFor:
    teacher, env, parts = as_teacher(sources.teachers), sources.env, sources.parts
    if isinstance(config, GuidedConfig):
        if parts is not None or len(sources.teachers) > 1:
            raise InputError(f"{config.variant} needs one live teacher.")
        return RecipeFor(guided_distillation, (teacher, env))
    if isinstance(config, BPDConfig):
        return RecipeFor(bayesian_distillation, (parts.training, None) if parts else (teacher, env))
    if parts is None:
        return RecipeFor(supervised_distillation, (teacher, env))
    return RecipeFor(offline_distillation, (parts.training,))


def _loss_name(sources: Sources, config: Method) -> str:
    if not isinstance(config, SupervisedConfig):
        return config.variant if isinstance(config, GuidedConfig) else config.name
    if sources.dataset is None:
        return choose_objective([teacher.head for teacher in sources.teachers], config)[0]
    if config.actor in ("dagger", "dart"):
        raise InputError(f"{config.actor} asks a live teacher, so it cannot learn from a dataset.")
    return choose_objective([Head(sources.dataset.action_space)], config)[0]
