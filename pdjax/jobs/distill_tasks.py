"""`distill` for several tasks at once."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax

from pdjax.distillation.config import MultiTaskConfig
from pdjax.distillation.multi_task import multi_task_distillation
from pdjax.errors import InputError, require_count
from pdjax.formats.files import PathLike
from pdjax.jobs import judges
from pdjax.jobs.evaluate import measure_kept
from pdjax.jobs.executor import Executor
from pdjax.jobs.pairing import paired
from pdjax.jobs.progress import Progress
from pdjax.jobs.results import Comparison, Stage, plain
from pdjax.jobs.run import Callback, Run
from pdjax.jobs.statistics import Interval
from pdjax.policy.multi_task import MultiTaskPolicy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TASKS = 64


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MultiTaskResult:
    policy: MultiTaskPolicy
    tasks: dict[str, Comparison]
    state: Any
    log: tuple[Stage, ...]  # Samples are for each task, and returns are the worst task's.
    stop_reason: str
    notes: tuple[str, ...]

    @property
    def kept(self) -> dict[str, float]:
        return {name: task.kept for name, task in self.tasks.items()}

    @property
    def kept_interval(self) -> dict[str, Interval]:
        return {name: task.kept_interval for name, task in self.tasks.items()}

    def plot(self, path: PathLike | None = None) -> "Figure":
        """The share kept of each task, also written to `path` if there is one."""
        from pdjax.jobs.plots import shares_by_task

        return shares_by_task(self.tasks, path)

    def to_dict(self) -> dict[str, Any]:
        """Every figure, ready for `json.dumps`."""
        return {
            "tasks": {name: task.to_dict() for name, task in self.tasks.items()},
            "num_params": self.policy.num_params,
            "log": plain([stage._asdict() for stage in self.log]),
            "stop_reason": self.stop_reason,
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        last = self.log[-1]
        whole = (
            f"training {last.samples:,} samples of each task, {last.updates:,} updates of "
            f"{self.policy.num_params:,} parameters in all; {self.stop_reason}"
        )
        ending = "\n".join([whole, *(f"note     {note}" for note in self.notes)])
        return "\n\n".join([*(f"name     {k}\n{x}" for k, x in self.tasks.items()), ending])


def distill_tasks(
    teachers: Mapping[str, Any],
    envs: Any,
    config: MultiTaskConfig,
    seed: int,
    episodes: int,
    progress: Progress,
    callback: Callback | None,
    executor: Executor,
) -> MultiTaskResult:
    pairs = {name: paired([teachers[name]], env) for name, env in _named(teachers, envs).items()}
    policies, built = {k: x[0][0] for k, x in pairs.items()}, {k: x[1] for k, x in pairs.items()}
    recipe = jax.tree_util.Partial(multi_task_distillation, policies, built, config)
    recipe()  # Refuses what the method cannot do.
    with contextlib.ExitStack() as stack, progress:
        for env in built.values():
            stack.callback(env.close)
        courts = {name: judges.Court(env, seed, executor) for name, env in built.items()}
        each = {name: judges.against_teachers(courts[name], [policies[name]]) for name in built}
        run = Run(recipe, config, seed, executor, progress, callback, tasks=len(built))
        stop_reason = run.in_stages(config.stages(), judges.on_every_task(each))
        tasks = {}
        for name, court in courts.items():
            built[name].release(run.driver.state.tasks[name].rollout.env)
            players = run.best.for_task(name), policies[name]
            tasks[name] = measure_kept(court.env, players, episodes, seed, executor, progress)
    log, notes = tuple(run.log), tuple(run.notes())
    return MultiTaskResult(run.best, tasks, run.driver.state, log, stop_reason, notes)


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
