"""What jobs return, as objects, as text and as JSON-ready data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pdjax.envs.disturbances.kinds import Disturbances
from pdjax.errors import InputError
from pdjax.evaluation.share_kept import Share
from pdjax.evaluation.statistics import NO_INTERVAL, Interval, mean_interval
from pdjax.formats.files import PathLike
from pdjax.formats.native.writing import file_bytes
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import ActionSpace, Box

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DIVERGED = "the loss diverged"  # A reason to stop.
DATASET = "a dataset"  # In place of a training engine.


def plain(value: Any) -> Any:
    """JSON has no NaN, so a figure that is undefined becomes None."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def share_text(kept: float, interval: Interval) -> str:
    if math.isnan(kept):
        return "undefined"
    return "{}% [{}%, {}%]".format(*(_number(100 * x, 1) for x in (kept, *interval)))


def _number(value: float, digits: int) -> str:
    """A plant that runs away can cost a number of thirty digits."""
    return f"{value:,.{digits}f}" if abs(value) < 1e9 else f"{value:.3g}"


def number_text(value: float) -> str:
    return _number(value, 1 if abs(value) >= 10 else 3)


def time_line(compile_seconds: float, run_seconds: float) -> str:
    return f"time     {compile_seconds:.1f} s compiling + {run_seconds:.1f} s running"


def note_lines(notes: Iterable[str]) -> list[str]:
    return [f"note     {note}" for note in notes]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    env: str
    engine: str
    compile_seconds: float
    run_seconds: float
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Every figure, ready for `json.dumps`."""
        return {
            name: value.to_dict() if isinstance(value, Report) else plain(value)
            for name, value in self._figures().items()
        }

    def _figures(self) -> dict[str, Any]:
        return dict(vars(self))

    def _lines(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        times = time_line(self.compile_seconds, self.run_seconds)
        task = f"task     {self.env}" + (f" on {self.engine}" if self.engine else "")
        return "\n".join([task, *self._lines(), times, *note_lines(self.notes)])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Evaluation(Report):
    """Undiscounted returns of whole episodes, with a 95% interval for their mean."""

    returns: np.ndarray
    lengths: np.ndarray
    mean: float
    num_params: int
    faulty_episodes: int  # Cut short by a NaN or infinity; they count as no better than random.
    unseen_failure: float  # A return that the interval allows for, if one is known.

    @classmethod
    def of(cls, returns: np.ndarray, lengths: np.ndarray, env: str, **known: Any) -> Self:
        """No `returns` stand for a policy that was not measured."""
        unknown = {
            "compile_seconds": 0.0,
            "run_seconds": 0.0,
            "num_params": 0,
            "faulty_episodes": 0,
            "unseen_failure": math.nan,
        }
        fields: dict[str, Any] = unknown | {"engine": "", "notes": ()} | known
        mean = float(returns.mean()) if len(returns) else math.nan
        return cls(env, returns=returns, lengths=lengths, mean=mean, **fields)

    @functools.cached_property
    def interval(self) -> Interval:
        """Found when it is first read, since a sweep's table needs none."""
        return mean_interval(self.returns, self.unseen_failure)

    def _figures(self) -> dict[str, Any]:
        figures = super()._figures() | {"interval": self.interval}
        return {name: x for name, x in figures.items() if name != "unseen_failure"}

    def line(self, label: str) -> str:
        size = f", {self.num_params:,} parameters" if self.num_params else ""
        if not len(self.returns):
            return f"{label:<8} not measured{size}"
        digits = 1 if abs(self.mean) >= 10 else 3
        mean, low, high = (_number(x, digits) for x in (self.mean, *self.interval))
        return f"{label:<8} {mean} [{low}, {high}]{size}"

    @property
    def mean_length(self) -> float:
        return float(self.lengths.mean()) if len(self.lengths) else math.nan

    def by_length(self) -> "Evaluation":
        """With its lengths for returns, to show where there is no reward."""
        return Evaluation.of(self.lengths, self.lengths, self.env, num_params=self.num_params)

    def heading(self, measure: str = "return") -> str:
        return f"{measure:<8} mean [95% interval] of {len(self.returns)} episodes"

    def _lines(self) -> list[str]:
        if len(self.returns) and not self.returns.any():
            heading = f"{self.heading('length')}, none of which earned any reward"
            return [heading, self.by_length().line("policy")]
        return [self.heading(), self.line("policy")]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(Report):
    """A student, its teacher and the uniform policy, from the same starts."""

    student: Evaluation
    teacher: Evaluation
    random: Evaluation
    kept: float  # (student - floor) / (teacher - floor). NaN is explained in `notes`.
    kept_interval: Interval
    floor: float  # The random return, unless that is too far below the teacher's to compare with.
    # The RMS, or the share of wrong choices: on held-out steps of a dataset; or where there is no
    # reward, on the student's own states.
    action_error: float
    error_text: str
    # The share of what the teacher earns under the same `disturbances`, each alone at its limit.
    kept_disturbed: float
    kept_disturbed_interval: Interval
    disturbances: Disturbances | None

    @staticmethod
    def of(
        players: tuple[Evaluation, Evaluation, Evaluation],
        share: Share,
        notes: tuple[str, ...],
        times: dict[str, Any],
    ) -> "Comparison":
        """Of the student, the teacher and the uniform policy."""
        student, teacher, random = players
        return Comparison(
            env=student.env,
            engine=student.engine,
            notes=notes,
            student=student,
            teacher=teacher,
            random=random,
            kept=share.kept,
            kept_interval=share.interval,
            floor=share.floor,
            action_error=math.nan,
            error_text="",
            kept_disturbed=math.nan,
            kept_disturbed_interval=NO_INTERVAL,
            disturbances=None,
            **times,
        )

    @property
    def lacks_reward(self) -> bool:
        players = self.student, self.teacher, self.random
        return len(self.student.returns) > 0 and not any(x.returns.any() for x in players)

    def with_action_error(self, error: float, space: ActionSpace, where: str) -> Self:
        size = f"{error:.3g} RMS" if isinstance(space, Box) else f"{error:.2%} of choices"
        return dataclasses.replace(self, action_error=error, error_text=f"{size} on {where}")

    def _figures(self) -> dict[str, Any]:
        figures = {name: x for name, x in super()._figures().items() if name != "error_text"}
        return figures | {"disturbances": self.disturbances and self.disturbances.to_dict()}

    def _lines(self) -> list[str]:
        errors = [f"error    {self.error_text}"] if self.error_text else []
        if not len(self.student.returns):
            size = f"student  {self.student.num_params:,} parameters"
            return ["return   not measured", size, *errors]
        lines = self.return_lines("teacher", "student")
        if self.disturbances is not None and not self.lacks_reward:
            kept = share_text(self.kept_disturbed, self.kept_disturbed_interval)
            lines += [f"         {kept} when disturbed", f"disturb  {self.disturbances}"]
        return [*lines, *errors]

    def return_lines(self, teacher: str, student: str) -> list[str]:
        """With those labels."""
        if self.lacks_reward:
            players = {teacher: self.teacher, student: self.student, "random": self.random}
            lines = (each.by_length().line(label) for label, each in players.items())
            return [self.student.heading("length"), *lines]
        raised = self.floor > self.random.mean + 1e-6 * abs(self.random.mean) + 1e-9
        return [
            self.student.heading(),
            *(self.teacher.line(teacher), self.student.line(student), self.random.line("random")),
            f"kept     {share_text(self.kept, self.kept_interval)}"
            + (f" of the lead over a floor of {self.floor:,.4g}" if raised else ""),
        ]


