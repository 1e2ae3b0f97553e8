"""Whether an agent needs VecNormalize's statistics, and which file holds its own.

The zip does not hold the statistics, and with none or another agent's it fails silently.
"""

import contextlib
import re
from pathlib import Path

import numpy as np

from pdjax.errors import InputError
from pdjax.formats.files import files_in, read_start
from pdjax.formats.sb3 import last_step
from pdjax.formats.sb3.archive import Agent, Parts, is_unpacked
from pdjax.formats.sb3.folder import Folder
from pdjax.formats.sb3.vec_normalize import USUAL_GAMMA, Statistics, advice

_VEC_NORMALIZE = re.compile(r"vec.?norm(ali[sz](ed?|er|ation))?", re.I)
_EMPTY_WORDS = {"env", "final", "obs", "statistics", "stats"}
# Differences between observations, relative to their size: from rounding; from statistics that
# have moved on a little; and from statistics of another time or agent.
_SAME, _CLOSE, _FAR = 1e-4, 0.1, 0.5


def own_statistics(agent: Agent, folder: Folder) -> Statistics | None:
    """None if the agent needs none."""
    wrapped = last_step.was_wrapped(agent)
    if wrapped is False or folder.normalizes is False:
        return None
    paths = [path for place in folder.places for path in statistics_in(place)]
    files, damage = _readable(paths)
    if proven := [file for file in files if _saved_with(agent, file)]:
        return proven[0]
    if damage:
        raise damage[0]
    certain = wrapped or folder.normalizes
    others = _agents_beside(agent) if files else []
    free = [file for file in files if not _is_anothers(file, agent, others)]
    fitting = [file for file in free if _could_be_own(file, agent, bool(certain))]
    paired = [file for file in fitting if _is_paired(file.path, agent)]
    of_run = [file for file in free if _is_of_run(file, agent, others)]
    named = paired or of_run or [file for file in fitting if _is_left_to(file, agent, others)]
    if len(named) == 1:
        return named[0]
    if len(free) > 1:
        names = ", ".join(str(file.path) for file in free)
        raise InputError(f"it is unclear which, if any, of {names} is its own. {advice()}")
    if free:
        raise InputError(f"it is unclear whether {free[0].path} belongs to it. {advice()}")
    if certain or (not folder.config and last_step.looks_normalized(agent)):
        found = "there is no vecnormalize.pkl beside it"
        if files:
            found = f"{files[0].path} belongs to another agent"
        raise InputError(
            f"it {'was' if certain else 'seems to have been'} trained with VecNormalize, and "
            f"{found}. {advice()}"
        )
    return None


def statistics_in(place: Path) -> list[Path]:
    """By their names, or by the class that their pickles start with."""
    return [
        file
        for file in files_in(place, ".pkl")
        if _VEC_NORMALIZE.search(file.name) or _starts_with_the_class(file)
    ]


def _starts_with_the_class(file: Path) -> bool:
    with contextlib.suppress(InputError, OSError):
        return b"VecNormalize" in read_start(file, 128)
    return False


def _readable(paths: list[Path]) -> tuple[list[Statistics], list[InputError]]:
    files, damage = [], []
    for path in paths:
        try:
            files.append(Statistics.read(path))
        except InputError as error:
            damage.append(error)
    return files, damage


def _agents_beside(agent: Agent) -> list[Agent]:
    """Those that may have been trained behind VecNormalize."""
    beside = agent.path.parent
    zips, others = set(files_in(beside, ".zip")), []
    for path in sorted(set(beside.iterdir()) - {agent.path}):
        with contextlib.suppress(Exception):  # What is no agent claims no statistics.
            if path in zips or is_unpacked(path):
                other = Agent.read(path, weights=False)
                if last_step.was_wrapped(other) is not False:
                    others.append(other)
    return others


