"""What an episode counts for, if a NaN or infinity cut it short.

On a task of costs, what it had earned would make breaking the simulator the best policy.
"""

from collections.abc import Sequence

import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.evaluation.share_kept import lead_over


def counted_returns(
    own: Episodes, random: Sequence[Episodes], teachers: Sequence[Episodes]
) -> np.ndarray:
    """A faulty episode earns at most the floor, which comes from episodes that had no fault."""
    returns = _earned(own)
    if not np.any(own.faulty):
        return returns
    if len(sound := _sound(random)):
        floor = sound.mean(0)
    else:
        floor = np.concatenate([_earned(each) for each in (own, *random, *teachers)]).min(0)
    if len(best := _sound(teachers)):
        floor = best.mean() - lead_over(best, floor)
    counted = returns.copy()
    counted[own.faulty] = np.minimum(returns[own.faulty], floor)
    return counted


def _earned(episodes: Episodes) -> np.ndarray:
    """A runaway plant's finite costs can add up to more than a float holds."""
    largest = np.finfo(episodes.returns.dtype).max
    return np.asarray(episodes.returns.clip(-largest, largest), np.float64)


def _sound(played: Sequence[Episodes]) -> np.ndarray:
    return np.concatenate([_earned(each)[~each.faulty] for each in played] or [np.empty(0)])
