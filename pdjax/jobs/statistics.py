"""Intervals for mean returns and for the share kept."""

import math
from collections.abc import Callable

import numpy as np

Interval = tuple[float, float]
NO_INTERVAL = (math.nan, math.nan)
_RESAMPLES = 4000


def _bootstrap(samples: tuple[np.ndarray, ...], statistic: Callable[..., np.ndarray]) -> Interval:
    """A 95% percentile interval. Episodes are resampled jointly, since they share starts."""
    from scipy import stats  # Slow to import, and not needed before the report.

    if len(samples[0]) < 2:
        return NO_INTERVAL
    low, high = stats.bootstrap(
        samples,
        statistic,
        paired=True,
        vectorized=True,
        n_resamples=_RESAMPLES,
        batch=max(1, 10**6 // len(samples[0])),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)


def mean_interval(returns: np.ndarray) -> Interval:
    return _bootstrap((returns,), np.mean)


def share_kept(
    student: np.ndarray, teacher: np.ndarray, random: np.ndarray
) -> tuple[float, Interval]:
    """(student - random) / (teacher - random); NaN unless the teacher is clearly above random."""
    gained, offered = student - random, teacher - random
    if not mean_interval(offered)[0] > 0:
        return math.nan, NO_INTERVAL

    def ratio(gained: np.ndarray, offered: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.asarray(gained.mean(axis) / np.maximum(offered.mean(axis), 1e-30))

    return float(ratio(gained, offered)), _bootstrap((gained, offered), ratio)
