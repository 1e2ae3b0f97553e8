"""`sweep`: many runs of `distill` or `train`, with those of equal shape trained as one batch."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.core.seeds import require_seed
from pdjax.envs.base import Env
from pdjax.errors import InputError, Interrupted, attach_work, option, require_count
from pdjax.formats.datasets.files import load_dataset, names_dataset
from pdjax.jobs.distill import distill_job, distill_results
from pdjax.jobs.disturbing import with_calibration
from pdjax.jobs.pairing import as_players, as_policies, env_for, env_for_dataset
from pdjax.jobs.planning import round_bytes
from pdjax.jobs.sources import Sources
from pdjax.jobs.stages import StagedJob
from pdjax.jobs.train import train_job, train_results
from pdjax.reports.sweep_result import FailedRun, SweepResult
from pdjax.rl.learners import names_learner
from pdjax.runtime.context import Runtime, long_job
from pdjax.runtime.loop import Finished, Loop
from pdjax.runtime.progress import Progress

MOST_RUNS = 100_000
_NOT_SWEPT = ("callback", "diagnose", "seed")


@long_job
def sweep(
    runtime: Runtime,
    subject: Any,
    env: Any = None,
    *,
    seeds: Iterable[int] = range(8),
    over: Mapping[str, Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> SweepResult:
    """Distil or train once for each seed and each combination of settings.

    Args:
        subject: What `distill` takes as its teacher, or `train` as its algorithm. None if `over`
            lists the teachers.
        env: Anything that `make_env` takes; by default the task of the first teacher.
        seeds: Each setting is run with each. They vary fastest in the result.
        over: For each option to vary, or for "teacher", a list of its values or a dict of them by
            name, as in `{"learning_rate": [0.01, 0.03], "hidden": [(16,), (32, 32)]}`.
        progress: Whether to show progress on standard error.
        **options: For every run, as `distill` or `train` takes them.
    """
    axes = _axes(over or {}, seeds, options)
    labels = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    seed_values = list(axes.pop("seed").values())
    for seed in seed_values:
        require_seed(seed)
    env, settings = _settings(runtime, subject, env, axes, options)
    jobs = [dataclasses.replace(job, seed=seed) for job in settings for seed in seed_values]
    results_of = train_results if names_learner(subject) else distill_results

    def result(finished: Mapping[int, Finished]) -> SweepResult:
        done = sorted(finished)
        sound = [_without_learner(finished[run]) for run in done if not finished[run].stop.failed]
        found = iter(results_of(runtime, sound))
        stops = (finished[run].stop for run in done)
        runs = tuple(FailedRun(stop.reason) if stop.failed else next(found) for stop in stops)
        return SweepResult(runs, tuple(labels[x] for x in done), **runtime.compiler.clock().times)

    with contextlib.closing(env) if env else contextlib.nullcontext(), Progress(progress) as shown:
        loop = Loop(runtime, jobs, shown, swept=True)
        try:
            loop.run(max(round_bytes(job.config, job.envs) for job in settings))
        except KeyboardInterrupt as interrupt:
            raise Interrupted(None, result(loop.finished) if loop.finished else None) from interrupt
        except BaseException as error:
            attach_work(error, "results", result(loop.finished) if loop.finished else None)
            raise
    return result(loop.finished)


def _axes(
    over: Mapping[str, Any], seeds: Iterable[int], options: dict[str, Any]
) -> dict[str, dict[Any, Any]]:
    """The values of each setting, by their labels."""
    if not isinstance(over, Mapping):
        raise InputError('over must be a dict, as in {"learning_rate": [0.01, 0.03]}.')
    for name in (*over, *options):
        if name in _NOT_SWEPT or (name in over and name in options):
            fix = f"Pass {option('seeds')}." if name == "seed" else "Leave it out."
            raise InputError(f"A sweep takes no {name} for all its runs. {fix}")
    axes = {}
    for name, values in {**over, "seed": seeds}.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"The values of {name} must be listed, as in [{values!r}].")
        listed = list(itertools.islice(values, MOST_RUNS + 1))
        named = isinstance(values, Mapping)
        labels = [str(x) if named else _label(x, index) for index, x in enumerate(listed)]
        if not labels or len(set(labels)) < len(labels):
            raise InputError(f"The values of {name} must be distinct, and at least one.")
        axes[name] = dict(
            zip(labels, values.values() if isinstance(values, Mapping) else listed, strict=True)
        )
    require_count("The number of runs", math.prod(map(len, axes.values())), most=MOST_RUNS)
    return axes


def _label(value: Any, index: int) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = np.asarray(value).tolist()
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range) and all(np.isscalar(x) for x in value):
        return f"({', '.join(map(str, value))})"
    return f"#{index}"


def _settings(
    runtime: Runtime,
    subject: Any,
    env: Any,
    axes: dict[str, dict[Any, Any]],
    options: dict[str, Any],
) -> tuple[Env | None, list[StagedJob]]:
    """A job for each combination. Files are read and the task is built once, for all to share."""
    if (subject is None) != ("teacher" in axes):
        raise InputError('Pass a teacher or an algorithm; or None, with over={"teacher": [...]}.')
    values = {name: [value] for name, value in options.items()}
    values |= {name: list(each.values()) for name, each in axes.items()}
    if not names_learner(subject) and subject is not None:
        values["teacher"] = [subject]
    for name, read in (("init", _policy), ("dataset", load_dataset), ("teacher", _teacher)):
        if name in values:
            values[name] = [None if each is None else read(each) for each in values[name]]
    combinations = [dict(zip(values, x, strict=True)) for x in itertools.product(*values.values())]
    if names_learner(subject):
        env = env_for(list(filter(None, values.get("init", [])))[:1], env)
        return env, [train_job(runtime, subject, env, 0, **each) for each in combinations]
    first = values["teacher"][0]
    if not isinstance(first, Dataset):
        env = env_for(first, env)
    elif env is not None:
        env = env_for_dataset(first, env)
    sources: dict[tuple[int, int], Sources] = {}
    jobs: list[StagedJob] = []
    for each in combinations:
        teacher, dataset = each.pop("teacher"), each.pop("dataset", None)
        if (key := (id(teacher), id(dataset))) not in sources:
            sources[key] = Sources.of(teacher, env, dataset)
        job = distill_job(runtime, sources[key], 0, **each)
        jobs.append(
            with_calibration(runtime, job, each.get("disturb"), Progress(False), swept=True)
        )
    return env, jobs


def _policy(source: Any) -> Any:
    return as_policies([source])[0]


def _teacher(source: Any) -> Any:
    return load_dataset(source) if names_dataset(source) else as_players(source)


def _without_learner(run: Finished) -> Finished:
    return run._replace(state=run.state._replace(learner=None))
