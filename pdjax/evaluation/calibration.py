"""Finding the strength of each disturbance at which a teacher starts to fail.

It bisects each kind's strengths with a few short episodes, all kinds at once. A rough answer is
enough, as it only sets the range that a student trains in and is compared with its teacher in.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.envs.disturbances.kinds import KINDS, PLAIN, Disturbances, Kind, alone
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.evaluation.conditions import Conditions
from pdjax.evaluation.evaluator import RANDOM, TEACHER
from pdjax.evaluation.share_kept import lead_over_floor

EPISODE_STEPS = 256  # Unless the teacher shows no lead in so few.
_STARTS, _CHEAP_STARTS = 4, 12
# A teacher starts to fail when it loses this share of its lead. If it can fall, that is the better
# sign: a robot that is pushed misses its commanded speed long before it is in any danger.
_LOSS, _LOSS_IF_IT_CAN_FALL = 0.1, 0.8
# Given a task, players and conditions: each player's episodes, condition by condition.
Play = Callable[[DisturbedEnv, Sequence[str], Conditions], Sequence[Episodes]]


class _Baseline(NamedTuple):
    """The teacher's plain episodes, one from each start."""

    returns: np.ndarray
    lead: float | None  # If it has a clear one.
    falls: int | None  # If it outlasts random actions.
    steps: int  # An episode that is shorter ended early.

    @classmethod
    def of(cls, teacher: Episodes, random: Episodes, steps: int) -> Self | None:
        """None if nothing would show that it fails."""
        own, floor = (np.asarray(x.returns, np.float64) for x in (teacher, random))
        is_finite = np.isfinite(own + floor).all()
        lead, is_clear = lead_over_floor(own, floor) if is_finite else (0, False)
        falls, random_falls = (int((x.lengths < steps).sum()) for x in (teacher, random))
        can_fall = 2 * (random_falls - falls) >= len(own)
        found = cls(own, lead if is_clear else None, falls if can_fall else None, steps)
        return found if is_clear or can_fall else None

    def fails(self, played: Episodes) -> np.ndarray:
        """Under each condition. A teacher that is erratic anyway has to do worse."""
        returns, lengths = (x.reshape(-1, len(self.returns)) for x in played[:2])
        fails = np.zeros(len(returns), bool)
        if self.falls is not None:
            fails |= (lengths < self.steps).sum(1) > self.falls + bool(self.falls)
        if self.lead is not None:
            allowed = (_LOSS if self.falls is None else _LOSS_IF_IT_CAN_FALL) * self.lead
            luck = self.returns.std() / len(self.returns) ** 0.5
            fails |= self.returns.mean() - returns.mean(1, np.float64) > allowed + luck
        return fails


def calibrated(play: Play, env: DisturbedEnv, wanted: Disturbances, wide: bool) -> DisturbedEnv:
    """If it is `wide`, more episodes at once cost nothing, so every strength is tried at once."""
    kinds = [kind for kind in wanted.kinds if wanted.limits(kind) is None]
    starts = _STARTS if env.on_the_host or env.steps_are_slow or wide else _CHEAP_STARTS
    plain = Conditions((PLAIN,), starts, EPISODE_STEPS)
    teacher, random = play(env, (TEACHER, RANDOM), plain)
    env = DisturbedEnv(env.env, spread=_spread(teacher, env.sensors))
    baseline = _Baseline.of(teacher, random, min(EPISODE_STEPS, env.max_episode_steps))
    were_cut = env.max_episode_steps > EPISODE_STEPS and teacher.lengths.max() >= EPISODE_STEPS
    if kinds and baseline is None and were_cut:
        plain = plain._replace(steps=0)
        teacher, random = play(env, (TEACHER, RANDOM), plain)
        baseline = _Baseline.of(teacher, random, env.max_episode_steps)
    # Of each kind, the strengths that may still be the first to fail, or else the last.
    left = {kind: kind.strengths if baseline else kind.strengths[:1] for kind in kinds}
    while baseline and (tried := _next_tries(left, wide)):
        table = [alone(kind, x * sign) for kind, x in tried for sign in _signs(kind)]
        (played,) = play(env, [TEACHER], plain._replace(table=tuple(table)))
        fails = iter(baseline.fails(played))
        for kind, strength in tried:
            failed = [next(fails) for _ in _signs(kind)]
            kept = [x for x in left[kind] if (x <= strength) == any(failed)]
            left[kind] = tuple(kept) or left[kind]
    limits = [wanted.limits(x) or (-x.is_factor * left[x][0], left[x][0]) for x in KINDS]
    return DisturbedEnv(env.env, np.array(limits, np.float32).T, env.spread)


def _next_tries(left: dict[Kind, tuple[float, ...]], wide: bool) -> list[tuple[Kind, float]]:
    return [
        (kind, strength)
        for kind, each in left.items()
        if len(each) > 1
        for strength in (each[:-1] if wide else [each[(len(each) - 1) // 2]])
    ]


def _signs(kind: Kind) -> Sequence[int]:
    return (-1, 1) if kind.is_factor else (1,)


def _spread(teacher: Episodes, sensors: int) -> np.ndarray:
    """A steady input, such as a robot's tilt, does not have a sensor that is as much better."""
    stds = np.sqrt(np.square(np.nan_to_num(teacher.spread.astype(np.float64), posinf=0)).mean(0))
    if len(varying := np.flatnonzero(stds[:sensors])):
        stds[varying] = np.maximum(stds[varying], np.median(stds[varying]) / 2)
    return np.asarray(stds, np.float32)