class Stage(NamedTuple):
    """One point of the learning curve. Counts and seconds run from the start of the job."""

    samples: int
    updates: int
    loss: float
    num_params: int
    validation_return: float
    validation_kept: float
    validation_episodes: int
    validation_error: float  # Of actions, where there is no return to go by.
    is_best: bool
    validation_seconds: float  # For this stage alone, with any compiling that it took.
    compile_seconds: float  # Up to the end of this stage's training.
    seconds: float
    validation_kept_disturbed: float = math.nan

    def __str__(self) -> str:
        shares = {"kept": self.validation_kept, "disturbed": self.validation_kept_disturbed}
        known = [
            f"{_number(100 * x, 1)}% {name}" for name, x in shares.items() if not math.isnan(x)
        ]
        kept = f" ({', '.join(known)})" if known else ""
        loss = "-" if math.isnan(self.loss) else f"{self.loss:.3g}"
        found = f"return {_number(self.validation_return, 1)}{kept}"
        if not self.validation_episodes:
            found = f"action error {self.validation_error:.3g}"
        return (
            f"{self.samples:>9,} samples  {self.num_params:,} parameters  loss {loss:<9} "
            f"validation {found}  {self.seconds:.1f} s"
        )


class Curve(NamedTuple):
    """An entry for every round of training."""

    samples: np.ndarray
    updates: np.ndarray
    loss: np.ndarray
    earned: np.ndarray  # While collecting, with any exploration or disturbance; or NaN.
    measure: str  # What that is: "return", or "reward per step".


