"""What `stress` returns."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pdjax.envs.disturbances.kinds import Condition, Disturbances, Kind
from pdjax.evaluation.evaluator import RANDOM, TEACHER
from pdjax.evaluation.share_kept import shares_kept
from pdjax.evaluation.statistics import Interval, mean_interval
from pdjax.formats.files import PathLike
from pdjax.reports.measured import Measured
from pdjax.reports.results import Report, number_text, share_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNDISTURBED = "none"
_WORST_SHARE = 1 / 20


class Outcomes(NamedTuple):
    """Of one policy's episodes in one row."""

    mean: float
    interval: Interval
    worst: float  # The mean return of the worst twentieth.
    ended_early: float  # The share that ended before the time limit, as by a fall.
    success: float  # The share whose last `info` said so; NaN if the task does not say.
    returns: np.ndarray

    @classmethod
    def of(
        cls, returns: np.ndarray, early: np.ndarray, success: np.ndarray, failure: float
    ) -> Self:
        worst = np.sort(returns)[: math.ceil(_WORST_SHARE * len(returns))].mean()
        rate = math.nan if np.isnan(success).all() else np.mean(success > 0)
        interval = mean_interval(returns, failure)
        return cls(
            float(returns.mean()), interval, float(worst), float(early.mean()), float(rate), returns
        )


class StressRow(NamedTuple):
    kind: str  # "none" for the plain task.
    strength: float  # As `Disturbances` takes it; for mass, friction and motor, the factor.
    label: str
    kept: float  # Of the teacher's lead in this row. NaN if it has none left.
    kept_interval: Interval
    student: Outcomes
    teacher: Outcomes

    def to_dict(self) -> dict[str, Any]:
        players = {"student": self.student._asdict(), "teacher": self.teacher._asdict()}
        return self._asdict() | players


class StressEpisode(NamedTuple):
    """One that `play` can film."""

    label: str
    student_return: float
    teacher_return: float
    seed: int
    start: int
    condition: Condition
    spread: tuple[float, ...]

    def __repr__(self) -> str:
        returns = (number_text(x) for x in (self.student_return, self.teacher_return))
        return "episode {} under {}: the student earned {}, the teacher {}".format(
            self.start, self.label, *returns
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class StressResult(Report, Sequence[StressRow]):
    """A sequence of rows. The first is the plain task's."""

    rows: tuple[StressRow, ...]
    disturbances: Disturbances  # The limits that were given or calibrated.
    worst: StressEpisode  # In which the student was furthest behind its teacher.

    @classmethod
    def of(
        cls, run: Measured, rows: Sequence[tuple[Kind, float]], seed: int, times: dict[str, Any]
    ) -> Self:
        """`run` has the plain episodes, and then those of each row."""
        evaluator, count = run.evaluator, len(rows) + 1
        assert evaluator.disturbs is not None
        names = [(UNDISTURBED, 0.0, "no disturbance")]
        names += [(kind.name, kind.shown(x), kind.text(x)) for kind, x in rows]
        student, teacher = (run.returns(x).reshape(count, -1) for x in (run.name, TEACHER))
        random = np.broadcast_to(run.returns(RANDOM), student.shape)
        shares = shares_kept(np.stack([student, teacher, random], 1))

        def outcomes(player: str, returns: np.ndarray, row: int) -> Outcomes:
            members = [run.played[key] for key in evaluator.members(player)]
            lengths, success = (
                np.array([getattr(x, name).reshape(count, -1)[row] for x in members])
                for name in ("lengths", "success")
            )
            early = lengths < evaluator.env.max_episode_steps
            return Outcomes.of(returns[row], early, success, shares[row].failure)

        found = tuple(
            StressRow(
                *name, *share[:2], outcomes(run.name, student, i), outcomes(TEACHER, teacher, i)
            )
            for i, (name, share) in enumerate(zip(names, shares, strict=True))
        )
        row, start = map(int, np.unravel_index((teacher - student).argmax(), student.shape))
        returns = float(student[row, start]), float(teacher[row, start])
        played = evaluator.conditions.table[row], tuple(evaluator.disturbs.spread.tolist())
        players = (
            run.evaluation(run.name, "student", times),
            run.evaluation(TEACHER, TEACHER, times),
        )
        return cls(
            env=str(evaluator.env),
            engine=evaluator.env.engine,
            notes=tuple(dict.fromkeys(note for each in players for note in each.notes)),
            rows=found,
            disturbances=evaluator.disturbs.disturbances,
            worst=StressEpisode(names[row][2], *returns, seed, start, *played),
            **times,
        )

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Both policies' returns against each strength, also written to `path` if there is one."""
        from pdjax.reports.plots import stress_curves

        return stress_curves(self, path)

    def cells(self) -> list[list[str]]:
        """The table as text, with its heading. Pairs are the student's, then the teacher's."""
        columns: dict[str, Any] = {
            "return": lambda x: number_text(x.mean),
            "worst 5%": lambda x: number_text(x.worst),
            "ended early": lambda x: f"{x.ended_early:.0%}",
        }
        if not all(math.isnan(x.success) for row in self for x in (row.student, row.teacher)):
            columns["success"] = lambda x: "-" if math.isnan(x.success) else f"{x.success:.0%}"
        body = [
            [row.label, share_text(row.kept, row.kept_interval)]
            + [f"{text(row.student)} / {text(row.teacher)}" for text in columns.values()]
            for row in self
        ]
        return [["disturbance", "kept [95% interval]", *columns], *body]

    def _figures(self) -> dict[str, Any]:
        worst = {k: x for k, x in self.worst._asdict().items() if k not in ("condition", "spread")}
        rows = [row.to_dict() for row in self]
        parts = {"rows": rows, "disturbances": self.disturbances.to_dict(), "worst": worst}
        return super()._figures() | parts

    def _lines(self) -> list[str]:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        count = len(self.rows[0].student.returns)
        return [
            f"stress   student / teacher, {count} episodes a row",
            *table,
            f"worst    {self.worst}",
        ]
