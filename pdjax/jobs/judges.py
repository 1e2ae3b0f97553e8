"""Who judges a student after each stage: the best evidence that the job has."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pdjax.jobs.episodes import RANDOM
from pdjax.jobs.run import Run
from pdjax.jobs.scoreboard import Scoreboard
from pdjax.jobs.validation import Player, Validator, Verdict, first_batch
from pdjax.policy.policy import Policy

Judge = Callable[[Policy], Verdict]


def player(run: Run, players: Sequence[Policy], indices: Sequence[int]) -> Player:
    """The mean, episode by episode, over the players at `indices`."""

    def mean_returns(numbers: range) -> np.ndarray:
        returns = [run.play(players, index, numbers).returns for index in indices]
        return np.asarray(np.mean(returns, axis=0, dtype=np.float64))

    return mean_returns


def against_teachers(run: Run, teachers: Sequence[Policy]) -> Judge:
    @functools.cache  # Made after the first stage, so that a failure there is not kept waiting.
    def validator() -> Validator:
        env, players = run.exact_env, (run.driver.state.policy, *teachers)
        random = run.play(players, RANDOM, range(first_batch(env)))
        can_fail = random.lengths.min() < env.max_episode_steps
        return Validator(player(run, players, range(1, len(players))), random.returns, can_fail)

    return lambda student: validator().judge(player(run, (student, *teachers), [0]), run.loss)


def by_return(run: Run, teachers: Sequence[Policy]) -> Judge:
    """`teachers` do not play. With them, the report can reuse the compiled episodes."""
    numbers = range(first_batch(run.exact_env))
    random = player(run, (run.driver.state.policy, *teachers), [RANDOM])(numbers)
    scoreboard = Scoreboard(random, None)
    return lambda student: scoreboard.judge(player(run, (student, *teachers), [0]), math.nan)
