"""What `distill` returns for several tasks."""

import dataclasses
from typing import TYPE_CHECKING, Any

from pdjax.evaluation.statistics import Interval
from pdjax.formats.files import PathLike
from pdjax.policy.multi_task import MultiTaskPolicy
from pdjax.reports.results import Comparison, Plan, Stage, note_lines, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MultiTaskResult:
    policy: MultiTaskPolicy
    tasks: dict[str, Comparison]
    state: Any
    log: tuple[Stage, ...]  # Samples are for each task, and returns are the worst task's.
    stop_reason: str
    plan: Plan
    notes: tuple[str, ...]

    @property
    def kept(self) -> dict[str, float]:
        return {name: task.kept for name, task in self.tasks.items()}

    @property
    def kept_interval(self) -> dict[str, Interval]:
        return {name: task.kept_interval for name, task in self.tasks.items()}

    @property
    def kept_disturbed(self) -> dict[str, float]:
        return {name: task.kept_disturbed for name, task in self.tasks.items()}

    def plot(self, path: PathLike | None = None) -> "Figure":
        """The share kept of each task, also written to `path` if there is one."""
        from pdjax.reports.plots import shares_by_task

        return shares_by_task(self.tasks, path)

    def to_dict(self) -> dict[str, Any]:
        """Every figure, ready for `json.dumps`."""
        return {
            "tasks": {name: task.to_dict() for name, task in self.tasks.items()},
            "num_params": self.policy.num_params,
            "log": plain([stage._asdict() for stage in self.log]),
            "stop_reason": self.stop_reason,
            "plan": self.plan._asdict(),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        last = self.log[-1]
        whole = (
            f"training {last.samples:,} samples of each task, {last.updates:,} updates of "
            f"{self.policy.num_params:,} parameters in all; {self.stop_reason}"
        )
        ending = "\n".join([whole, str(self.plan), *note_lines(self.notes)])
        return "\n\n".join([*(f"name     {k}\n{x}" for k, x in self.tasks.items()), ending])
