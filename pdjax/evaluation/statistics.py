"""95% intervals for means, which allow for episodes that are too rare to have been played.

They come from the Bayesian bootstrap (Rubin, 1981), with one unseen episode added: a bad one for
the lower end and a good one for the upper. For returns of two values, such as falls, that is the
exact binomial interval (Gaffke, 2005). The usual bootstrap gives no width until a fall is seen.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

Interval = tuple[float, float]
NO_INTERVAL = (math.nan, math.nan)
TAIL = 0.025
_RESAMPLES, _BATCHES = 4000, 8
_MOST_BLOCKS = 2000  # More episodes are weighted in so many blocks.
# An unseen episode lies this many times as far from the mean as the furthest seen: heavy tails.
_BEYOND = 2.5
_FEW = 10  # Fewer values are too few to resample, so their interval is at least Student's.


def standard_error(values: np.ndarray) -> float:
    """A sweep calls this thousands of times, and scipy.stats.sem takes a hundred times as long."""
    centred, count = values - values.sum() / len(values), len(values)
    return math.sqrt(centred @ centred / (count * (count - 1)))


class Resampled(NamedTuple):
    """Means along the last axis of some values, under random weights that all rows share."""

    means: np.ndarray  # `[..., resamples]`
    unseen: np.ndarray  # `[resamples]`: the weight of one more episode, against 1 for all these.

    @classmethod
    def of(cls, values: np.ndarray, seed: int = 0) -> Self:
        count, rng = values.shape[-1], np.random.default_rng(seed)
        blocks = min(count, _MOST_BLOCKS)
        rows = np.vstack([values.reshape(-1, count), np.ones(count)])
        sums = np.pad(rows, ((0, 0), (0, -count % blocks))).reshape(len(rows), -1, blocks).sum(1)
        shape = blocks, _RESAMPLES // _BATCHES
        totals = np.hstack([sums @ rng.standard_exponential(shape) for _ in range(_BATCHES)])
        means = (totals[:-1] / totals[-1]).reshape(*values.shape[:-1], _RESAMPLES)
        return cls(means, rng.standard_exponential(_RESAMPLES) / totals[-1])


def with_unseen(means: np.ndarray, unseen: Any, weight: np.ndarray) -> np.ndarray:
    return np.asarray((means + weight * unseen) / (1 + weight))


def beyond(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A low and a high value that a heavy tail may still hold, along the last axis."""
    mean = values.mean(-1, keepdims=True)
    ends = values.min(-1, keepdims=True), values.max(-1, keepdims=True)
    low, high = (mean + _BEYOND * (end - mean) for end in ends)
    return low, high


def mean_interval(returns: np.ndarray, failure: float = math.nan) -> Interval:
    """An unseen episode may earn nothing, cost twice the mean, or earn `failure`."""
    if len(returns) < 2:
        return NO_INTERVAL
    returns = returns.astype(np.float64)
    (means, weight), (low, high), mean = Resampled.of(returns), beyond(returns), returns.mean()
    worst, best = np.nanmin([low.item(), mean - abs(mean), failure]), max(high.item(), 0)
    radius = _student(len(returns)) * standard_error(returns) if len(returns) < _FEW else 0
    return (
        float(min(np.quantile(with_unseen(means, worst, weight), TAIL), mean - radius)),
        float(max(np.quantile(with_unseen(means, best, weight), 1 - TAIL), mean + radius)),
    )


def interquartile_mean(values: np.ndarray) -> tuple[float, Interval]:
    """The mean of the middle half (Agarwal et al., 2021), and Yuen's (1974) interval for it.

    A bootstrap would be too narrow for the few seeds that a sweep has.
    """
    count, cut = len(values), len(values) // 4
    middle = np.sort(values)[cut : count - cut]
    if len(middle) < 2:
        return float(middle[0]) if count else math.nan, NO_INTERVAL
    squares = count * np.clip(values, middle[0], middle[-1]).var()
    radius = _student(len(middle)) * math.sqrt(squares / math.perm(len(middle), 2))
    return float(middle.mean()), (float(middle.mean() - radius), float(middle.mean() + radius))


def _student(count: int) -> float:
    """Standard errors to each end of the interval for a mean of so many normal values."""
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(count - 1, 1 - TAIL))
