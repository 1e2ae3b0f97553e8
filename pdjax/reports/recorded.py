"""A student beside the episodes of the dataset that it learned from."""

import json
import math
from typing import Any

import jax
import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.envs.base import Env
from pdjax.errors import option
from pdjax.evaluation.evaluator import RANDOM
from pdjax.evaluation.share_kept import Share, share_of_recorded
from pdjax.policy.task import Task
from pdjax.reports.measured import Measured
from pdjax.reports.results import Comparison, Evaluation

_MOST_UNFINISHED = 0.05  # The share of episodes that can be left out without favouring short ones.


def against_dataset(
    run: Measured | None, policy: Any, dataset: Dataset, times: dict[str, Any]
) -> Comparison:
    """The dataset's whole episodes stand for the teacher's, if they are of the student's task."""
    name, nothing = str(run.evaluator.env if run else dataset.task or "unknown"), np.empty(0)
    teacher = random = Evaluation.of(nothing, nothing, name)
    student = Evaluation.of(nothing, nothing, name, num_params=policy.num_params)
    share = Share()
    note = (
        "Return was not measured, and a small action error does not promise a good one. "
        f"Pass {option('env')} to measure it."
    )
    if run is not None:
        student = run.evaluation(run.name, "student", times)
        random = run.evaluation(RANDOM, RANDOM, times)
        recorded = _recorded_episodes(dataset, run.evaluator.env, student, random)
        if isinstance(recorded, str):
            cause = recorded
        else:
            teacher = Evaluation.of(*recorded, name)
            share = share_of_recorded(student.returns, teacher.returns, random.returns)
            cause = "the dataset's episodes are too few, or not clearly better than random actions"
        note = f"The teacher's figures are from the dataset's {len(teacher.returns):,} episodes."
        if math.isnan(share.kept):
            note = (
                f"There is no share kept, since {cause}. With the teacher itself there is one: "
                f"pass that, and these steps as {option('dataset')}."
            )
    return Comparison.of((student, teacher, random), share, (*student.notes, note), times)


def _recorded_episodes(
    dataset: Dataset, env: Env, student: Evaluation, random: Evaluation
) -> tuple[np.ndarray, np.ndarray] | str:
    """The returns and lengths that the dataset's teacher has on `env`, or why they are unknown."""
    if dataset.teacher_actions is not None:
        return "noise was added to the dataset's actions"
    recorded_on, measured_on = dataset.task, dataset.eval_task
    if (
        recorded_on
        and measured_on
        and _unlimited(recorded_on).differs_from(_unlimited(measured_on))
    ):
        return f"the dataset was recorded on {recorded_on}, and the student plays {measured_on}"
    returns, lengths = dataset.episodes(env.max_episode_steps)
    if not len(returns):
        return "the dataset lacks rewards, or the flags that end episodes"
    assert dataset.terminations is not None
    terminated = dataset.terminations[dataset.terminations | dataset.truncations]
    if _is_shuffled(dataset):
        return "the dataset's steps are not in the order played, as its next observations show"
    unfinished = ~terminated & (lengths < env.max_episode_steps)
    longest = lengths.max()
    # A simulator of the user's may cut episodes by rules of its own.
    if env.on_the_host and recorded_on and not recorded_on.differs_from(measured_on):
        unfinished[:-1] = False
    # So may any task, if the longest episodes played end just where the dataset's do.
    if longest in (student.lengths.max(), max(student.lengths.max(), random.lengths.max())):
        unfinished &= lengths < longest
    # The last episode may just be where the recording stopped.
    by_a_limit = (unfinished & (lengths == longest))[:-1].any()
    if by_a_limit or unfinished[:-1].sum() > _MOST_UNFINISHED * len(returns):
        return (
            f"the dataset's episodes were cut after {lengths[unfinished].max():,} steps or fewer, "
            f"and the student's may last {env.max_episode_steps:,} (the task's max_episode_steps)"
        )
    return returns[~unfinished], lengths[~unfinished]


def _is_shuffled(dataset: Dataset) -> bool:
    if dataset.next_observations is None:
        return False
    assert dataset.terminations is not None
    rows = np.flatnonzero(~(dataset.terminations | dataset.truncations)[:-1])[:1000]
    after, before = (
        jax.tree.leaves(dataset.next_observations),
        jax.tree.leaves(dataset.observations),
    )
    same = np.isclose(after[0][rows], before[0][rows + 1], 1e-3, 1e-3)
    return bool(2 * same.all(tuple(range(1, same.ndim))).sum() < len(rows))


def _unlimited(task: Task) -> Task:
    """Time limits are compared by the episodes' lengths."""
    kwargs = {name: x for name, x in task.kwargs.items() if name != "max_episode_steps"}
    return Task(task.id, json.dumps(kwargs), task.wrappers)
