"""Who judges a student after each stage: the best evidence that the job has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pdjax.core.rollout import Episodes
from pdjax.envs.base import Env
from pdjax.jobs.execution.episodes import RANDOM, batches_of, play_episodes
from pdjax.jobs.execution.executor import Executor
from pdjax.jobs.execution.seeds import Stream, key_data
from pdjax.jobs.judging.scoreboard import Scoreboard
from pdjax.jobs.judging.validation import Player, Validator, Verdict, first_batch
from pdjax.policy.policy import Policy

Judge = Callable[[Any, float], Verdict]  # Given the student and its training loss.


class Court:
    """Where validation episodes are played."""

    def __init__(self, env: Env, seed: int, executor: Executor) -> None:
        self.env, self._executor = env.exact, executor
        self._stream = key_data(seed, Stream.VALIDATION)

    def play(self, players: Sequence[Policy], player: int, numbers: range) -> Episodes:
        return play_episodes(self.env, players, player, self._stream, numbers, self._executor)

    def expect(self, players: Sequence[Policy]) -> None:
        """Compile the episodes of players like these, while the algorithm is being compiled."""
        self._executor.prepare_play(batches_of(self.env, players, 0, self._stream, range(1))[0])

    def random_start(self, players: Sequence[Policy]) -> tuple[np.ndarray, bool]:
        """A first batch of the uniform policy's returns, and whether episodes can fail early."""
        random = self.play(players, RANDOM, range(first_batch(self.env)))
        return random.returns, random.lengths.min() < self.env.max_episode_steps

    def player(self, players: Sequence[Policy], indices: Sequence[int]) -> Player:
        """The mean, episode by episode, over the players at `indices`."""

        def mean_returns(numbers: range) -> np.ndarray:
            returns = [self.play(players, index, numbers).returns for index in indices]
            return np.asarray(np.mean(returns, axis=0, dtype=np.float64))

        return mean_returns


def against_teachers(court: Court, teachers: Sequence[Policy]) -> Judge:
    validator = None

    def judge(student: Policy, loss: float) -> Verdict:
        nonlocal validator
        players = (student, *teachers)
        if validator is None:
            teacher = court.player(players, range(1, len(players)))
            validator = Validator(teacher, *court.random_start(players))
        return validator.judge(court.player(players, [0]), loss)

    return judge


def by_return(court: Court, teachers: Sequence[Policy]) -> Judge:
    """`teachers` do not play. With them, the report can reuse the compiled episodes."""
    scoreboard = None

    def judge(student: Policy, loss: float) -> Verdict:
        nonlocal scoreboard
        players, numbers = (student, *teachers), range(first_batch(court.env))
        scoreboard = scoreboard or Scoreboard(court.player(players, [RANDOM])(numbers), None)
        return scoreboard.judge(court.player(players, [0]), math.nan)

    return judge


def on_every_task(judges: dict[str, Judge]) -> Judge:
    """The student is as good as it is on its worst task."""
    best = -math.inf

    def judge(student: Any, loss: float) -> Verdict:
        nonlocal best
        verdicts = [each(student.for_task(name), loss) for name, each in judges.items()]
        worst = min(verdicts, key=lambda each: math.inf if math.isnan(each.kept) else each.kept)
        matched = all(each.matched for each in verdicts)
        is_best = matched or all(each.is_best for each in verdicts) or worst.kept > best
        best = worst.kept if is_best else best
        return Verdict(
            is_best=is_best,
            matched=matched,
            stages_without_gain=min(each.stages_without_gain for each in verdicts),
            mean_return=worst.mean_return,
            kept=worst.kept,
            episodes=worst.episodes,
        )

    return judge
