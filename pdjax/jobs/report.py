"""`result.report`: the measurements and the film that a page adds to a result."""

import contextlib
import dataclasses
import inspect
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pdjax.core.seeds import Stream
from pdjax.envs.base import Env
from pdjax.envs.disturbances.kinds import Disturbances
from pdjax.envs.mujoco_drawing import offscreen_opengl
from pdjax.errors import InputError, require_choice, require_flag
from pdjax.evaluation.action_match import ActionError
from pdjax.formats.files import PathLike, check_replaceable, replacing
from pdjax.jobs.disturbing import wanted_for
from pdjax.jobs.evaluate import POLICY, evaluator_for
from pdjax.jobs.stress import check_stress_episodes, measure_stress
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box
from pdjax.reports.results import DistillResult
from pdjax.reports.stress_result import StressResult
from pdjax.runtime import playing
from pdjax.runtime.context import Runtime
from pdjax.runtime.progress import Progress

_FILMED_SECONDS, _MOST_FRAMES = 30, 1000


def check_report_path(path: PathLike) -> None:
    require_choice("report extension", Path(path).suffix.lower(), (".html", ".htm"))
    check_replaceable(path)


def call_text(job: Any, arguments: Mapping[str, Any], keywords: Mapping[str, Any]) -> str:
    """As Python. A name stands for any value that cannot be written out."""

    def text(name: str, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(text(f'{name}_{i}', x) for i, x in enumerate(value))}]"
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, Disturbances):
            return f"pdjax.{value!r}"
        return repr(value) if isinstance(value, str | int | float | None) else name

    given = [text(name, x) for name, x in arguments.items() if x is not None]
    usual = {name: x.default for name, x in inspect.signature(job).parameters.items()}
    changed = {k: x for k, x in keywords.items() if k not in usual or text(k, x) != repr(usual[k])}
    given += [f"{name}={text(name, x)}" for name, x in changed.items()]
    return f"pdjax.{job.__name__}({', '.join(given)})"


@dataclasses.dataclass(frozen=True)
class Reporter:
    """What a result keeps of its job."""

    teachers: tuple[Policy, ...]
    env: Env | None
    disturbances: tuple[Disturbances, ...]  # That were asked for, if any.
    seed: int
    command: str

    def __call__(
        self,
        result: DistillResult,
        path: PathLike,
        episodes: int,
        video: bool,
        command: str | None,
        progress: bool,
    ) -> None:
        from pdjax.reports.page import Findings, page  # matplotlib is slow to import.

        check_report_path(path)
        check_stress_episodes(episodes)
        require_flag("video", video)
        found: dict[str, Any] = {}
        if self.env is not None:
            with contextlib.closing(self.env.exact) as env, Progress(progress) as shown:
                found = self._measured(env, result.policy, episodes, shown) if self.teachers else {}
                if video:
                    shown.show("filming")
                    found |= self._filmed(env, result.policy, found.get("stress"))
        text = page(result, Findings(command or self.command, **found))
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8", errors="replace")

    def _measured(
        self, env: Env, student: Policy, episodes: int, progress: Progress
    ) -> dict[str, Any]:
        runtime, (wanted, *_) = Runtime(), self.disturbances or [wanted_for(True, env)]
        settings = wanted, episodes, self.seed, progress
        stress = measure_stress(runtime, env, student, self.teachers, *settings)
        evaluator = evaluator_for(env, self.teachers)
        games = evaluator.shadowed_games(Stream.REPORT, {}, POLICY, episodes)
        answer = playing.play(
            runtime.single_run(), {0: (evaluator.request(student, games), self.seed)}
        )
        errors = ActionError.of(answer[0].games[games[0]], env.action_space).by_action
        is_real = isinstance(env.action_space, Box)
        unit = "RMS error, in the action's units" if is_real else "share of choices that differ"
        return {"stress": stress, "errors": errors, "error_unit": unit}

    def _filmed(self, env: Env, student: Policy, stress: StressResult | None) -> dict[str, Any]:
        from pdjax.jobs.filming import film  # ffmpeg and Pillow are slow to import.

        players = dict(zip(["teacher"], self.teachers, strict=False)) | {"student": student}
        steps = max(min(int(_FILMED_SECONDS * env.frames_per_second), _MOST_FRAMES), 1)
        worst, caption = None, "One episode of the student's."
        if stress is not None:
            worst = stress.worst
            caption = f"The student was furthest behind its teacher in {worst}."
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "video.mp4")
            try:
                with offscreen_opengl():
                    film(players, env, out, self.seed, steps, worst)
            except InputError as error:  # The rest of the page is still worth having.
                return {"caption": f"There is no video. {error}"}
            return {"video": out.read_bytes(), "caption": caption}
