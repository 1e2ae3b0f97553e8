import numpy as np
import pytest

from pdjax.evaluation.plateau import PlateauStopper, TargetStopper
from pdjax.evaluation.teacher_match import TeacherMatchStopper
from pdjax.evaluation.threshold import ThresholdTest
from support.rules import MadeUp

MATCH = TeacherMatchStopper()


def player(mean, std=0.0, seed=0):
    returns = np.random.default_rng(seed).normal(0, std, 100)
    return lambda numbers: mean + returns[numbers.start : numbers.stop]


def test_a_target_is_reached_only_by_a_standard_error():
    def reaches_zero(first, later):
        returns = np.r_[first, np.full(80, later)]
        verdict = MadeUp().verdict(TargetStopper(0.0), lambda numbers: returns[numbers])
        return verdict.state.matched, verdict.episodes

    assert reaches_zero([0.1] * 20, -1) == (True, 20)
    assert reaches_zero([-1, 1.1] * 10, -1) == (False, 40)  # Its mean alone was enough.
    assert reaches_zero([-1, 1.1] * 10, 1) == (True, 40)


def test_validation_keeps_the_best_and_counts_stages_without_gain():
    task = MadeUp(player(100))
    verdicts = [task.verdict(MATCH, player(mean), loss=1) for mean in (50, 80, 70, 80.1, 99.5)]
    assert [v.is_best for v in verdicts] == [True, True, False, True, True]
    assert [v.state.stages_without_gain for v in verdicts] == [0, 0, 1, 2, 0]
    assert [v.state.matched for v in verdicts] == [False] * 4 + [True]
    assert {v.episodes for v in verdicts} == {20}


def test_validation_plays_more_when_noise_hides_the_answer():
    task = MadeUp(player(100, 30, seed=1))
    assert task.verdict(MATCH, player(20, 30, seed=2), loss=1).episodes == 20
    close = task.verdict(MATCH, player(100, 30, seed=3), loss=1)
    assert (close.episodes, close.state.matched) == (100, False)


def test_a_trailing_student_goes_on_while_its_loss_falls():
    task = MadeUp(player(100))
    verdicts = [task.verdict(MATCH, player(90), loss=loss) for loss in (8, 4, 2, 1.9, 1.8)]
    assert [v.state.stages_without_gain for v in verdicts] == [0, 0, 0, 1, 2]


def test_rare_falls_are_looked_for_before_a_match_is_declared():
    def falls_late(numbers):
        return np.array([100.0 * (number % 25 != 24) for number in numbers])

    assert MadeUp(player(100)).verdict(MATCH, falls_late, loss=1).state.matched
    assert not MadeUp(player(100), can_fail=True).verdict(MATCH, falls_late, loss=1).state.matched


def test_a_stall_is_counted_only_after_something_was_learned():
    task, stalls, bests = MadeUp(random=player(0, 1)), [], []
    for level, exploring in [(0, 0), (0, 0), (50, 9), (50, 9), (50, 30), (20, 9), (50.1, np.nan)]:
        verdict = task.verdict(PlateauStopper(10), player(level, 1), exploring_return=exploring)
        stalls.append(verdict.state.stages_without_gain)
        bests.append(verdict.is_best)
    assert stalls == [0, 0, 0, 1, 0, 1, 2]
    assert bests == [True] * 5 + [False, True]


def test_a_lucky_start_does_not_reach_a_target():
    returns = np.r_[np.full(10, 100.0), np.full(90, 50.0)]
    verdict = MadeUp().verdict(PlateauStopper(10, 90), lambda numbers: returns[numbers])
    assert (verdict.state.matched, verdict.episodes) == (False, 20)


def test_a_student_just_under_the_mark_is_seldom_passed():
    """Its mean over 100 episodes reaches the mark about one time in three."""
    rng, passed = np.random.default_rng(0), {}
    for share in (0.945, 0.99):
        passed[share] = 0
        for _ in range(12):
            teacher, random, student = (
                lambda numbers, mean=mean: rng.normal(mean, 0.08, len(numbers))
                for mean in (1, 0, share)
            )
            task = MadeUp(teacher, random, batch=100, can_fail=True)
            passed[share] += task.answer(with_confirmation, student).passed
    assert passed == {0.945: 0, 0.99: 12}


def with_confirmation(episodes, name):
    test = ThresholdTest(0.95)
    found = test.review(episodes, name)
    return test.review(episodes.for_confirmation(), name) if getattr(found, "passed", 0) else found


def test_a_search_through_many_near_misses_seldom_confirms_one():
    """Each keeps 94.5%, through rare falls or a heavy tail."""
    rng, wrongly_met = np.random.default_rng(0), 0
    draws = (lambda n: rng.random(n) > 0.055, lambda n: 1 - 0.055 * rng.lognormal(-1.125, 1.5, n))
    for search in range(60):
        student = lambda numbers, draw=draws[search % 2]: 1.0 * draw(len(numbers))  # noqa: E731
        task = MadeUp(lambda numbers: np.ones(len(numbers)), batch=100, can_fail=True)
        wrongly_met += any(task.answer(with_confirmation, student).passed for _ in range(5))
    assert wrongly_met <= 3


def test_a_student_is_confirmed_on_other_episodes_than_those_that_chose_it():
    shares = iter([1.0, 0.9])
    task = MadeUp(player(1), batch=100, can_fail=True)
    found = task.answer(with_confirmation, lambda numbers: np.full(len(numbers), next(shares)))
    assert not found.passed and found.kept == pytest.approx(0.9)


def test_a_task_on_which_only_good_policies_end_early_takes_100_episodes():
    task = MadeUp(player(100), can_fail=["teacher_0"])
    verdict = task.verdict(MATCH, player(100), loss=1)
    assert (verdict.state.matched, verdict.episodes) == (True, 100)


def test_a_learner_is_not_stalled_by_how_badly_random_actions_do():
    task = MadeUp(random=player(-1e11, 1e10))
    verdicts = [task.verdict(PlateauStopper(20), player(x, 1)) for x in (-900, -300, -50, -49.9)]
    assert [v.state.stages_without_gain for v in verdicts] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("mean", "noise", "can_fail", "matched"),
    [
        (99, 0, False, True),
        (97, 0, False, False),
        (95, 20, False, True),
        (87, 60, False, False),  # Within its noise, but too far behind.
        (100, 0, True, True),
        (100, 0, ["stage_2"], False),  # Only the student's episodes end early.
    ],
)
def test_a_costly_task_is_validated_on_one_batch(mean, noise, can_fail, matched):
    made_up = MadeUp(lambda x: np.full(len(x), 100.0), can_fail=can_fail, costly=True)
    verdict = made_up.verdict(MATCH, lambda x: mean + noise * (-1.0) ** np.array(x), loss=1)
    assert (verdict.state.matched, verdict.episodes) == (matched, 20)
