"""Stopping by return alone: at a target, or once it has stalled."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdjax.evaluation.evaluator import FEWEST_EPISODES, MOST_EPISODES, RANDOM, Missing
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.stopping import Candidate, Verdict
from pdjax.evaluation.validation import ValidationEpisodes

_NEGLIGIBLE = 0.02  # Of the best policy's lead over the floor.


class PlateauState(NamedTuple):
    matched: bool = False
    stages_without_gain: int = 0
    best: str | None = None
    last_gain: str | None = None
    best_exploring_return: float = -math.inf
    episode_steps: int = 0  # The mean length of the episodes last played.


@dataclasses.dataclass(frozen=True)
class PlateauStopper:
    """Compares policies on the same `count` episodes."""

    count: int
    target: float | None = None
    keeps_last: bool = False  # Whether a later policy is preferred, even if it earns less.
    initial_state = PlateauState()

    def review(
        self, state: PlateauState, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Missing | Verdict:
        (episodes,), name = tasks, candidate.name
        if missing := episodes.missing({RANDOM: self.count, name: self.count}):
            return missing
        if isinstance(found := _reaches(episodes, name, self.count, self.target), Missing):
            return found
        matched, last_played = found

        def returns(player: str | None) -> np.ndarray:
            unknown = np.full(self.count, np.nan)
            return unknown if player is None else episodes.returns(player, self.count)

        is_best = matched or not returns(name).mean() < returns(state.best).mean()
        best = name if is_best else state.best
        lead = episodes.lead(best or name, self.count)
        gains, negligible = returns(name) - returns(state.last_gain), _NEGLIGIBLE * abs(lead.size)
        gained = not gains.mean() <= max(2 * standard_error(gains), negligible)
        # The deterministic policy can sit still for long while the exploring one catches up.
        explored = candidate.exploring_return > state.best_exploring_return + 2 * negligible
        # A run that has learned nothing yet may still be searching for its first reward.
        searching = not lead.is_clear
        later = PlateauState(
            matched,
            0 if gained or explored or searching else state.stages_without_gain + 1,
            best,
            name if gained else state.last_gain,
            candidate.exploring_return if explored else state.best_exploring_return,
            int(episodes.lengths(name, last_played.stop)[last_played.start :].mean()),
        )
        mean = float(episodes.returns(name, last_played.stop).mean())
        return Verdict(later, is_best or self.keeps_last, mean, episodes=last_played.stop)


@dataclasses.dataclass(frozen=True)
class TargetStopper:
    """For rivals, whose returns say nothing of which round was best. The last is kept."""

    target: float | None
    initial_state = PlateauState()

    def review(
        self, state: PlateauState, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Missing | Verdict:
        (episodes,), name = tasks, candidate.name
        found = _reaches(episodes, name, episodes.evaluator.batch, self.target)
        if isinstance(found, Missing):
            return found
        matched, last_played = found
        mean = float(episodes.returns(name, last_played.stop).mean())
        return Verdict(PlateauState(matched), True, mean, episodes=last_played.stop)


def _reaches(
    episodes: ValidationEpisodes, name: str, count: int, target: float | None
) -> Missing | tuple[bool, range]:
    """By one standard error; and the episodes last played. More are while the mean is enough."""
    numbers = range(count)
    while not (missing := episodes.missing({name: numbers.stop})):
        returns = episodes.returns(name, numbers.stop)
        if target is None or not returns.mean() >= target:
            return False, numbers
        if len(returns) >= FEWEST_EPISODES and returns.mean() - standard_error(returns) >= target:
            return True, numbers
        if len(returns) >= MOST_EPISODES:
            return False, numbers
        numbers = range(numbers.stop, min(2 * numbers.stop, MOST_EPISODES))
    return missing
