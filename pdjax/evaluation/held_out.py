"""Judging a student by its actions on steps of a dataset that it was not trained on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdjax.core.dataset import Dataset
from pdjax.errors import InputError
from pdjax.evaluation.stopping import Candidate, Verdict
from pdjax.evaluation.validation import ValidationEpisodes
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


class HeldOutState(NamedTuple):
    matched: bool = False
    stages_without_gain: int = 0
    least_error: float = math.inf


@dataclasses.dataclass(frozen=True)
class HeldOutStopper:
    validation: Dataset
    keeps_last: bool = False  # Whether a later student is preferred, even if it errs more.
    initial_state = HeldOutState()

    def review(
        self, state: HeldOutState, candidate: Candidate, tasks: Sequence[ValidationEpisodes]
    ) -> Verdict:
        error, least = action_error(candidate.policy, self.validation), state.least_error
        stalled = 0 if error < _GAIN * least else state.stages_without_gain + 1
        later = HeldOutState(error == 0, stalled, min(least, error))
        return Verdict(later, self.keeps_last or not error > least, action_error=error)
