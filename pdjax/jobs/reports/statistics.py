"""Intervals for mean returns and for the share kept."""

import itertools
import math
from collections.abc import Callable

import numpy as np

Interval = tuple[float, float]
NO_INTERVAL = (math.nan, math.nan)
_RESAMPLES = 4000


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / len(values) ** 0.5)


def _bootstrap(
    samples: tuple[np.ndarray, ...], statistic: Callable[..., np.ndarray], paired: bool = True
) -> Interval:
    """A 95% percentile interval. Episodes that share their starts are resampled jointly."""
    if min(map(len, samples)) < 2:
        return NO_INTERVAL
    # As scipy.stats.bootstrap would give, whose import takes longer than a short job runs.
    rng, batch, found = np.random.default_rng(0), max(1, 10**6 // max(map(len, samples))), []
    sizes = [len(x) for x in samples[: 1 if paired else None]]
    for first in range(0, _RESAMPLES, batch):
        count = min(batch, _RESAMPLES - first)
        rows = [rng.integers(size, size=(count, size)) for size in sizes]
        found.append(statistic(*map(np.take, samples, itertools.cycle(rows)), axis=-1))
    low, high = np.quantile(np.concatenate(found), [0.025, 0.975])
    return float(low), float(high)


def mean_interval(returns: np.ndarray) -> Interval:
    return _bootstrap((returns,), np.mean)


def interquartile_mean(values: np.ndarray) -> tuple[float, Interval]:
    """The mean of the middle half (Agarwal et al., 2021), and its interval."""
    kept = slice(len(values) // 4, len(values) - len(values) // 4)

    def middle(values: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.asarray(np.sort(values, axis)[..., kept].mean(axis))

    return float(middle(values)) if len(values) else math.nan, _bootstrap((values,), middle)


def share_kept(
    student: np.ndarray, teacher: np.ndarray, random: np.ndarray
) -> tuple[float, Interval]:
    """(student - random) / (teacher - random); NaN unless the teacher is clearly above random."""
    gained, offered = student - random, teacher - random
    if not mean_interval(offered)[0] > 0:
        return math.nan, NO_INTERVAL
    return float(_ratio(gained, offered)), _bootstrap((gained, offered), _ratio)


def share_of_recorded(
    student: np.ndarray, recorded: np.ndarray, random: np.ndarray
) -> tuple[float, Interval]:
    """The same share, of a teacher whose `recorded` episodes had other starts."""

    def lead(recorded: np.ndarray, random: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.asarray(recorded.mean(axis) - random.mean(axis))

    def share(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        student, recorded, random = (x.mean(axis, keepdims=True) for x in samples)
        return _ratio(student - random, recorded - random, axis)

    if not _bootstrap((recorded, random), lead, paired=False)[0] > 0:
        return math.nan, NO_INTERVAL
    samples = student, recorded, random
    return float(share(*samples)), _bootstrap(samples, share, paired=False)


def _ratio(gained: np.ndarray, offered: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.asarray(gained.mean(axis) / np.maximum(offered.mean(axis), 1e-30))
