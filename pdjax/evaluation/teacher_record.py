"""Whether a teacher earns anything like the returns that its file records.

One that does not is being run wrongly, whatever the cause, and its student would be as poor.
"""

import numpy as np

from pdjax.envs.base import Env
from pdjax.errors import InputError, option
from pdjax.evaluation.evaluator import MOST_EPISODES, RANDOM, TEACHER, Missing
from pdjax.evaluation.share_kept import lead_over
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.validation import ValidationEpisodes
from pdjax.policy.policy import Policy

# Shares of the recorded lead over the floor. A later version of a simulator can cost two thirds.
_REFUSED, _NOTED = 0.25, 0.6
_FEWEST_STEPS = 100


def require_recorded_returns(episodes: ValidationEpisodes) -> Missing | None:
    """More episodes are played unless the first show that a teacher earns enough."""
    evaluator, env, batch = episodes.evaluator, episodes.evaluator.env, episodes.evaluator.batch
    for teacher, key in zip(evaluator.teachers, evaluator.members(TEACHER), strict=True):
        if not len(record := _record(teacher, env)):
            continue
        for count, errors in ((batch, -2), (MOST_EPISODES, 1)):
            if missing := episodes.missing({TEACHER: count, RANDOM: batch}):
                return missing
            earned = evaluator.member_returns(episodes.played, key)[:count]
            random = episodes.returns(RANDOM, batch)
            if not _is_short(record, earned, random, _REFUSED, errors):
                break
        else:
            advice = f"To go on with it as it is, pass {option('check_teacher', False)}."
            raise InputError(f"{shortfall(teacher, earned, random, env)} {advice}")
    return None


def may_fall_short(policy: Policy, earned: np.ndarray, env: Env) -> bool:
    """Whether it is worth playing random actions to find out."""
    record = _record(policy, env)
    return bool(len(record) and record.mean() - earned.mean() > (1 - _NOTED) * abs(record.mean()))


def shortfall(teacher: Policy, earned: np.ndarray, random: np.ndarray, env: Env) -> str | None:
    """What is wrong and its likely causes, if it earns much less than it did."""
    if not _is_short(record := _record(teacher, env), earned, random, _NOTED, errors=1):
        return None
    assert teacher.origin is not None
    file = teacher.origin.normalizer_file
    statistics = f"{file} holds another agent's statistics" if file else "it lacks its VecNormalize"
    return (
        f"The agent earns {earned.mean():,.4g} on {env}, but its file records "
        f"{record.mean():,.4g}; random actions earn {random.mean():,.4g}. The likely causes: "
        f"{statistics} (see {option('normalizer')}); the task, its arguments or its wrappers are "
        f"not those of its training (see {option('env')}); or it does well only when it samples."
    )


def _is_short(
    record: np.ndarray, earned: np.ndarray, random: np.ndarray, share: float, errors: int
) -> bool:
    """Of that share of the record, even with so many standard errors added."""
    if min(len(record), len(earned)) < 2:
        return False
    if record.mean() <= np.quantile(random, 0.9):  # It had learned nothing.
        return False
    lead = lead_over(record, random.mean())
    noise = np.hypot(standard_error(record), standard_error(earned))
    return bool(0 < (1 - share) * lead < record.mean() - earned.mean() - errors * noise)


def _record(teacher: Policy, env: Env) -> np.ndarray:
    """In proportion, under a shorter time limit. A very short one ends before any gait begins."""
    if teacher.origin is None or not teacher.origin.returns:
        return np.empty(0)
    played = np.minimum(env.max_episode_steps / np.maximum(teacher.origin.lengths, 1), 1)
    comparable = played.mean() >= 0.5 or env.max_episode_steps >= _FEWEST_STEPS
    return played * teacher.origin.returns if comparable else np.empty(0)
