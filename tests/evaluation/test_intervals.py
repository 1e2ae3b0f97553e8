import numpy as np
import pytest
from scipy import stats

from pdjax.evaluation.share_kept import share_kept, share_of_recorded, shares_kept
from pdjax.evaluation.statistics import interquartile_mean, mean_interval


def falls(student, teacher):
    """With those chances of a fall, which earns 0 in place of about 1,000. Random earns 20."""

    def play(rng, shape):
        upright = rng.normal(1000, 20, shape)
        own = upright - rng.normal(10, 10, shape)
        chances = rng.random((2, *shape))
        return (
            own * (chances[0] > student),
            upright * (chances[1] > teacher),
            rng.normal(20, 5, shape),
        )

    mean = 990 * (1 - student)
    return play, mean, (mean - 20) / (1000 * (1 - teacher) - 20)


def extra_cost(distribution):
    """On an unstable plant, whose teacher earns -8 and so has a floor of -88."""

    def play(rng, shape):
        teacher = rng.normal(-8, 2, shape)
        extra = distribution.rvs(shape, random_state=rng)
        return teacher - extra, teacher, -1e11 * rng.lognormal(0, 2, shape)

    return play, -8 - distribution.mean(), 1 - distribution.mean() / 80


def noise(rng, shape):
    return tuple(rng.normal(0, 5, shape) + rng.normal([[[-12]], [[-10]], [[-20]]], 2, (3, *shape)))


TASKS = {
    "noise": (noise, -12, 0.8),
    **{f"falls_{x}": falls(x, 0) for x in (0.005, 0.01, 0.02, 0.03, 0.05, 0.3)},
    "teacher_falls": falls(0, 0.02),
    "both_fall": falls(0.03, 0.03),
    "lognormal": extra_cost(stats.lognorm(1.5, scale=10)),
    "pareto": extra_cost(stats.pareto(2, scale=20)),
}


def coverage(intervals, truth):
    low, high = np.transpose(intervals)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("task", TASKS)
def test_intervals_cover_the_truth_at_least_93_times_in_100(task):
    play, mean, kept = TASKS[task]
    returns = np.stack(play(np.random.default_rng(0), (400, 100)), axis=1)
    assert coverage([share.interval for share in shares_kept(returns)], kept) >= 0.93
    assert coverage([mean_interval(run[0]) for run in returns[:100]], mean) >= 0.93


def test_a_few_recorded_episodes_allow_for_a_teacher_that_falls():
    play, _, kept = falls(0, 0.05)
    student, teacher, random = play(np.random.default_rng(0), (60, 100))
    shares = map(share_of_recorded, student, teacher[:, :10], random)
    assert coverage([share.interval for share in shares], kept) >= 0.93


def test_no_fall_in_so_many_episodes_gives_the_exact_binomial_bound():
    for count in (100, 1000):
        exact = stats.binomtest(count, count).proportion_ci().low
        ones = np.ones(count)
        assert 1 - mean_interval(ones)[0] == pytest.approx(1 - exact, rel=0.06)
        low = share_kept(ones, ones, 0 * ones).interval[0]
        assert 1 - low == pytest.approx(1 - exact, rel=0.06)


def test_the_interval_of_many_episodes_is_the_normal_one():
    returns = np.random.default_rng(0).normal(size=30_500)
    offsets = (mean_interval(returns) - returns.mean()) / stats.sem(returns)
    np.testing.assert_allclose(offsets, [-1.96, 1.96], rtol=0.07)


def test_the_interval_of_two_episodes_is_students():
    assert mean_interval(np.array([3.0, 5])) == pytest.approx(stats.t.interval(0.95, 1, 4, 1))


@pytest.mark.parametrize("count", [2, 7, 100, 301])
def test_the_interquartile_mean_has_yuens_interval(count):
    values = np.random.default_rng(count).normal(8, 1, count)
    yuens = stats.ttest_ind(values, 1e-9 * np.arange(8), equal_var=False, trim=0.25)
    middle, interval = interquartile_mean(values)
    assert middle == pytest.approx(stats.trim_mean(values, 0.25))
    assert interval == pytest.approx(tuple(yuens.confidence_interval()))


def test_many_runs_get_the_intervals_that_each_would_alone():
    returns = np.random.default_rng(0).normal([[8], [9], [0]], 1, (300, 3, 20))
    returns[7, 1] -= 10  # This teacher is worse than random.
    shares = shares_kept(returns)
    assert np.isnan(shares[7].kept)
    for run in (0, 255, 256, 299):
        np.testing.assert_allclose(*map(np.hstack, (shares[run], share_kept(*returns[run]))))


@pytest.mark.parametrize(
    ("student", "teacher", "random", "kept", "floor"),
    [
        (-190, -8, -1e11, -1.275, -88),
        (-19.9, -5.25, -411, 1 - 14.65 / 52.5, -57.75),
        (-80.9, -7.7, -1e14, 1 - 73.2 / 77, -84.7),
        (-200, -150, -1200, 1 - 50 / 1050, -1200),
        (-1, 0, -20, 0.95, -20),
        (-19, 1e-9, -1e11, 0.81, -100),
        (3, 30, -1e6, 0.1, 0),
    ],
)
def test_the_floor_is_random_but_within_ten_times_the_teachers_return(
    student, teacher, random, kept, floor
):
    returns = [np.full(100, x) for x in (student, teacher, random)]
    for share in (share_kept(*returns), share_of_recorded(*returns)):
        assert (share.kept, share.floor) == pytest.approx((kept, floor))


def test_one_small_cost_does_not_move_the_floor_of_a_teacher_that_usually_has_none():
    teacher = np.r_[-0.2, np.zeros(99)]
    assert share_kept(teacher - 0.3, teacher, teacher - 30).kept == pytest.approx(0.99)