class Diagnosis(NamedTuple):
    """Errors are mean squares in units of half the action range, or shares of wrong choices."""

    # "too small", "too little data", "drift", "inputs", "teachers disagree" or "unclear".
    cause: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"cause    {self.cause}: {self.evidence}. Try {self.fix}."


class Pruning(NamedTuple):
    """What pruning left. Weights do not include biases."""

    weights: int
    unpruned_weights: int
    teacher_params: int  # 0 if a dataset or a function taught.
    stored_bytes: int  # Of the file that `save` writes.

    @classmethod
    def of(cls, student: Policy, with_dead_units: Policy, teacher: Evaluation) -> Self:
        kept, whole = (
            [np.asarray(layer["kernel"]) for layer in policy.params.values()]
            for policy in (student, with_dead_units)
        )
        weights = int(sum(map(np.count_nonzero, kept)))
        return cls(weights, sum(map(np.size, whole)), teacher.num_params, len(file_bytes(student)))

    def __str__(self) -> str:
        shares = f"{self.weights / self.unpruned_weights:.1%} of the unpruned student's"
        if self.teacher_params:
            shares += f", {self.weights / self.teacher_params:.2%} of the teacher's parameters"
        return f"weights  {self.weights:,} kept: {shares}; {self.stored_bytes:,} bytes as saved"


class Plan(NamedTuple):
    """How a run used its device."""

    name: str  # "narrow" or "wide".
    num_envs: int
    # Environment steps that had to wait for one another, with validation and the report. An
    # accelerator's time follows this count, and a CPU's the samples.
    sequential_steps: int

    def __str__(self) -> str:
        return (
            f"plan     {self.name}, {self.num_envs:,} environment{'s' * (self.num_envs > 1)}; "
            f"{self.sequential_steps:,} steps in sequence"
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Training(Report):
    policy: Any  # The best one by validation return.
    state: Any  # The algorithm's state after the last round.
    log: tuple[Stage, ...]
    stop_reason: str
    training_engine: str
    plan: Plan
    curve: Curve

    def plot(self, path: PathLike | None = None) -> "Figure":
        """The learning curve, also written to `path` if there is one."""
        from pdjax.reports.plots import learning_curve

        return learning_curve(self.env, self.log, self.curve, *self._measured(), path)

    def _measured(self) -> tuple[Evaluation, Evaluation | None]:
        """The policy's reported returns, and any teacher's."""
        raise NotImplementedError

    def _figures(self) -> dict[str, Any]:
        left_out = "policy", "state", "curve", "_reporter"
        figures = {name: x for name, x in vars(self).items() if name not in left_out}
        return figures | {
            "log": [stage._asdict() for stage in self.log],
            "plan": self.plan._asdict(),
        }

    def _training_lines(self, method: str) -> list[str]:
        last = self.log[-1]
        training = (
            f"training {last.samples:,} samples on {self.training_engine}, {last.updates:,} "
            f"updates of {method}; {self.stop_reason}"
        )
        return [training] if self.training_engine == DATASET else [training, str(self.plan)]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DistillResult(Comparison, Training):
    loss: str
    pruning: Pruning | None
    diagnosis: Diagnosis | None
    _reporter: Callable[..., None] | None  # It holds the teachers and the task.

    def report(
        self,
        path: PathLike,
        *,
        episodes: int = 20,
        video: bool = True,
        command: str | None = None,
        progress: bool = True,
    ) -> None:
        """Write one HTML page that needs no other file. This runs a stress test first.

        Args:
            path: It ends in .html.
            episodes: For each policy in each row of the stress table.
            video: Whether to film the episode in which the student was furthest behind.
            command: What the page says repeats the run. By default, the call that was made.
            progress: Whether to show progress on standard error.
        """
        if self._reporter is None:
            raise InputError(
                "A copied result lacks its teacher and task. Report from the original."
            )
        self._reporter(self, path, episodes, video, command, progress)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reporter": None}  # A simulator cannot be pickled.

    def _figures(self) -> dict[str, Any]:
        parts = {"pruning": self.pruning, "diagnosis": self.diagnosis}
        return super()._figures() | {name: x and x._asdict() for name, x in parts.items()}

    def _measured(self) -> tuple[Evaluation, Evaluation | None]:
        return self.student, self.teacher

    def _lines(self) -> list[str]:
        lines = super()._lines()
        lines += map(str, filter(None, [self.pruning, self.diagnosis]))
        return [*lines, *self._training_lines(self.loss)]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TrainResult(Evaluation, Training):
    algorithm: str
    diverged: bool

    def _measured(self) -> tuple[Evaluation, Evaluation | None]:
        return self, None

    def _lines(self) -> list[str]:
        return [*super()._lines(), *self._training_lines(self.algorithm)]
