"""A distillation as one HTML page that needs no other file. All text in it is escaped."""

import base64
import html
import io
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from pdjax.formats.authorship import MARK
from pdjax.reports.plots import action_errors, learning_curve
from pdjax.reports.results import DistillResult, number_text, share_text
from pdjax.reports.shrink_result import ShrinkResult
from pdjax.reports.stress_result import StressResult, StressRow

_GOOD = 0.95  # A share kept.
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: white;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.2rem; border-bottom: 1px solid #d0d7de }
img, video { max-width: 100%; margin-top: 1rem }
.scrolls { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .2rem .9rem; text-align: right; border-bottom: 1px solid #e6e9ed }
th:first-child, td:first-child { text-align: left }
.verdict { padding: .8rem 1rem; border-left: .4rem solid #1a7f37; background: #eef8f0 }
.short { border-color: #bc4c00; background: #fff1e5 }
pre { white-space: pre-wrap; background: #f6f8fa; padding: .8rem 1rem }
"""


class Findings(NamedTuple):
    """What a page shows beyond the result. Without a task or a teacher, there is less."""

    command: str
    stress: StressResult | None = None
    errors: np.ndarray | None = None  # Of each action.
    error_unit: str = ""
    video: bytes | None = None  # An MP4.
    caption: str = ""  # Of the video, or why there is none.


def page(result: DistillResult, found: Findings) -> str:
    title = f"A student for {result.env}"
    parts = [_tag("h1", title), _verdict(result, found.stress), *_returns(result)]
    if found.stress is not None:
        parts += _stress(found.stress)
    if found.caption:
        parts += [_tag("h2", "Video"), _tag("p", found.caption)]
    if found.video is not None:
        parts.append(f'<video controls loop muted src="{_url("video/mp4", found.video)}"></video>')
    if found.errors is not None:
        figure = action_errors(found.errors, found.error_unit)
        about = "How far the student's actions are from the teacher's, in its own plain episodes."
        parts += [_tag("h2", "Error for each action"), _tag("p", about), _picture(figure, about)]
    parts += [_tag("h2", "Training"), _picture(result.plot(), "The course of the run")]
    if isinstance(result, ShrinkResult):
        parts.append(_picture(learning_curve("Every round", (), result.curve), "Every round"))
    parts += [_tag("pre", str(result)), _tag("h2", "To repeat it"), _tag("pre", found.command)]
    head = [
        '<meta charset="utf-8">',
        f'<meta name="generator" content="{MARK}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        _tag("title", title),
        f"<style>{_STYLE}</style>",
    ]
    lines = ["<!doctype html>", '<html lang="en">', "<head>", *head, "</head>", "<body>", *parts]
    return "\n".join([*lines, "</body>", "</html>", ""])


def _verdict(result: DistillResult, stress: StressResult | None) -> str:
    sizes = f"The student has {result.student.num_params:,} parameters"
    if result.teacher.num_params:
        sizes += f", and its teacher {result.teacher.num_params:,}"
    said = [f"{sizes}.", "There is no share of the teacher's return to give."]
    if not math.isnan(result.kept):
        kept = share_text(result.kept, result.kept_interval)
        said[1] = f"It keeps {kept} of the teacher's return"
        disturbed = share_text(result.kept_disturbed, result.kept_disturbed_interval)
        said[1] += (
            "." if math.isnan(result.kept_disturbed) else f", and {disturbed} when disturbed."
        )
    weak = [row.label for row in (stress or [])[1:] if _is_weak(row)]
    if weak:
        said.append(f"It clearly keeps under {_GOOD:.0%} with {', '.join(weak)}.")
    elif rows := [row for row in (stress or [])[1:] if not math.isnan(row.kept)]:
        least = min(rows, key=lambda row: row.kept)
        share = share_text(least.kept, least.kept_interval)
        said.append(f"Its lowest share in the stress test is {share}, with {least.label}.")
    is_good = result.kept >= _GOOD and not result.kept_disturbed < _GOOD and not weak
    return _tag("p", " ".join(said), "verdict" if is_good else "verdict short")


def _is_weak(row: StressRow) -> bool:
    return bool(row.kept_interval[1] < _GOOD)


def _returns(result: DistillResult) -> list[str]:
    players = {
        "Teacher": result.teacher,
        "Student": result.student,
        "Random actions": result.random,
    }
    rows = [
        [
            name,
            number_text(x.mean),
            " to ".join(map(number_text, x.interval)),
            f"{x.mean_length:,.0f}",
            f"{len(x.returns):,}",
        ]
        for name, x in players.items()
        if len(x.returns)
    ]
    heading = ["Policy", "Mean return", "95% interval", "Mean length", "Episodes"]
    about = (
        "These episodes had no part in choosing the student. A share kept is 0% for random "
        "actions and 100% for the teacher, and its brackets hold a 95% interval."
    )
    measured = [_tag("p", about), _table([heading, *rows])] if rows else []
    return [_tag("h2", "Returns"), *measured, *(_tag("p", note) for note in result.notes)]


def _stress(stress: StressResult) -> list[str]:
    about = (
        f"Both policies played {len(stress[0].student.returns)} episodes under each disturbance, "
        "from the same starts. Each pair of figures is the student's, then the teacher's. The "
        "share kept is of what the teacher earns under that same disturbance."
    )
    table = _table(stress.cells(), [False, *map(_is_weak, stress)])
    picture = _picture(stress.plot(), "Returns against the strength of each disturbance")
    return [_tag("h2", "Under disturbances"), _tag("p", about), table, picture]


def _table(cells: Sequence[Sequence[str]], marked: Iterable[bool] = ()) -> str:
    marks, rows = iter(marked), []
    for index, row in enumerate(cells):
        start = '<tr class="short">' if next(marks, False) else "<tr>"
        rows.append(start + "".join(_tag("td" if index else "th", x) for x in row) + "</tr>")
    return '<div class="scrolls"><table>\n' + "\n".join(rows) + "\n</table></div>"


def _tag(name: str, text: str, style: str = "") -> str:
    start = f'{name} class="{style}"' if style else name
    return f"<{start}>{html.escape(text)}</{name}>"


def _picture(figure: Figure, description: str) -> str:
    figure.savefig(data := io.BytesIO(), format="png", dpi=110)
    return f'<img alt="{html.escape(description)}" src="{_url("image/png", data.getvalue())}">'


def _url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
