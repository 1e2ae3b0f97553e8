"""A student beside the episodes of the dataset that it learned from."""

import math
from typing import Any

import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.evaluation.evaluator import RANDOM
from pdjax.evaluation.share_kept import Share, share_of_recorded
from pdjax.reports.measured import Measured
from pdjax.reports.results import Comparison, Evaluation


def against_dataset(
    run: Measured | None, policy: Any, dataset: Dataset, times: dict[str, Any]
) -> Comparison:
    """The dataset's whole episodes stand for the teacher's, unless noise spoiled them."""
    name, nothing = str(run.evaluator.env if run else dataset.task or "unknown"), np.empty(0)
    teacher = random = Evaluation.of(nothing, nothing, name)
    student = Evaluation.of(nothing, nothing, name, num_params=policy.num_params)
    share = Share()
    note = (
        "Return was not measured, and a small action error does not promise a good one. "
        "Pass env (--env) to measure it."
    )
    if run is not None:
        student = run.evaluation(run.name, "student", times)
        random = run.evaluation(RANDOM, RANDOM, times)
        if dataset.teacher_actions is None:
            teacher = Evaluation.of(*dataset.episodes(), name)
        share = share_of_recorded(student.returns, teacher.returns, random.returns)
        note = f"The teacher's figures are from the dataset's {len(teacher.returns):,} episodes."
        if math.isnan(share.kept):
            note = (
                "A share kept needs whole episodes without added noise that are clearly better "
                "than random. Pass the teacher, and the dataset as dataset (--dataset)."
            )
    return Comparison(
        env=name,
        engine=student.engine,
        notes=(*student.notes, note),
        student=student,
        teacher=teacher,
        random=random,
        kept=share.kept,
        kept_interval=share.interval,
        floor=share.floor,
        **times,
    )
