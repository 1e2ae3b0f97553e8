"""The learning curve of a training job."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from pdjax.errors import require_choice
from pdjax.formats.files import PathLike, check_writable, replacing
from pdjax.jobs.results import Evaluation, Stage


def check_plot_path(path: PathLike) -> str:
    """The picture format that the name asks for."""
    check_writable(path)
    extension = Path(path).suffix.lower().removeprefix(".")
    formats = FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}
    require_choice("plot extension", extension, formats)
    return extension


def learning_curve(
    title: str,
    log: Sequence[Stage],
    reported: Evaluation,
    teacher: Evaluation | None,
    path: PathLike | None,
) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    returns, losses = figure.subplots(1, 2)
    samples = [stage.samples for stage in log]
    validated = [stage.validation_return for stage in log]
    returns.plot(samples, validated, "o-", color="C0", label="validation")
    chosen = [stage.samples for stage in log if stage.is_best][-1]
    returns.plot([chosen] * 2, reported.interval, "_-", color="C3", label="reported")
    if teacher is not None:
        returns.axhline(teacher.mean, color="C2", label="teacher")
        returns.axhspan(*teacher.interval, color="C2", alpha=0.15)
    returns.set(ylabel="mean return")
    returns.legend()
    losses.plot(samples, [stage.loss for stage in log], "o-")
    losses.set(ylabel="training loss")
    if all(stage.loss > 0 for stage in log):
        losses.set_yscale("log")
    for axes in (returns, losses):
        axes.set(xlabel="samples", xscale="log" if samples[0] else "linear")
    figure.suptitle(title, parse_math=False)
    if path is not None:
        extension = check_plot_path(path)
        with replacing(path) as scratch:
            figure.savefig(scratch, format=extension, dpi=150)
    return figure
