"""Settling what a file's outputs mean, where it does not say, by playing each reading."""

import contextlib

import numpy as np

from pdjax.core.seeds import Stream
from pdjax.envs.base import Env
from pdjax.errors import option
from pdjax.evaluation.evaluator import FEWEST_EPISODES, MOST_EPISODES, TEACHER, Evaluator
from pdjax.evaluation.statistics import standard_error
from pdjax.formats.fitting import readings_of, with_bounding_note
from pdjax.policy.policy import Policy
from pdjax.runtime import playing
from pdjax.runtime.context import Runtime

_ERRORS = 3
# Of the return. A tanh can save a policy that was trained without one a little control cost.
_MARGIN = 0.02
_MEANINGS = {
    "clip": "actions as they stand",
    "scale": "[-1, 1] stretched over the task's bounds",
    "tanh": "values that still need a tanh, stretched over the task's bounds",
}


def best_reading(policy: Policy, env: Env) -> Policy:
    """The usual reading, unless another earns clearly more on validation episodes."""
    usual, *others = readings = readings_of(policy)
    if not others:
        return usual
    for count in (FEWEST_EPISODES, MOST_EPISODES):
        returns = _returns(readings, env, count)
        gains = returns - returns[0]
        gain, noise = gains.mean(1), _ERRORS * np.array([standard_error(x) for x in gains])
        if np.all(gain + noise <= 0):
            return usual
    if not np.any(gain > noise):
        return usual
    best, means = int(np.argmax(np.where(gain > noise, gain, 0))), returns.mean(1)
    chosen, other = (best, 0) if gain[best] > _MARGIN * abs(means[0]) else (0, best)
    taken, left = (readings[index].head.bounding for index in (chosen, other))
    return with_bounding_note(
        readings[chosen],
        f"The file does not say what its outputs mean. They are read as {_MEANINGS[taken]}, "
        f"which earns {means[chosen]:,.4g}. With {option('bounding', left)} they are "
        f"{_MEANINGS[left]}, which earns {means[other]:,.4g}.",
    )


def _returns(readings: list[Policy], env: Env, count: int) -> np.ndarray:
    """`[readings, count]`, from the same starts."""
    with contextlib.closing(env.exact) as exact:
        evaluator = Evaluator(exact, tuple(readings[1:]))
        games = evaluator.games(Stream.VALIDATION, {}, {"usual": count, TEACHER: count})
        request = evaluator.request(readings[0], games)
        answer = playing.play(Runtime().single_run(), {0: (request, 0)})[0]
    played = {game.key: episodes for game, episodes in answer.games.items()}
    return np.array([evaluator.member_returns(played, game.key) for game in games])
