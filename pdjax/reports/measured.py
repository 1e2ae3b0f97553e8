"""From the reported episodes to evaluations and shares kept. Many runs share one bootstrap."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdjax.evaluation import statistics
from pdjax.evaluation.episodes import UNIFORM
from pdjax.evaluation.evaluator import RANDOM, TEACHER, Evaluator, Played, pooled
from pdjax.formats.onnx.policy import assumed
from pdjax.reports.results import Comparison, Evaluation


class Measured(NamedTuple):
    """A policy's reported episodes, with any of its teachers and of the uniform policy."""

    evaluator: Evaluator
    name: str  # That it played under.
    policy: Any
    played: Played

    def returns(self, player: str) -> np.ndarray:
        return pooled([self.played[key].returns for key in self.evaluator.members(player)])

    def evaluation(self, player: str, role: str, times: dict[str, Any]) -> Evaluation:
        """`times` are the seconds of compiling and of running."""
        env, members = self.evaluator.env, self.evaluator.members(player)
        everyone = self.policy, *self.evaluator.teachers
        policies = [everyone[index] for index in members.values() if index != UNIFORM]
        lengths = [self.played[key].lengths for key in members]
        faulty = sum(int(np.count_nonzero(self.played[key].faulty)) for key in members)
        notes = [*env.notes, *(note for policy in policies for note in assumed(policy))]
        if faulty:
            notes.append(f"A NaN or infinity cut short {faulty} of the {role}'s episodes.")
        for task in dict.fromkeys(policy.task for policy in policies):
            if task and env.task and task.differs_from(env.task):
                notes.append(f"The {role} was trained on {task}.")
        return Evaluation.of(
            self.returns(player),
            lengths[0] if len(lengths) == 1 else np.mean(lengths, axis=0),
            str(env),
            engine=env.engine,
            notes=tuple(notes),
            num_params=sum(policy.num_params for policy in policies) // len(members),
            faulty_episodes=faulty,
            **times,
        )


def comparisons(runs: Sequence[Measured], times: dict[str, Any]) -> list[Comparison]:
    players = [
        (
            run.evaluation(run.name, "student", times),
            run.evaluation(TEACHER, TEACHER, times),
            run.evaluation(RANDOM, RANDOM, times),
        )
        for run in runs
    ]
    shares: dict[int, tuple[float, statistics.Interval]] = {}
    for count in {len(student.returns) for student, *_ in players}:
        alike = {run: each for run, each in enumerate(players) if len(each[0].returns) == count}
        returns = np.array([[x.returns for x in each] for each in alike.values()])
        shares |= zip(alike, statistics.shares_kept(returns), strict=True)
    return [
        _comparison(players[index], *shares[index], len(run.evaluator.teachers), times)
        for index, run in enumerate(runs)
    ]


def _comparison(
    measured: Sequence[Evaluation],
    kept: float,
    interval: statistics.Interval,
    teachers: int,
    times: dict[str, Any],
) -> Comparison:
    notes = list(dict.fromkeys(note for evaluation in measured for note in evaluation.notes))
    if math.isnan(kept):
        notes.append(
            "The teacher is not clearly better than random actions, so no share of its gain can "
            "be kept. If it should be, check its task, wrappers and normaliser."
        )
    if teachers > 1:
        notes.append(f"The teacher's figures are the mean over {teachers} teachers.")
    student, teacher, random = measured
    return Comparison(
        env=student.env,
        engine=student.engine,
        notes=tuple(notes),
        student=student,
        teacher=teacher,
        random=random,
        kept=kept,
        kept_interval=interval,
        **times,
    )
