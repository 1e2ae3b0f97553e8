"""What `sweep` returns: its runs, their table and their statistics."""

import csv
import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pdjax.errors import require_choice
from pdjax.evaluation.statistics import NO_INTERVAL, Interval, interquartile_mean
from pdjax.formats.files import PathLike, check_replaceable, replacing
from pdjax.reports.results import DIVERGED, DistillResult, TrainResult, plain, time_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class FailedRun(NamedTuple):
    """A run that ended before it had a policy."""

    stop_reason: str
    policy: None = None
    kept: float = math.nan
    kept_interval: Interval = NO_INTERVAL
    mean: float = math.nan
    log: tuple[()] = ()


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SweepResult(Sequence[Any]):
    """A sequence of the results of `distill` or `train`, without their `state`."""

    runs: tuple[Any, ...]
    settings: tuple[dict[str, Any], ...]  # Of each run: what was swept, and its seed.
    compile_seconds: float
    run_seconds: float

    def __getitem__(self, index: Any) -> Any:
        return self.runs[index]

    def __len__(self) -> int:
        return len(self.runs)

    @property
    def table(self) -> list[dict[str, Any]]:
        """A row for each run."""
        return [x | _figures(run) for x, run in zip(self.settings, self.runs, strict=True)]

    @property
    def measure(self) -> str:
        """The column that the summary is of: "kept", or else "return", or else "action_error"."""
        sound = [row for row in self.table if not row["diverged"]]
        if sound and all(
            row["return"] == 0 and math.isfinite(row["action_error"]) for row in sound
        ):
            return "action_error"  # There is no reward.
        known = (x for x in ("kept", "return") if all(math.isfinite(row[x]) for row in sound))
        return next(known, "action_error")

    @property
    def summary(self) -> list[dict[str, Any]]:
        """For each setting: the interquartile mean over its seeds, with a 95% interval.

        Runs that diverged are counted and left out.
        """
        rows = []
        for setting, (values, diverged) in self._by_setting().items():
            middle, (low, high) = interquartile_mean(np.array(values))
            counts = {"runs": len(values) + diverged, "diverged": diverged}
            rows.append(dict(setting) | counts | {"iqm": middle, "low": low, "high": high})
        return rows

    def to_dict(self) -> dict[str, Any]:
        """Every figure, ready for `json.dumps`."""
        figures = {name: getattr(self, name) for name in ("measure", "summary", "table")}
        seconds = {"compile_seconds": self.compile_seconds, "run_seconds": self.run_seconds}
        return dict(plain(figures | seconds))

    def save(self, path: PathLike, summary: bool = False) -> None:
        """Write `to_dict()` as .json; or the table, or else the `summary`, as .csv."""
        as_json = check_table_path(path) == ".json"
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            if as_json:
                json.dump(self.to_dict(), file, indent=1)
            else:
                rows = plain(self.summary if summary else self.table)
                lines = [rows[0].keys(), *(row.values() for row in rows)]
                quoted = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                quoted.writerows(map(_inert, line) for line in lines)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Each setting's runs and interval, and their learning curves."""
        from pdjax.reports.plots import sweep_figure

        return sweep_figure(self, [caption(setting_of(x)) for x in self.settings], path)

    def _by_setting(self) -> dict[Any, tuple[list[float], int]]:
        rows, measure = defaultdict[Any, list[dict[str, Any]]](list), self.measure
        for settings, row in zip(self.settings, self.table, strict=True):
            rows[setting_of(settings)].append(row)
        return {
            setting: ([x[measure] for x in xs if not x["diverged"]], sum(x["diverged"] for x in xs))
            for setting, xs in rows.items()
        }

    def __repr__(self) -> str:
        measure, lines = self.measure, []
        style = {"kept": ".1%", "return": ",.1f"}.get(measure, ".3g")
        names = [caption(setting) for setting in self._by_setting()]
        for name, row in zip(names, self.summary, strict=True):
            middle, low, high = (format(row[x], style) for x in ("iqm", "low", "high"))
            lost = f", {row['diverged']} diverged and left out" if row["diverged"] else ""
            seeds = f"{row['runs']} seeds{lost}"
            lines.append(f"{name:<{max(map(len, names))}}  {middle} [{low}, {high}]  {seeds}")
        heading = f"{measure}: interquartile mean [95% interval] over seeds"
        times = time_line(self.compile_seconds, self.run_seconds)
        return "\n".join([heading, *lines, times])


def setting_of(settings: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple(item for item in settings.items() if item[0] != "seed")


def caption(setting: tuple[tuple[str, Any], ...]) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting) or "all runs"


def check_table_path(path: PathLike) -> str:
    check_replaceable(path)
    require_choice("table extension", extension := Path(path).suffix.lower(), (".csv", ".json"))
    return extension


def _figures(run: DistillResult | TrainResult | FailedRun) -> dict[str, Any]:
    played = run.student if isinstance(run, DistillResult) else run
    low, high = getattr(run, "kept_interval", NO_INTERVAL)
    return {
        "kept": getattr(run, "kept", math.nan),
        "kept_low": low,
        "kept_high": high,
        "kept_disturbed": getattr(run, "kept_disturbed", math.nan),
        "return": played.mean,
        "action_error": getattr(run, "action_error", math.nan),
        "num_params": getattr(played, "num_params", 0),
        "samples": run.log[-1].samples if run.log else 0,
        "diverged": run.policy is None or run.stop_reason == DIVERGED,
        "stop_reason": run.stop_reason,
    }


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(cell, str) and (
        cell[:1] in _FORMULA_STARTS or cell.lstrip()[:1] in _FORMULA_STARTS
    )
    return f"'{cell}" if risky else cell
