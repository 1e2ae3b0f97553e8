"""Calibration, on made-up teachers whose limits are known."""

import numpy as np
import pytest

import pdjax
from pdjax.core.rollout import Episodes
from pdjax.envs.disturbed import DisturbedEnv
from pdjax.evaluation.calibration import calibrated
from pdjax.evaluation.evaluator import RANDOM
from support.probes import Noise

WANTED = pdjax.Disturbances(action=True, noise=0.5, push=True, mass=True)


def found(teacher, random, wide=False, wanted=WANTED):
    """A player gives a return and a length for the strengths of action, push and mass."""

    def play(env, players, conditions):
        strengths = np.repeat(conditions.table, conditions.starts, axis=0)[:, [0, 3, 4]]
        limit, played = conditions.steps or 1000, []
        for player in players:
            rows = [(random if player == RANDOM else teacher)(*x, limit) for x in strengths]
            returns, lengths = np.array(rows, float).T
            spread = np.full((len(rows), 5), 3.0)
            played.append(Episodes.of(returns, lengths, lengths < 0, spread=spread))
        return played

    env = calibrated(play, DisturbedEnv(Noise(steps=1000)), wanted, wide)
    np.testing.assert_array_equal(env.spread, [3] * 5)
    return env.disturbances


@pytest.mark.parametrize("wide", [False, True])
def test_each_limit_is_the_first_strength_that_costs_a_tenth(wide):
    def teacher(action, push, mass, limit):
        return 100 - 40 * action - 11 * (mass < -0.15), limit

    limits = found(teacher, lambda *x: (0, x[-1]), wide)
    assert limits == pdjax.Disturbances(action=0.33, noise=0.5, push=2.2, mass=0.2)


def test_a_teacher_that_can_fall_is_pushed_until_it_does():
    def teacher(action, push, mass, limit):
        return 100 - 30 * push - 120 * action, limit - (push > 1.2)

    limits = found(teacher, lambda *x: (0, 20))
    assert limits == pdjax.Disturbances(action=0.75, noise=0.5, push=1.5, mass=0.3)


def test_a_late_reward_is_waited_for():
    def teacher(action, push, mass, limit):
        return float(limit > 500 and push < 0.3), limit

    assert found(teacher, lambda *x: (0, x[-1])).push == 0.35


def test_with_nothing_to_go_by_the_weakest_are_taken():
    limits = found(lambda *x: (np.nan, 1), lambda *x: (0, 1))
    assert limits == pdjax.Disturbances(action=0.05, noise=0.5, push=0.1, mass=0.1)
