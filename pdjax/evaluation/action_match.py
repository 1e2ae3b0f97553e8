"""Judging a student where there is no reward: by its actions on its own states, and its lengths."""

from typing import NamedTuple, Self

import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.errors import InputError
from pdjax.evaluation.evaluator import MOST_EPISODES, RANDOM, TEACHER, Missing
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.validation import ValidationEpisodes
from pdjax.policy.spaces import ActionSpace, Box

# A student has matched within these: of the spread of the teacher's actions, or of its choices.
_REAL_TOLERANCE, _CHOICE_TOLERANCE = 0.05, 0.01
_LENGTH_TOLERANCE = 0.02  # Of the teacher's mean episode length.
_GAIN = 0.8  # A stage's error, as a share of the best before it. The stage was twice as long.


class ActionError(NamedTuple):
    size: float  # The root mean square error of real actions, or the share of choices that differ.
    is_negligible: bool
    by_action: np.ndarray  # The same, of each element.

    @classmethod
    def of(cls, shadowed: Episodes, space: ActionSpace) -> Self:
        """From the sums of `play_shadowed`."""
        means = shadowed.returns.sum(0, np.float64) / shadowed.lengths.sum()
        (error, square), (actions, errors) = means[:2], np.split(means[2:], 2)
        if not isinstance(space, Box):
            return cls(float(error), error <= _CHOICE_TOLERANCE, errors)
        variance = max(square - np.mean(actions**2), 0)
        return cls(float(np.sqrt(error)), error <= _REAL_TOLERANCE**2 * variance, np.sqrt(errors))


class Standing(NamedTuple):
    """A candidate's, against the teacher and the best one before it."""

    error: float
    matched: bool
    is_best: bool
    gained: bool


def lacks_reward(episodes: ValidationEpisodes) -> Missing | bool:
    """A teacher may earn a sparse reward only now and then, so it gets many episodes to."""
    if not episodes.looks_for_reward:
        return False
    evaluator = episodes.evaluator
    for count in (evaluator.batch, MOST_EPISODES) if evaluator.env.has_reward else ():
        if missing := episodes.missing({RANDOM: evaluator.batch, TEACHER: count}):
            return missing
        if not evaluator.earned_nothing(episodes.played):
            return False
    return True


def require_reward(episodes: ValidationEpisodes) -> Missing | None:
    if (found := lacks_reward(episodes)) is True:
        raise InputError(
            f"Neither the teacher nor random actions earn any reward on {episodes.evaluator.env}, "
            "so there is no share of the return to keep. Give the task a reward; or use distill "
            "with a few sizes, and compare the students' action errors and episode lengths."
        )
    return found or None


def standing(episodes: ValidationEpisodes, name: str, best: str | None) -> Missing | Standing:
    """Lengths decide before errors do. Longer need not be better, so they should be the same."""
    evaluator, count = episodes.evaluator, episodes.evaluator.batch
    if missing := episodes.missing({TEACHER: count}):
        return missing
    for player in filter(None, (name, best)):
        if games := evaluator.shadowed_games(episodes.stream, episodes.played, player, count):
            return Missing(evaluator, games)
    teachers = episodes.lengths(TEACHER, count)

    def measure(player: str) -> tuple[ActionError, float, float]:
        shadowed = episodes.played[evaluator.shadowed_key(player)]
        gaps = (shadowed.lengths[:count] - teachers) / teachers.mean()
        error = ActionError.of(shadowed, evaluator.env.action_space)
        return error, abs(float(gaps.mean())), max(2 * standard_error(gaps), _LENGTH_TOLERANCE)

    error, gap, noise = measure(name)
    matched = bool(error.is_negligible and gap <= noise)
    if best is None:
        return Standing(error.size, matched, is_best=True, gained=True)
    least, best_gap, best_noise = measure(best)
    if abs(gap - best_gap) > max(noise, best_noise):
        return Standing(error.size, matched, is_best=gap < best_gap, gained=gap < best_gap)
    return Standing(error.size, matched, error.size <= least.size, error.size < _GAIN * least.size)
