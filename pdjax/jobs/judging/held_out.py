"""Judging a student by its actions on steps of a dataset that it was not trained on."""

import math
from typing import NamedTuple

import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.errors import InputError
from pdjax.jobs.judging.validation import Verdict
from pdjax.policy.policy import Policy
from pdjax.policy.spaces import Box

_BLOCKS, _CYCLE = 200, 20  # One block in each cycle validates, and another is for the report.
_BATCH = 4096
_GAIN = 0.9  # A stage's error, as a share of the best before it.


class Split(NamedTuple):
    training: Dataset
    validation: Dataset
    report: Dataset


def split(dataset: Dataset) -> Split:
    """In blocks, since neighbouring steps are alike; from all over, since data may be sorted."""
    count = len(dataset)
    if count < _CYCLE:
        raise InputError(f"The dataset has {count} steps, and needs {_CYCLE} to hold some out.")
    turn = np.arange(count) * min(_BLOCKS, count) // count % _CYCLE
    validates, reports = turn == _CYCLE // 2 - 1, turn == _CYCLE - 1
    return Split(*map(dataset.take, (~validates & ~reports, validates, reports)))


def action_error(policy: Policy, dataset: Dataset) -> float:
    """The root mean square error of real actions, or the share of choices that differ."""
    batches = (dataset.take(slice(i, i + _BATCH)) for i in range(0, len(dataset), _BATCH))
    actions = np.concatenate([policy.act(batch.observations) for batch in batches])
    if not isinstance(dataset.action_space, Box):
        return float(np.mean(actions != dataset.labels))
    low, high = (bound.reshape(actions.shape[1:]) for bound in dataset.action_space.bounds)
    errors = actions - np.clip(dataset.labels, low, high)
    return float(np.sqrt(np.mean(np.square(errors, dtype=np.float64))))


class ErrorJudge:
    def __init__(self, validation: Dataset) -> None:
        self._validation, self._best, self._stages_without_gain = validation, math.inf, 0

    def __call__(self, policy: Policy, loss: float) -> Verdict:
        error = action_error(policy, self._validation)
        gained, is_best = error < _GAIN * self._best, not error > self._best
        self._stages_without_gain = 0 if gained else self._stages_without_gain + 1
        self._best = min(self._best, error)
        return Verdict(
            is_best=is_best,
            matched=error == 0,
            stages_without_gain=self._stages_without_gain,
            action_error=error,
        )
