"""What the result of a job that trained in stages says about its run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pdjax.distillation.config import SupervisedConfig
from pdjax.evaluation.teacher_match import TOLERANCE
from pdjax.jobs.stages import MATCHED
from pdjax.reports.measured import Measured
from pdjax.reports.results import DATASET, Curve, Plan, Report
from pdjax.runtime.loop import Finished
from pdjax.runtime.state import Training


def training_notes(training: Training, samples: int) -> list[str]:
    notes = []
    if training.faulty:
        notes.append(
            f"{training.faulty:,} of {samples:,} samples had a NaN or infinity in an "
            "observation, action or reward, and were left out."
        )
    if training.diverged:
        notes.append(
            "The loss became NaN or infinite; this is the best policy from before it "
            "diverged. Lower the learning rate."
        )
    return notes


def run_notes(finished: Finished) -> list[str]:
    job, training = finished.job, finished.state.selection.training
    return training_notes(training, max(len(job.evaluators), 1) * job.samples(training))


def measured(finished: Finished) -> list[Measured]:
    """The best policy's reported episodes on each task."""
    job, state = finished.job, finished.state
    assert state.selection.best is not None
    policy = job.final_policy(state)
    return [
        Measured(each, state.selection.best, each.policy_of(policy), state.report)
        for each in job.evaluators
    ]


def plan_of(finished: Finished) -> Plan:
    job, state, _ = finished
    return Plan(
        job.config.plan, job.config.num_envs, job.calibration_steps + state.sequential_steps
    )


def curve_of(finished: Finished) -> Curve:
    config = finished.job.config
    rounds, losses, earned = np.concatenate([np.empty((0, 3)), *finished.state.rounds]).T
    if (np.diff(rounds) < 0).any():  # Each of several algorithms counts its own.
        rounds = np.arange(len(rounds)) + 1.0
    updates = np.array([config.updates_after(int(x)) for x in rounds], int)
    samples = getattr(finished.job, "recorded_samples", None) or rounds * config.samples_per_round
    measure = "reward per step" if isinstance(config, SupervisedConfig) else "return"
    return Curve(
        np.broadcast_to(samples, len(rounds)).astype(int), updates, losses, earned, measure
    )


def stop_reason(finished: Finished, reports: Sequence[Any]) -> str:
    """Validation chose the student, so only the reported episodes can show that it matched."""
    log = finished.state.log
    if finished.job.evaluators and not math.isnan(log[-1].validation_error):
        if finished.stop == MATCHED:
            return "the student's actions matched the teacher's"
        return finished.stop.reason.replace("validation return", "validation error")
    if finished.stop != MATCHED or not finished.job.evaluators:
        return finished.stop.reason
    shares = [each.kept for each in reports]
    if any(map(math.isnan, shares)):
        return "the student earns what its teacher does, which is not clearly more than random"
    if min(shares) < 1 - TOLERANCE:
        return "validation showed no gap to the teacher, but the reported episodes do"
    return MATCHED.reason


def run_fields(finished: Finished, report: Report) -> dict[str, Any]:
    """Those of `report`, and those that every result of training has."""
    job, state = finished.job, finished.state
    return vars(report) | {
        "notes": (*report.notes, *run_notes(finished)),
        "state": state.learner,
        "log": state.log,
        "stop_reason": stop_reason(finished, [report]),
        "training_engine": DATASET if job.recorded_samples else job.envs[0].engine,
        "plan": plan_of(finished),
        "curve": curve_of(finished),
    }
