"""`distill`: train in stages, keep the best student, and measure it once."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from pdjax.core.dataset import Dataset
from pdjax.core.pruning import without_dead_units
from pdjax.distillation.bayesian import bayesian_distillation
from pdjax.distillation.config import BPDConfig, SupervisedConfig
from pdjax.distillation.objectives import choose_objective
from pdjax.distillation.offline import offline_distillation
from pdjax.distillation.supervised import supervised_distillation
from pdjax.envs.base import Env
from pdjax.errors import InputError, TrainingError, require_choice
from pdjax.formats.datasets import load_dataset, names_dataset
from pdjax.jobs import held_out, judges
from pdjax.jobs.driver import Recipe
from pdjax.jobs.evaluate import check_comparison_episodes, measure_kept
from pdjax.jobs.memory import check_fits
from pdjax.jobs.pairing import PolicyLike, env_for, paired
from pdjax.jobs.progress import Progress
from pdjax.jobs.recorded import measure_against_dataset
from pdjax.jobs.results import DistillResult, Pruning
from pdjax.jobs.run import Callback, Run
from pdjax.jobs.stopwatch import Stopwatch
from pdjax.policy.heads import Head
from pdjax.policy.policy import Policy

Method = SupervisedConfig | BPDConfig
METHODS: dict[str, Method] = {
    "supervised": SupervisedConfig(),
    "cloning": SupervisedConfig(actor="teacher"),
    "dagger": SupervisedConfig(actor="dagger"),
    "dart": SupervisedConfig(actor="dart"),
    "bpd": BPDConfig(),
}
_FEWER_STEPS = {"steps_per_round": 32, "max_samples": 400_000}


def distill(
    teacher: PolicyLike | Sequence[PolicyLike] | Dataset,
    env: Any = None,
    *,
    method: str | Method = "supervised",
    dataset: Any = None,
    seed: int = 0,
    episodes: int = 100,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> DistillResult:
    """Distil a teacher until the student stops improving on validation.

    Args:
        teacher: A policy or its path, or a list of them to pool on one task. A dataset can stand
            in for it.
        env: Anything that `make_env` takes; by default the task that the teacher was trained on.
            A dataset needs none, but return is then not measured.
        method: "supervised", "cloning", "dagger", "dart" or "bpd"; or a `SupervisedConfig` or
            `BPDConfig`.
        dataset: Anything that `load_dataset` takes. The student learns from it alone, and the
            teacher is only what it is measured against.
        seed: Decides the student's start, its data and all episodes.
        episodes: How many fresh episodes the reported figures come from.
        progress: Whether to show progress on standard error.
        callback: Called after each stage with its log entry and its student.
        **options: Fields of the method's config, such as `hidden=(32, 32)` or `loss="kl"`.
    """
    stopwatch = Stopwatch()
    check_comparison_episodes(episodes)
    teachers, env, recorded = _sources(teacher, env, dataset)
    parts = None if recorded is None else held_out.split(recorded)
    config = config_for(method, env if parts is None else None).with_options(**options)
    recipe, loss = _recipe(teachers, env, parts and parts.training, config)

    with contextlib.closing(env) if env else contextlib.nullcontext(), Progress(progress) as shown:
        run = Run(recipe, env, config, seed, stopwatch, shown, callback, parts and len(parts[0]))
        if env is None:
            assert parts is not None
            judge: judges.Judge = held_out.ErrorJudge(parts.validation)
        elif teachers and isinstance(config, SupervisedConfig):
            judge = judges.against_teachers(run, teachers)
        else:
            judge = judges.by_return(run, teachers)
        stop_reason = _run_stages(run, judge, config)
        run.release()
        student = without_dead_units(run.best) if run.best.is_pruned else run.best
        if teachers:
            players = (student, *teachers)
            comparison = measure_kept(run.exact_env, players, episodes, seed, stopwatch, shown)
        else:
            assert recorded is not None
            exact = env and run.exact_env
            comparison = measure_against_dataset(
                exact, student, recorded, episodes, seed, stopwatch
            )
    return DistillResult(
        **vars(dataclasses.replace(comparison, notes=(*comparison.notes, *run.notes()))),
        policy=student,
        state=run.driver.state,
        log=tuple(run.log),
        loss=loss,
        stop_reason=stop_reason,
        training_engine="a dataset" if parts else env.engine,
        action_error=math.nan if parts is None else held_out.action_error(student, parts.report),
        pruning=Pruning.of(student, run.best, comparison.teacher) if student.is_pruned else None,
    )


def config_for(method: str | Method, env: Env | None = None) -> Method:
    """`env` is where the samples will come from."""
    if isinstance(method, Method):
        return method
    require_choice("method", method, METHODS)
    slow = env is not None and env.steps_are_slow and method != "bpd"
    return METHODS[method].with_options(**_FEWER_STEPS if slow else {})


def _sources(
    teacher: Any, env: Any, dataset: Any
) -> tuple[tuple[Policy, ...], Any, Dataset | None]:
    if names_dataset(teacher):
        if dataset is not None:
            raise InputError("There are two datasets. Pass one, and a policy as the teacher.")
        teachers: tuple[Policy, ...] = ()
        dataset, env = teacher, None if env is None else env_for((), env)
    else:
        teachers, env = paired(teacher, env)
    if dataset is None:
        return teachers, env, None
    return teachers, env, load_dataset(dataset).for_task(env) if env else load_dataset(dataset)


def _recipe(
    teachers: tuple[Policy, ...], env: Any, dataset: Dataset | None, config: Method
) -> tuple[Recipe, str]:
    """The algorithm and the name of its loss, once it is known that they can serve."""
    bind, source = jax.tree_util.Partial, teachers if dataset is None else jax.device_put(dataset)
    if isinstance(config, BPDConfig):
        recipe = bind(bayesian_distillation, source, env if dataset is None else None, config)
        recipe()
        if dataset is None:
            check_fits(config, env)
        return recipe, config.name
    if dataset is None:
        loss, _ = choose_objective([teacher.head for teacher in teachers], config)
        return bind(supervised_distillation, teachers, env, config), loss
    if config.actor in ("dagger", "dart"):
        raise InputError(f"{config.actor} asks a live teacher, so it cannot learn from a dataset.")
    loss, _ = choose_objective([Head(dataset.action_space)], config)
    return bind(offline_distillation, source, config), loss


def _run_stages(run: Run, judge: judges.Judge, config: Method) -> str:
    """Train until there is a reason to stop, and give it."""

    def latest(student: Policy) -> Any:
        """BPD's earlier students may earn more, but they have not been pruned yet."""
        return dataclasses.replace(judge(student), is_best=True)

    for rounds in config.stages():
        run.advance(rounds)
        if run.diverged and not run.log:
            raise TrainingError(
                "The loss became NaN or infinite before there was a student to keep. "
                "Lower learning_rate, or choose another loss."
            )
        if run.diverged:
            return "the loss diverged"
        verdict = run.validate(latest if isinstance(config, BPDConfig) else judge)
        if config.patience is not None:
            if verdict.matched:
                return "the student matched the teacher"
            if verdict.stages_without_gain >= config.patience:
                measure = "error" if math.isnan(verdict.mean_return) else "return"
                return f"validation {measure} stopped improving"
    return "the schedule ended" if isinstance(config, BPDConfig) else "max_samples was reached"
