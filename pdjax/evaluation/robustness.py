"""Stopping and choosing by disturbed episodes as well as plain ones."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from pdjax.evaluation.evaluator import MOST_EPISODES, TEACHER, Missing
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.stopping import Candidate, Verdict
from pdjax.evaluation.teacher_match import (
    NEGLIGIBLE,
    STILL_FITTING,
    TOLERANCE,
    MatchState,
    TeacherMatchStopper,
)
from pdjax.evaluation.validation import ValidationEpisodes

ALLOWANCE = 0.05  # When disturbed, `shrink`'s students may keep so much less than `keep`.


class Gap(NamedTuple):
    """How far a candidate is ahead of another player in disturbed episodes."""

    size: float  # As a share of the teacher's lead in them.
    error: float


def disturbed_gap(episodes: ValidationEpisodes, name: str, other: str, count: int) -> Missing | Gap:
    disturbed = episodes.disturbed()
    missing = disturbed.missing({name: count, TEACHER: count}) or disturbed.missing({other: count})
    if missing:
        return missing
    gaps = disturbed.returns(name, count) - disturbed.returns(other, count)
    gaps /= disturbed.lead(TEACHER, count).unit
    return Gap(float(gaps.mean()), standard_error(gaps))


@dataclasses.dataclass(frozen=True)
class RobustStopper:
    """A teacher fails now and then at these strengths, so no affordable number of episodes proves
    a match. A student that matches in plain episodes goes on while it seems to trail in these."""

    initial_state = MatchState()

    def review(
        self, state: MatchState, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Missing | Verdict:
        (episodes,), name = tasks, candidate.name
        plain = TeacherMatchStopper().review(state, candidate, tasks)
        if isinstance(plain, Missing) or not episodes.evaluator.disturbs or math.isnan(plain.kept):
            return plain
        is_close, gained = plain.kept >= 1 - TOLERANCE, not plain.state.stages_without_gain
        if gained and not (is_close or plain.state.matched):  # It goes on in any case.
            return plain
        count = episodes.evaluator.disturbed_batch
        if isinstance(gap := disturbed_gap(episodes, name, TEACHER, count), Missing):
            return gap
        trails, is_best = gap.size + gap.error < -TOLERANCE, plain.is_best
        if state.best is not None:
            if isinstance(gain := disturbed_gap(episodes, name, state.best, count), Missing):
                return gain
            still_fitting = 0 < candidate.loss < STILL_FITTING * state.loss
            gained |= gain.size > max(gain.error, NEGLIGIBLE) or (trails and still_fitting)
            if abs(gain.size) > max(2 * gain.error, TOLERANCE) and is_close:
                # It is never chosen over one that is clearly more robust and had matched too.
                is_best = gain.size > 0 or (is_best and not _had_matched(episodes, state.best))
        later = MatchState(
            matched=plain.state.matched and not trails,
            stages_without_gain=0 if gained else state.stages_without_gain + 1,
            best=name if is_best else state.best,
            loss=candidate.loss,
        )
        return plain._replace(state=later, is_best=is_best, kept_disturbed=1 + gap.size)


def _had_matched(episodes: ValidationEpisodes, name: str) -> bool:
    count = episodes.count(name)
    gap = (episodes.returns(name, count) - episodes.returns(TEACHER, count)).mean()
    return bool(gap >= -TOLERANCE * episodes.lead(TEACHER, episodes.evaluator.batch).unit)


def disturbed_share(episodes: ValidationEpisodes, name: str, keep: float) -> Missing | float:
    """For `shrink`. It plays more episodes while the share is close to its mark."""
    for count in (episodes.evaluator.disturbed_batch, MOST_EPISODES):
        if isinstance(gap := disturbed_gap(episodes, name, TEACHER, count), Missing):
            return gap
        kept = 1 + gap.size
        if abs(kept - (keep - ALLOWANCE)) > gap.error or episodes.evaluator.env.is_costly:
            break
    return kept
