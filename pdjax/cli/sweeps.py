"""The command for many runs at once."""

import dataclasses
from pathlib import Path
from typing import Any

import pdjax
from pdjax.cli.base import LearningCommand, LongCommand, disturbances, json_object
from pdjax.cli.outputs import Output, check_outputs, check_targets, spare_name, writes
from pdjax.errors import InputError, require_count
from pdjax.runtime.interrupts import uninterrupted


@dataclasses.dataclass(kw_only=True)
class Sweep(LongCommand, LearningCommand):
    """Distil or train with many seeds and settings, as one batch."""

    teacher: tuple[str, ...] = ()
    """Any policy that distill takes. Several are swept over."""
    algorithm: str | None = None
    """In place of a teacher, a learner that train takes."""
    seeds: int = 8
    """How many seeds each setting gets, counting from --seed."""
    over: str = "{}"
    """The values of each option to vary, as JSON: '{"hidden": [[16], [32, 32]]}'."""
    hidden: tuple[int, ...] | None = None
    """The widths of the hidden layers, for every run."""
    options: str = "{}"
    """Any other options for every run, as a JSON object."""
    check_teacher: bool = True
    """Go on even if the teacher earns far less than its file records."""
    disturb: tuple[str, ...] | None = None
    """As distill takes it, for every run."""
    table: Path | None = None
    """Where to save a row for each run: .csv or .json."""
    plot: Path | None = None
    """Where to save the plot, such as sweep.png."""
    out: Path | None = None
    """A new or empty folder for the policies, which are numbered like the table's rows, from 0."""

    def run(self) -> Output:
        from pdjax.jobs.sweep import MOST_RUNS
        from pdjax.reports.sweep_result import check_table_path

        if bool(self.teacher) == (self.algorithm is not None):
            raise InputError("Give either --teacher or --algorithm.")
        require_count("--seeds", self.seeds, most=MOST_RUNS)
        over = json_object("--over", self.over, '{"learning_rate": [0.01, 0.03]}')
        options = json_object("--options", self.options, '{"num_envs": 64}')
        shared = {"hidden": self.hidden, "activation": self.activation}
        options |= {name: value for name, value in shared.items() if value is not None}
        options |= {} if self.check_teacher else {"check_teacher": False}
        options |= {} if self.disturb is None else {"disturb": disturbances(self.disturb)}
        if own := sorted(options.keys() & {"subject", "env", "seeds", "over", *self._running()}):
            raise InputError(f"{own[0]} has its own flag. Leave it out of --options.")
        if self.table is not None:
            check_table_path(self.table)
        check_outputs(None, self.plot, ())
        teachers = self._policies(self.teacher, [self.table, self.plot])
        env = self._env_for(teachers)
        subject: Any = self.algorithm or teachers[0]
        if len(teachers) > 1:
            subject, over = None, {"teacher": dict(zip(self.teacher, teachers, strict=True))} | over
        self._make_folder()
        seeds = range(self.seed, self.seed + self.seeds)
        try:
            result = pdjax.sweep(
                subject,
                env,
                seeds=seeds,
                over=over,
                **options,
                **self._running(),
            )
        except BaseException as error:
            finished = getattr(error, "results", None)
            if isinstance(finished, pdjax.SweepResult) and self.checkpoint is None:
                self._write(finished, spare_name)
            raise
        self._write(result, lambda path: path)
        return str(result), result.to_dict()

    def outputs(self) -> dict[str, Path | None]:
        return super().outputs() | {"table": self.table}

    def _make_folder(self) -> None:
        if self.out is not None and writes():
            folder = self.out.expanduser()
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise InputError(f"{self.out} is not an empty folder. Name a new one.")
            folder.mkdir(parents=True, exist_ok=True)
            check_targets([folder / "0.safetensors"], ())

    def _write(self, result: "pdjax.SweepResult", named: Any) -> None:
        if not writes():
            return
        with uninterrupted():
            for index, run in enumerate(result):
                if self.out is not None and run.policy is not None:
                    pdjax.save(run.policy, self.out / f"{index}.safetensors")
            if self.table is not None:
                result.save(named(self.table))
        if self.plot is not None:
            result.plot(named(self.plot))
