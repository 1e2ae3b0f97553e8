"""From the reported episodes to evaluations and shares kept. Many runs share one bootstrap."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdjax.evaluation.action_match import ActionError
from pdjax.evaluation.episodes import UNIFORM
from pdjax.evaluation.evaluator import RANDOM, TEACHER, Evaluator, Played
from pdjax.evaluation.share_kept import Share, shares_kept
from pdjax.evaluation.teacher_record import shortfall
from pdjax.formats.fitting import assumed
from pdjax.reports.results import Comparison, Evaluation


class Measured(NamedTuple):
    """A policy's reported episodes, with any of its teachers and of the uniform policy."""

    evaluator: Evaluator
    name: str  # That it played under.
    policy: Any
    played: Played

    def returns(self, player: str) -> np.ndarray:
        return self.evaluator.returns(self.played, player)

    def evaluation(
        self, player: str, role: str, times: dict[str, Any], failure: float = math.nan
    ) -> Evaluation:
        """`times` are the seconds of compiling and of running."""
        env, members = self.evaluator.env, self.evaluator.members(player)
        everyone = self.policy, *self.evaluator.teachers
        policies = [everyone[index] for index in members.values() if index != UNIFORM]
        lengths = [self.played[key].lengths for key in members]
        faulty = sum(int(np.count_nonzero(self.played[key].faulty)) for key in members)
        notes = [*env.notes, *(note for policy in policies for note in assumed(policy))]
        if faulty:
            notes.append(
                f"A NaN or infinity cut short {faulty} of the {role}'s episodes. Each counts as "
                "no better than random actions."
            )
        if clipped := sum(int(self.played[key].clipped.sum()) for key in members):
            notes.append(
                f"pdjax clipped the {role}'s action to the task's bounds in {clipped:,} of "
                f"{np.sum(lengths):,} steps. If the task takes larger ones, widen its action space."
            )
        for file in dict.fromkeys(x.origin and x.origin.normalizer_file for x in policies):
            if file:
                notes.append(f"The {role}'s observation statistics are from {file}.")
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
            unseen_failure=failure,
            **times,
        )


def comparisons(runs: Sequence[Measured], times: dict[str, Any]) -> list[Comparison]:
    compared = [_comparison(*each, times) for each in zip(runs, _shares(runs), strict=True)]
    disturbed = {
        index: run._replace(evaluator=run.evaluator.disturbed())
        for index, run in enumerate(runs)
        if run.evaluator.disturbs
    }
    played = {k: x for k, x in disturbed.items() if x.evaluator.key(x.name) in x.played}
    shares = dict(zip(played, _shares(list(played.values())), strict=True))
    for index, run in disturbed.items():
        assert run.evaluator.disturbs is not None
        compared[index] = dataclasses.replace(
            compared[index],
            kept_disturbed=(share := shares.get(index, Share())).kept,
            kept_disturbed_interval=share.interval,
            disturbances=run.evaluator.disturbs.disturbances,
        )
    return compared


def _shares(runs: Sequence[Measured]) -> list[Share]:
    own = [run.returns(run.name) for run in runs]
    returns = [
        np.array([x, run.returns(TEACHER), run.returns(RANDOM)[: len(x)]])
        for run, x in zip(runs, own, strict=True)
    ]
    shares: dict[int, Share] = {}
    for shape in {each.shape for each in returns}:
        alike = {run: each for run, each in enumerate(returns) if each.shape == shape}
        shares |= zip(alike, shares_kept(np.array(list(alike.values()))), strict=True)
    return [shares[index] for index in range(len(runs))]


def _comparison(run: Measured, share: Share, times: dict[str, Any]) -> Comparison:
    student = run.evaluation(run.name, "student", times, share.failure)
    teacher = run.evaluation(TEACHER, TEACHER, times, share.failure)
    random, teachers = run.evaluation(RANDOM, RANDOM, times), run.evaluator.teachers
    notes = list(dict.fromkeys((*student.notes, *teacher.notes, *random.notes)))
    for policy, key in zip(teachers, run.evaluator.members(TEACHER), strict=True):
        earned = run.evaluator.member_returns(run.played, key)
        notes += filter(None, [shortfall(policy, earned, random.returns, run.evaluator.env)])
    shadowed = run.played.get(run.evaluator.shadowed_key(run.name))
    if shadowed is not None and run.evaluator.env.has_reward:
        notes.append(
            "No episode earned any reward, so there is no share kept. If the teacher should earn "
            "one, check its task, wrappers and normaliser."
        )
    elif shadowed is None and math.isnan(share.kept):
        notes.append(
            "The teacher is not clearly better than random actions, so no share of its gain can "
            "be kept. If it should be, check its task, wrappers and normaliser."
        )
    if len(teachers) > 1:
        notes.append(f"The teacher's figures are the mean over {len(teachers)} teachers.")
    compared = Comparison.of((student, teacher, random), share, tuple(notes), times)
    if shadowed is None:
        return compared
    space = run.evaluator.env.action_space
    error = ActionError.of(shadowed, space).size
    return compared.with_action_error(error, space, "the student's own states")