def _saved_with(agent: Agent, file: Statistics) -> bool:
    """Whether the file gives exactly the observation that the agent saw last."""
    seen, raw = agent.last_observations()
    sources = [file.last_raw, raw] if agent.is_off_policy else [file.last_raw]
    # Anything explains zeros, and an episode may start with nothing else.
    telling = any(part.any() for part in _without_images(seen).values())
    return telling and any(_difference(file.normalized(x), seen) < _SAME for x in sources)


def _is_anothers(file: Statistics, agent: Agent, others: list[Agent]) -> bool:
    strangers = [other for other in others if not agent.is_of_run(other)]
    return any(_saved_with(other, file) for other in strangers) or (
        any(_is_paired(file.path, other) for other in strangers)
        and not _is_paired(file.path, agent)
    )


def _could_be_own(file: Statistics, agent: Agent, certain: bool) -> bool:
    """What was not saved with the agent must not contradict it."""
    seen, raw = agent.last_observations()
    if agent.is_off_policy and seen:
        return _difference(file.normalized(raw), seen) < (_FAR if certain else _CLOSE)
    # A finished run's own statistics give its last observation, unless they have seen more since.
    if file.count is None or file.is_frozen or not seen:
        return True
    return file.count > agent.finished_steps + 0.5


def _is_of_run(file: Statistics, agent: Agent, others: list[Agent]) -> bool:
    """A run's best model and checkpoints share its last statistics, unless they have their own."""
    same_run = [other for other in others if agent.is_of_run(other)]
    return "steps" not in _words(file.path) and any(_saved_with(x, file) for x in same_run)


def _is_left_to(file: Statistics, agent: Agent, others: list[Agent]) -> bool:
    """Whether its name fits this agent and no other run's."""
    rivals = [other for other in others if not agent.is_of_run(other)]
    if file.path.parent != agent.path.parent:  # In its own folder, or its settings' folder.
        rivals = []
    fits = _name_fits(file.path, agent.path) and _is_of_such_a_run(file, agent)
    return fits and not any(
        _name_fits(file.path, other.path) and _could_be_own(file, other, certain=True)
        for other in rivals
    )


def _is_of_such_a_run(file: Statistics, agent: Agent) -> bool:
    """Whether its discount and its count of observations suit the agent's run."""
    if agent.is_off_policy and agent.last_observations()[0]:  # That has been compared.
        return True
    if file.gamma not in (USUAL_GAMMA, agent.data.get("gamma", file.gamma)):
        return False
    taken, planned = agent.array("num_timesteps"), agent.array("_total_timesteps")
    if file.count is None or not taken:
        return True
    return bool(0.9 * taken <= file.count <= 1.1 * max(taken, planned))


def _name_fits(statistics: Path, model: Path) -> bool:
    """Whether the name of the statistics has no word that the model's lacks."""
    return set(_words(statistics)) - _EMPTY_WORDS <= set(_words(model))


def _is_paired(statistics: Path, agent: Agent) -> bool:
    """As NAME_100_steps.zip is with NAME_vecnormalize_100_steps.pkl."""
    return _words(statistics) == _words(agent.path)


def _words(path: Path) -> list[str]:
    name = path.name if path.is_dir() else path.stem
    return re.findall(r"[^\W_]+", _VEC_NORMALIZE.sub(" ", name).lower())


def _without_images(seen: Parts) -> Parts:
    """Those may have been turned since VecNormalize saw them."""
    return {key: x for key, x in seen.items() if x.dtype != np.uint8 or x.ndim != 4}


def _difference(expected: Parts, seen: Parts) -> float:
    """The largest, in the newest frame."""
    largest = []
    for key, part in _without_images(seen).items():
        if key not in expected:
            return np.inf
        newest = part[..., -expected[key].shape[-1] :].astype(float)
        if newest.shape != expected[key].shape:
            return np.inf
        largest.append(np.max(np.abs(expected[key] - newest) / (1 + np.abs(newest)), initial=0))
    return float(np.max(largest or [0.0]))
