"""Whether a student surely keeps a share of its teachers' return, on validation episodes."""

import math
from typing import NamedTuple

import numpy as np

from pdjax.evaluation.evaluator import MOST_EPISODES, RANDOM, TEACHER, Missing
from pdjax.evaluation.robustness import ALLOWANCE, disturbed_share
from pdjax.evaluation.statistics import Interval
from pdjax.evaluation.validation import ValidationEpisodes

_STEP_BUDGET = 400_000  # For one student. Short episodes are cheap, so more may be played.
_MOST = 400, 1600
_CONFIRMING_EPISODES = 300
_UNSEEN_FALLS = 3.7  # So many may hide behind any number of episodes that had none.


class ThresholdResult(NamedTuple):
    mean_return: float
    kept: float
    interval: Interval
    episodes: int
    passed: bool
    kept_disturbed: float = math.nan


class ThresholdTest(NamedTuple):
    """Asks for more episodes only while they could still change the answer."""

    keep: float

    def review(self, episodes: ValidationEpisodes, name: str) -> Missing | ThresholdResult:
        """A search allows for as rare a fall as a confirmation will, without playing as long."""
        keep, batch, confirming = self.keep, episodes.evaluator.batch, episodes.confirming
        count = max(batch, episodes.count(name))
        # Random play only sets the floor, so a hundred episodes of it can stand for more.
        wanted = {RANDOM: min(count, MOST_EPISODES), name: count, TEACHER: count}
        if missing := episodes.missing(wanted):
            return missing
        most = int(np.clip(_STEP_BUDGET / episodes.lengths(TEACHER, batch).mean(), *_MOST))
        fewest = MOST_EPISODES if episodes.can_fail(name) else min(2 * batch, MOST_EPISODES)
        longest = max(most, self._needed())
        if confirming:
            fewest, most = _CONFIRMING_EPISODES, longest

        kept, (low, high), *_ = episodes.share(name, count, 1 if confirming else count / longest)
        passed, hopeless = low >= keep and count >= fewest, high < keep
        if count >= MOST_EPISODES:
            # Noise falls with the root of the count, and the allowance for falls with the count.
            hopeless = (
                not kept - (kept - low) * (count / most) ** (1 if confirming else 0.5) >= keep
            )
        disturbed = math.nan
        # Few episodes rule most students out here, where hundreds may be needed to pass one.
        if episodes.evaluator.disturbs and kept >= keep:
            if isinstance(found := disturbed_share(episodes, name, keep), Missing):
                return found
            if (disturbed := found) < keep - ALLOWANCE:
                passed, hopeless = False, True
        if passed or hopeless or count >= most:
            mean = float(episodes.returns(name, count).mean())
            return ThresholdResult(mean, kept, (low, high), count, passed, disturbed)
        more = min(2 * count, fewest if count < fewest else most)
        missing = episodes.missing({name: more, RANDOM: min(more, MOST_EPISODES), TEACHER: more})
        assert missing is not None
        return missing

    def _needed(self) -> int:
        """Episodes with which unseen falls take only a quarter of what `keep` allows to be lost."""
        return int(4 * _UNSEEN_FALLS / max(1 - self.keep, 1e-3)) if self.keep < 1 else 0
