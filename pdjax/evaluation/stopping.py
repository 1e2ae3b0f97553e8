"""What every rule for choosing among a run's policies, and for stopping it, has in common.

A rule is a pure function of validation episodes. It asks for those that it lacks, and is asked
again once they have been played.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from pdjax.evaluation.evaluator import Missing
from pdjax.evaluation.validation import ValidationEpisodes


class Candidate(NamedTuple):
    """A stage's policy."""

    name: str
    policy: Any
    loss: float = math.nan
    exploring_return: float = math.nan  # The mean over the stage's training episodes.


class Verdict(NamedTuple):
    # The rule's next state, of plain values. Candidates that it names are kept.
    state: Any
    is_best: bool
    mean_return: float = math.nan
    kept: float = math.nan
    episodes: int = 0
    action_error: float = math.nan
    kept_disturbed: float = math.nan


class Stopper(Protocol):
    @property
    def initial_state(self) -> Any:
        """A named tuple that has `matched` and `stages_without_gain`."""

    def review(
        self, state: Any, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Missing | Verdict: ...
