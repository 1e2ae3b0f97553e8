"""All that a stopping rule can see. The reported episodes are kept apart."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pdjax.core.seeds import Stream
from pdjax.evaluation.evaluator import MOST_EPISODES, RANDOM, TEACHER, Evaluator, Missing, Played
from pdjax.evaluation.share_kept import Share, lead_over_floor, share_kept


class Lead(NamedTuple):
    """A player's, over the floor of the share kept."""

    size: float
    is_clear: bool
    unit: float  # To measure a gap in: its size, or if that means nothing, the returns' spread.


@dataclasses.dataclass(frozen=True)
class ValidationEpisodes:
    evaluator: Evaluator
    played: Played
    stream: Stream = Stream.VALIDATION
    looks_for_reward = True

    @property
    def confirming(self) -> bool:
        return self.stream == Stream.CONFIRMATION

    def for_confirmation(self) -> "ValidationEpisodes":
        """Other episodes, since the best of many on these is partly the luckiest."""
        apart = dataclasses.replace(self.evaluator, index=-1 - self.evaluator.index)
        return dataclasses.replace(self, evaluator=apart, stream=Stream.CONFIRMATION)

    def disturbed(self) -> "ValidationEpisodes":
        return dataclasses.replace(self, evaluator=self.evaluator.disturbed())

    def missing(self, wanted: Mapping[str, int]) -> Missing | None:
        """At most one of the players may be a candidate."""
        games = self.evaluator.games(self.stream, self.played, wanted)
        return Missing(self.evaluator, games) if games else None

    def count(self, player: str) -> int:
        played = self.played.get(self.evaluator.key(player))
        return 0 if played is None else len(played.lengths)

    def returns(self, player: str, count: int) -> np.ndarray:
        returns, side = self._returns(player)[:count], self.evaluator.side
        return returns if side is None else returns[:, side].mean(1)

    def _returns(self, player: str) -> np.ndarray:
        return self.evaluator.returns(self.played, player)

    def lengths(self, player: str, count: int) -> np.ndarray:
        """Of a pool, its first member's."""
        return np.asarray(self.played[next(iter(self.evaluator.members(player)))].lengths[:count])

    def lead(self, player: str, count: int) -> Lead:
        returns = self.returns(player, count)
        size, is_clear = lead_over_floor(returns, np.resize(self.returns(RANDOM, count), count))
        unit = size if is_clear else max(abs(size), float(returns.std()), 1e-12)
        return Lead(size, is_clear, unit)

    def share(self, name: str, count: int, unseen: float) -> Share:
        return share_kept(*self._paired(name, count), unseen)

    def _paired(self, name: str, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        random = np.resize(self.returns(RANDOM, min(count, MOST_EPISODES)), count)
        return self.returns(name, count), self.returns(TEACHER, count), random

    def can_fail(self, name: str) -> bool:
        """Whether episodes can end early, so that a few good ones do not rule out rare misses."""
        lengths = (self.lengths(each, MOST_EPISODES) for each in (name, TEACHER, RANDOM))
        return bool(min(each.min() for each in lengths) < self.evaluator.env.max_episode_steps)
