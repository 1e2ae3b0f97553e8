"""Stopping and passing by disturbed episodes too. The teacher earns 100, or 50 when disturbed."""

import math

import numpy as np
import pytest

from pdjax.evaluation.robustness import RobustStopper
from pdjax.evaluation.threshold import ThresholdTest
from support.rules import MadeUp


def earning(plain, disturbed):
    return tuple(lambda numbers, x=x: np.full(len(numbers), float(x)) for x in (plain, disturbed))


def test_a_student_that_matches_only_in_plain_episodes_goes_on():
    run = MadeUp(earning(100, 50))
    first, second = (run.verdict(RobustStopper(), earning(100, x)) for x in (40, 49.5))
    assert (first.state.matched, first.kept_disturbed) == (False, pytest.approx(0.8))
    assert second.state.matched and second.is_best and not second.state.stages_without_gain


@pytest.mark.parametrize(
    ("earlier", "later", "replaces"),
    [
        ((100, 45), (100, 30), False),
        ((100, 30), (99, 45), True),
        ((100, 30), (90, 50), False),
        ((90, 50), (100, 45), True),
    ],
)
def test_of_those_that_match_the_more_robust_is_chosen(earlier, later, replaces):
    run = MadeUp(earning(100, 50))
    run.verdict(RobustStopper(), earning(*earlier))
    assert run.verdict(RobustStopper(), earning(*later)).is_best == replaces


def test_a_student_that_still_trails_plays_no_disturbed_episodes():
    verdict = MadeUp(earning(100, 50)).verdict(RobustStopper(), (earning(80, 0)[0], pytest.fail))
    assert verdict.is_best and math.isnan(verdict.kept_disturbed)


@pytest.mark.parametrize(("disturbed", "passes"), [(44, False), (46, True)])
def test_shrink_allows_five_points_less_when_disturbed(disturbed, passes):
    found = MadeUp(earning(100, 50)).answer(ThresholdTest(0.95).review, earning(100, disturbed))
    assert (found.passed, found.kept_disturbed) == (passes, pytest.approx(disturbed / 50))
