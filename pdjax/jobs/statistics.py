"""Intervals for mean returns and for the share kept."""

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
    from scipy import stats  # Slow to import, and not needed before the report.

    if min(map(len, samples)) < 2:
        return NO_INTERVAL
    low, high = stats.bootstrap(
        samples,
        statistic,
        paired=paired,
        vectorized=True,
        n_resamples=_RESAMPLES,
        batch=max(1, 10**6 // max(map(len, samples))),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


def mean_interval(returns: np.ndarray) -> Interval:
    return _bootstrap((returns,), np.mean)


def interquartile_mean(values: np.ndarray) -> tuple[float, Interval]:
    """The mean of the middle half (Agarwal et al., 2021), and its interval."""
    from scipy import stats

    def middle(values: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.asarray(stats.trim_mean(values, 0.25, axis))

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
