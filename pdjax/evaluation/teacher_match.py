"""Stopping once a student matches its teacher, or no longer gains on it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdjax.evaluation.action_match import lacks_reward, standing
from pdjax.evaluation.evaluator import MOST_EPISODES, RANDOM, TEACHER, Missing
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.stopping import Candidate, Stopper, Verdict
from pdjax.evaluation.validation import ValidationEpisodes

# A student has matched when it surely trails the teacher by less than this. The first stage's
# is cheap to improve on, so unless disturbances showed it rare states, it must come twice as close.
TOLERANCE = 0.02
STILL_FITTING = 0.8  # The loss of one stage, as a share of the stage before.
NEGLIGIBLE = 0.005  # Of the teacher's lead over the floor.
_MOST_NOISE = 0.1  # Of the same. No larger gap is put down to luck.


class MatchState(NamedTuple):
    matched: bool = False
    stages_without_gain: int = 0
    best: str | None = None
    loss: float = math.inf


class TeacherMatchStopper:
    """Compares by paired episodes, and plays more of them only while the answer is unclear."""

    initial_state = MatchState()

    def review(
        self, state: MatchState, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Missing | Verdict:
        (episodes,), name, loss = tasks, candidate.name, candidate.loss
        evaluator, batch = episodes.evaluator, episodes.evaluator.batch
        is_open = evaluator.env.has_reward and not evaluator.earned_nothing(episodes.played)
        if is_open and (missing := episodes.missing({RANDOM: batch, TEACHER: batch, name: batch})):
            return missing
        if found := lacks_reward(episodes):
            return found if isinstance(found, Missing) else _by_actions(state, candidate, episodes)
        if missing := episodes.missing({name: batch}):
            return missing
        lead, leads_clearly, unit = episodes.lead(TEACHER, batch)

        def ahead_of(other: str, count: int) -> tuple[float, float]:
            differences = (episodes.returns(name, count) - episodes.returns(other, count)) / unit
            return float(differences.mean()), standard_error(differences)

        tolerance = TOLERANCE / 2 if state.best is None and not evaluator.disturbs else TOLERANCE
        for count in (*range(batch, MOST_EPISODES, batch), MOST_EPISODES):
            if missing := episodes.missing({name: count, TEACHER: count}):
                return missing
            gap, error = ahead_of(TEACHER, count)
            if evaluator.env.is_costly:
                matched = _seems_to_match(episodes, name, gap, error)
                break
            fewest_to_match = MOST_EPISODES if episodes.can_fail(name) else batch
            matched = gap - 2 * error >= -tolerance and count >= fewest_to_match
            might_match = gap - 2 * error * (count / MOST_EPISODES) ** 0.5 >= -tolerance
            known = error < NEGLIGIBLE or gap + 2 * error < -tolerance
            if matched or (known and not might_match):
                break
        is_best = gained = True
        if state.best is not None:
            if missing := episodes.missing({state.best: count}):
                return missing
            gain, gain_error = ahead_of(state.best, count)
            # Noise can hide a gain in return, so a student that trails gets credit for its loss.
            catching_up = gap + error < -TOLERANCE / 2 and 0 < loss < STILL_FITTING * state.loss
            gained = catching_up or gain > max(gain_error, NEGLIGIBLE)
            # A later student has seen more, so it loses its place only to clear evidence.
            is_best = gain >= -2 * gain_error
        stalled = 0 if gained else state.stages_without_gain + 1
        return Verdict(
            # If it matched and is not the best, the best is clearly better still.
            MatchState(matched, stalled, name if is_best else state.best, loss),
            is_best,
            mean_return=float(episodes.returns(name, count).mean()),
            kept=1 + gap * unit / lead if leads_clearly else np.nan,
            episodes=count,
        )


def _seems_to_match(episodes: ValidationEpisodes, name: str, gap: float, error: float) -> bool:
    """Whether one batch of episodes shows no gap, in return or in how many end early.

    It is for tasks on which making sure would take longer than all the training.
    """
    limit, count = episodes.evaluator.env.max_episode_steps, episodes.evaluator.batch
    own, teachers = (int((episodes.lengths(x, count) < limit).sum()) for x in (name, TEACHER))
    ends_as_often = own <= teachers + 1 + 2 * teachers**0.5
    return ends_as_often and gap + min(2 * error, _MOST_NOISE) >= -TOLERANCE


def _by_actions(
    state: MatchState, candidate: Candidate, episodes: ValidationEpisodes
) -> Missing | Verdict:
    if isinstance(found := standing(episodes, candidate.name, state.best), Missing):
        return found
    stalled = 0 if found.gained else state.stages_without_gain + 1
    best = candidate.name if found.is_best else state.best
    later = MatchState(found.matched, stalled, best, candidate.loss)
    return Verdict(later, found.is_best, action_error=found.error)


class EveryTaskState(NamedTuple):
    tasks: tuple[MatchState, ...]
    best_kept: float = -math.inf

    @property
    def matched(self) -> bool:
        return all(task.matched for task in self.tasks)

    @property
    def stages_without_gain(self) -> int:
        return min(task.stages_without_gain for task in self.tasks)


@dataclasses.dataclass(frozen=True)
class EveryTaskStopper:
    """A student of several tasks is as good as it is on its worst."""

    tasks: int
    each: Stopper = dataclasses.field(default_factory=TeacherMatchStopper)

    @property
    def initial_state(self) -> EveryTaskState:
        return EveryTaskState((MatchState(),) * self.tasks)

    def review(
        self, state: EveryTaskState, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Missing | Verdict:
        verdicts = []
        for own, episodes in zip(state.tasks, tasks, strict=True):
            verdict = self.each.review(own, candidate, [episodes])
            if isinstance(verdict, Missing):
                return verdict
            verdicts.append(verdict)
        worst = min(verdicts, key=lambda each: math.inf if math.isnan(each.kept) else each.kept)
        later = state._replace(tasks=tuple(each.state for each in verdicts))
        is_best = later.matched or all(x.is_best for x in verdicts) or worst.kept > state.best_kept
        later = later._replace(best_kept=worst.kept) if is_best else later
        return worst._replace(state=later, is_best=is_best)
