"""The share kept: (student - floor) / (teacher - floor), by mean return, and its interval.

The floor is the return of random actions, unless that is out of all proportion to the teacher's. On
an unstable plant they cost so much that, beside them, any student would seem to keep everything.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pdjax.evaluation.statistics import (
    NO_INTERVAL,
    TAIL,
    Interval,
    Resampled,
    beyond,
    standard_error,
    with_unseen,
)

_REACH = 10  # Times the size of the teacher's returns.
_ROUNDING = 1e-6  # Returns that are smaller count as zero.
_REACH_OF_ZERO, _SIZE_OF_ZERO = 1000, 10
_MOST_RUNS = 128  # That are resampled at once.


class Share(NamedTuple):
    """All NaN unless the teacher is clearly better than random actions."""

    kept: float = math.nan
    interval: Interval = NO_INTERVAL
    floor: float = math.nan
    failure: float = math.nan  # The return of an unseen episode in which a policy fails.


def lead_over(teacher: np.ndarray, random_mean: Any) -> float:
    """Of a teacher with these returns, over the floor."""
    return _lead(teacher, teacher.mean(), teacher.std(), random_mean).item()


def _lead(teacher: np.ndarray, mean: Any, std: Any, random: Any) -> np.ndarray:
    """`mean` and `std` are the teacher's, and may be resampled."""
    is_zero = np.median(np.abs(teacher), -1, keepdims=True) <= _ROUNDING
    # A teacher that usually earns exactly 0 says nothing of how large the task's costs are.
    reach = np.maximum(_REACH * np.maximum(np.abs(mean), std), is_zero * _REACH_OF_ZERO)
    # Beyond it, a share of a positive return is just that, unless its spread is larger.
    size = np.maximum(np.maximum(-mean, std), is_zero * _SIZE_OF_ZERO)
    return np.asarray(
        np.where(mean - random <= reach, mean - random, np.maximum(mean, _REACH * size))
    )


def lead_over_floor(teacher: np.ndarray, random: np.ndarray) -> tuple[float, bool]:
    """From paired returns; and whether it is clearly above zero."""
    lead = lead_over(teacher, random.mean())
    # One runaway episode would make any lead look like noise.
    bounded = np.minimum(teacher - random, _REACH * abs(lead))
    return lead, bool(lead > 0 and bounded.mean() > 2 * standard_error(bounded))


def shares_kept(returns: np.ndarray, unseen: float = 1) -> list[Share]:
    """From `[runs, 3, episodes]` returns of the student, the teacher and random actions.

    Episodes share their starts, so they are weighted jointly. The interval allows for so many
    `unseen` ones.
    """
    shares = []
    for first in range(0, len(returns), _MOST_RUNS):
        student, teacher, random = returns[first : first + _MOST_RUNS].astype(float).swapaxes(0, 1)
        means, weight = Resampled.of(np.stack([student, teacher, random, _deviations(teacher)]))
        extremes = *beyond(teacher - student), _bad(teacher - random)
        shares += _shares((student, teacher, random), means, extremes, unseen * weight)
    return shares


def share_kept(
    student: np.ndarray, teacher: np.ndarray, random: np.ndarray, unseen: float = 1
) -> Share:
    return shares_kept(np.array([[student, teacher, random]]), unseen)[0]


def share_of_recorded(student: np.ndarray, recorded: np.ndarray, random: np.ndarray) -> Share:
    """The same share, of a teacher whose `recorded` episodes had other starts."""
    if min(len(student), len(recorded), len(random)) < 2:
        return Share()
    student, recorded, random = (x.astype(float)[None] for x in (student, recorded, random))
    own, floors = Resampled.of(student), Resampled.of(random, seed=1)
    theirs = Resampled.of(np.stack([recorded, _deviations(recorded)]), seed=2)
    means = np.stack([own.means, theirs.means[0], floors.means, theirs.means[1]])
    (low, high), (lowest, highest) = beyond(student), beyond(recorded)
    # Weights are those of the student's episodes, and one of few recorded ones counts for more.
    more, usual = student.size / recorded.size, recorded.mean()
    lowest = np.minimum(lowest, usual - lead_over(recorded, random.mean()))
    extremes = (
        np.minimum(usual - high, more * (lowest - usual)),
        np.maximum(usual - low, more * (highest - usual)),
        _bad(usual - random),
    )
    return _shares((student, recorded, random), means, extremes, own.unseen)[0]


def _deviations(teacher: np.ndarray) -> np.ndarray:
    return np.square(teacher - teacher.mean(-1, keepdims=True))


def _bad(gaps: np.ndarray) -> np.ndarray:
    return np.asarray(np.quantile(gaps, 0.95, axis=-1, keepdims=True))


def _shares(
    returns: tuple[np.ndarray, ...],
    means: np.ndarray,
    extremes: tuple[np.ndarray, np.ndarray, np.ndarray],
    weight: np.ndarray,
) -> list[Share]:
    """`means` are resampled, of `returns` and the teacher's squared deviations.

    `extremes` are the least and the most by which the student may trail in an unseen episode; and
    how far random actions trail in a bad one, as either policy may if it fails.
    """
    student, teacher, random = (x.mean(-1, keepdims=True) for x in returns)
    lead = _lead(returns[1], teacher, returns[1].std(-1, keepdims=True), random)
    failure = np.where(lead < teacher - random, lead, np.maximum(extremes[2], lead))
    stds = np.sqrt(np.maximum(means[3] - np.square(means[1] - teacher), 0))
    leads = _lead(returns[1], means[1], stds, means[2])

    def end(unseen_gap: np.ndarray, quantile: float) -> np.ndarray:
        gaps = with_unseen(means[1] - means[0], unseen_gap, weight)
        return np.quantile(1 - gaps / np.maximum(leads, 1e-30), quantile, axis=-1)

    lows = end(np.maximum(extremes[1], failure), TAIL)
    highs = end(np.minimum(extremes[0], -lead), 1 - TAIL)
    kept = 1 - (teacher - student) / np.maximum(lead, 1e-30)
    clear = np.quantile(leads, TAIL, axis=-1) > 0
    rows = np.column_stack([kept, lows, highs, clear, teacher - lead, teacher - failure])
    return [Share(x, (a, b), *rest) if ok else Share() for x, a, b, ok, *rest in rows.tolist()]
