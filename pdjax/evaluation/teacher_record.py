"""Whether a teacher earns anything like the returns that its file records.

One that does not is being run wrongly, whatever the cause, and its student would be as poor.
"""

import numpy as np

from pdjax.envs.base import Env
from pdjax.errors import InputError, option
from pdjax.evaluation.evaluator import RANDOM, TEACHER, Missing
from pdjax.evaluation.share_kept import reach
from pdjax.evaluation.statistics import standard_error
from pdjax.evaluation.validation import ValidationEpisodes
from pdjax.policy.policy import Policy

# Of the recorded lead over the floor. A later version of a simulator can cost a third of it.
_LEAST_SHARE = 0.4


def require_recorded_returns(episodes: ValidationEpisodes) -> Missing | None:
    evaluator, count = episodes.evaluator, episodes.evaluator.batch
    if not any(len(_record(each, evaluator.env)) for each in evaluator.teachers):
        return None
    if missing := episodes.missing({TEACHER: count, RANDOM: count}):
        return missing
    random = episodes.returns(RANDOM, count)
    for teacher, key in zip(evaluator.teachers, evaluator.members(TEACHER), strict=True):
        earned = evaluator.member_returns(episodes.played, key)[:count]
        if found := shortfall(teacher, earned, random, evaluator.env):
            raise InputError(
                f"{found} To go on with it as it is, pass {option('check_teacher', False)}."
            )
    return None


def shortfall(teacher: Policy, earned: np.ndarray, random: np.ndarray, env: Env) -> str | None:
    """What is wrong and its likely causes, if it surely earns far less than it did."""
    record = _record(teacher, env)
    if len(record) < 2 or len(earned) < 2:
        return None
    lead = min(record.mean() - random.mean(), float(reach(record.mean(), record.std())))
    noise = np.hypot(standard_error(record), standard_error(earned))
    if not 0 < (1 - _LEAST_SHARE) * lead < record.mean() - earned.mean() - 2 * noise:
        return None
    assert teacher.origin is not None
    file = teacher.origin.normalizer_file
    statistics = f"{file} holds another agent's statistics" if file else "it lacks its VecNormalize"
    return (
        f"The teacher earns {earned.mean():,.4g} on {env}, but its file records "
        f"{record.mean():,.4g}; random actions earn {random.mean():,.4g}. The likely causes: "
        f"{statistics} (see {option('normalizer')}); the task, its arguments or its wrappers are "
        f"not those of its training (see {option('env')}); or it does well only when it samples."
    )


def _record(teacher: Policy, env: Env) -> np.ndarray:
    """In proportion, under a shorter time limit. One that is much shorter makes another task."""
    if teacher.origin is None or not teacher.origin.returns:
        return np.empty(0)
    played = np.minimum(env.max_episode_steps / np.maximum(teacher.origin.lengths, 1), 1)
    return played * teacher.origin.returns if played.mean() >= 0.5 else np.empty(0)
