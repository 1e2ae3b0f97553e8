"""Which start and which disturbance each numbered episode has."""

from typing import NamedTuple

import numpy as np

from pdjax.envs.disturbances.kinds import KINDS, PLAIN, Condition, Kind, alone


class Conditions(NamedTuple):
    """Episodes take those of the `table` in turn; or each is played from the same `starts`."""

    table: tuple[Condition, ...] = (PLAIN,)
    starts: int | None = None
    steps: int = 0  # After so many, an episode is cut. With 0 it is not.

    def start_numbers(self, numbers: np.ndarray) -> np.ndarray:
        return numbers % self.starts if self.starts else numbers

    def given(self, numbers: np.ndarray) -> np.ndarray:
        """As `DisturbedEnv.under` takes them."""
        table = np.array([(*condition, self.steps) for condition in self.table], np.float32)
        return np.asarray(table[numbers // (self.starts or 1) % len(table)])


UNDISTURBED = Conditions()


def extremes(limits: np.ndarray) -> list[tuple[Kind, float]]:
    """Each kind at its greatest strength; and a factor at its least, too."""
    ends = zip(KINDS, limits.T.tolist(), strict=True)
    return [(kind, x) for kind, both in ends for x in dict.fromkeys(both) if x]


def at_limits(limits: np.ndarray) -> Conditions:
    return Conditions(tuple(alone(*each) for each in extremes(limits)))
