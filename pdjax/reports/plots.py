"""The pictures that results draw of themselves. They pass in themselves or their parts."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter
from scipy.ndimage import uniform_filter1d

from pdjax.envs.disturbances.kinds import KINDS
from pdjax.errors import require_choice
from pdjax.formats.authorship import MARK
from pdjax.formats.files import PathLike, check_replaceable, replacing


def check_plot_path(path: PathLike) -> str:
    """The picture format that the name asks for."""
    check_replaceable(path)
    extension = Path(path).suffix.lower().removeprefix(".")
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}
    require_choice("plot extension", extension, formats)
    return extension


def learning_curve(
    title: str,
    log: Sequence[Any],
    curve: Any,
    reported: Any = None,
    teacher: Any = None,
    path: PathLike | None = None,
) -> Figure:
    """Each stage's validation, and what every round earned and lost."""
    earns = bool(np.any(np.nan_to_num(curve.earned)))
    count = bool(log) + earns + 1
    figure = Figure(figsize=(0.6 + 3.6 * count, 3.4), layout="constrained")
    panels = figure.subplots(1, count, squeeze=False, sharex=True)[0]
    unit = "samples" if len(set(curve.samples)) > 1 else "updates"
    if log:
        _validation(panels[0], [getattr(stage, unit) for stage in log], log, reported, teacher)
    rounds = getattr(curve, unit)
    if earns:
        known = np.isfinite(curve.earned)
        # Episodes start together, so a round's reward swings with their phase.
        earned = curve.earned[known]
        smooth = uniform_filter1d(earned, max(len(earned) // 8, 3))
        panels[-2].plot(rounds[known], earned, color="C0", linewidth=1, alpha=0.3)
        panels[-2].plot(rounds[known], smooth, color="C0")
        panels[-2].set(ylabel=f"{curve.measure} while training")
    panels[-1].plot(rounds, curve.loss, linewidth=1)
    panels[-1].set(ylabel="training loss", yscale="log" if (curve.loss > 0).all() else "linear")
    for axes in panels:
        axes.set(xlabel=unit)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _finished(figure, title, path)


def _validation(
    axes: Any, steps: Sequence[int], log: Sequence[Any], reported: Any, teacher: Any
) -> None:
    played = log[-1].validation_episodes > 0
    validated = [stage.validation_return if played else stage.validation_error for stage in log]
    axes.plot(steps, validated, "o-", color="C0", label="validation")
    if played:
        chosen = [step for step, stage in zip(steps, log, strict=True) if stage.is_best][-1]
        axes.plot([chosen] * 2, reported.interval, "_-", color="C3", label="reported")
    if played and teacher is not None and len(teacher.returns):
        axes.axhline(teacher.mean, color="C2", label="teacher")
        axes.axhspan(*teacher.interval, color="C2", alpha=0.15)
    axes.set(ylabel="mean return" if played else "action error")
    axes.legend()


def stress_curves(result: Any, path: PathLike | None) -> Figure:
    """A band is the 95% interval of a mean."""
    kinds = [kind for kind in KINDS if any(row.kind == kind.name for row in result)]
    columns = min(len(kinds), 4)
    lines = -(-len(kinds) // columns)
    figure = Figure(figsize=(1.2 + 2.5 * columns, 0.6 + 2.4 * lines), layout="constrained")
    panels = figure.subplots(lines, columns, squeeze=False, sharey=True)
    for kind, axes in itertools.zip_longest(kinds, panels.flat):
        if kind is None:
            axes.remove()
            continue
        rows = {row.strength: row for row in result if row.kind == kind.name}
        rows = dict(sorted((rows | {kind.shown(0): result[0]}).items()))
        for player, color in (("teacher", "C2"), ("student", "C0")):
            own = [getattr(row, player) for row in rows.values()]
            axes.plot(list(rows), [x.mean for x in own], "o-", color=color, label=player)
            bounds = zip(*(x.interval for x in own), strict=True)
            axes.fill_between(list(rows), *bounds, color=color, alpha=0.15)
        axes.set(xlabel=f"{kind.name}, {kind.unit}")
        axes.locator_params("x", nbins=4)
    for axes in panels[:, 0]:
        axes.set(ylabel="mean return")
    panels[0, 0].legend()
    return _finished(figure, result.env, path)


def action_errors(errors: np.ndarray, unit: str) -> Figure:
    figure = Figure(figsize=(min(3.5 + 0.3 * len(errors), 11), 3), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(errors)), errors)
    axes.set(xlabel="action", ylabel=unit, xlim=(-1, len(errors)))
    axes.set_xticks(range(0, len(errors), -(-len(errors) // 24)))
    return figure


def size_curve(result: Any, path: PathLike | None) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for depth in sorted({len(trial.hidden) for trial in result.log}):
        trials = [trial for trial in result.log if len(trial.hidden) == depth]
        sizes, color = [trial.num_params for trial in trials], f"C{depth}"
        axes.vlines(sizes, *zip(*(trial.interval for trial in trials), strict=True), color=color)
        faces = [color if trial.passed else "white" for trial in trials]
        label = f"hidden layers: {depth}"
        axes.scatter(sizes, [t.kept for t in trials], c=faces, ec=color, label=label, zorder=2)
    axes.plot(result.student.num_params, result.kept, "k*", markersize=12, label="reported")
    axes.axhline(result.keep, color="grey", linestyle="--", label="mark")
    axes.set(xlabel="parameters", ylabel="share kept (filled: passed)", xscale="log")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return _finished(figure, result.env, path)


def shares_by_task(tasks: Mapping[str, Any], path: PathLike | None) -> Figure:
    figure = Figure(figsize=(6.4, 1.5 + 0.4 * len(tasks)), layout="constrained")
    axes, places = figure.subplots(), range(len(tasks))
    axes.hlines(places, *zip(*(task.kept_interval for task in tasks.values()), strict=True))
    axes.plot([task.kept for task in tasks.values()], places, "o")
    axes.set_yticks(places, list(tasks), parse_math=False)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _finished(figure, "Share kept", path)


def error_curves(title: str, errors: Mapping[str, np.ndarray], path: PathLike | None) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in errors.items():
        axes.plot(np.arange(len(curve)) + 1, curve, label=name)
    axes.set(xlabel="task", ylabel="mean squared error before training on it", yscale="log")
    axes.legend()
    return _finished(figure, title, path)


def lifetime_curves(
    title: str, episodes: np.ndarray, curves: Mapping[str, np.ndarray], path: PathLike | None
) -> Figure:
    """Each of `curves` is `[lifetimes, rounds]`. A band is two standard errors of the mean."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, returns in curves.items():
        mean, spread = returns.mean(0), 2 * returns.std(0, ddof=1) / len(returns) ** 0.5
        axes.plot(episodes, mean, label=name)
        axes.fill_between(episodes, mean - spread, mean + spread, alpha=0.15)
    axes.set(xlabel="episodes", ylabel="return without advice")
    axes.legend()
    return _finished(figure, title, path)


def sweep_figure(result: Any, captions: Sequence[str], path: PathLike | None) -> Figure:
    """`captions` name each run's setting."""
    summary, measure = result.summary, result.measure
    settings = {x: i for i, x in enumerate(dict.fromkeys(captions))}
    figure = Figure(
        figsize=(10, max(3.6, min(1.5 + 0.3 * len(settings), 40))), layout="constrained"
    )
    finals, curves = figure.subplots(1, 2)
    column = {"action_error": "validation_error"}.get(measure, "validation_return")
    for run, own, row in zip(result, captions, result.table, strict=True):
        if not row["diverged"]:
            color = f"C{(place := settings[own])}"
            finals.plot(row[measure], place, ".", color=color, alpha=0.5)
            points = [(stage.updates, getattr(stage, column)) for stage in run.log]
            curves.plot(*zip(*points, strict=True), ".-", color=color, alpha=0.4)
    for place, row in enumerate(summary):
        finals.plot([row["low"], row["iqm"], row["high"]], [place + 0.15] * 3, "k|-")
    finals.set_yticks(range(len(settings)), list(settings), parse_math=False)
    finals.set(
        xlabel=f"{measure}: each seed, and the interquartile mean", ylim=(-0.5, len(settings) - 0.4)
    )
    if measure == "kept":
        finals.xaxis.set_major_formatter(PercentFormatter(1))
    curves.set(xlabel="updates", ylabel=column.replace("_", " "))
    return _finished(figure, f"{len(result):,} runs", path)


def _finished(figure: Figure, title: str, path: PathLike | None) -> Figure:
    figure.suptitle(title, parse_math=False)
    if path is not None:
        extension = check_plot_path(path)
        with replacing(path) as scratch:
            figure.savefig(scratch, format=extension, dpi=150, **_marked(extension))
    return figure


def _marked(extension: str) -> dict[str, Any]:
    """Options that name pdjax in a file's metadata, so that it may be replaced."""
    if extension in ("eps", "pdf", "png", "ps", "svg"):
        return {"metadata": {"Creator": MARK}}
    by_pillow = {"comment": MARK, "description": MARK, "xmp": MARK.encode()}
    return {} if extension in ("raw", "rgba", "svgz") else {"pil_kwargs": by_pillow}
