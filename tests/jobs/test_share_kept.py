"""Tasks on which the plain share of the lead over random actions would flatter a student."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.envs.base import Outcome
from pdjax.policy.origin import Origin
from pdjax.policy.spaces import Box
from support.common import QUICK
from support.probes import Noise

OPTIONS = QUICK | {"progress": False, "diagnose": False, "disturb": False}


class Plant(Noise):
    """x becomes 1.2 x + u + noise, for a cost of x squared. Random actions let it run away."""

    def __init__(self, bound):
        super().__init__(Box.between(-bound, bound, (1,)), steps=60, size=1)

    def _advance(self, state, action, active):
        noise = super()._advance(state, action, active)
        later = 1.2 * state.obs + action + 0.3 * noise.obs
        return Outcome((), later, -jnp.square(state.obs[:, 0]), noise.terminated)


def gain(value, env):
    return pdjax.from_function(lambda obs: -value * obs, env)


def test_a_student_that_costs_several_times_as_much_keeps_little():
    env = Plant(10)
    result = pdjax.compare(gain(0.25, env), gain(1.2, env), env)
    teacher, student = result.teacher.mean, result.student.mean
    assert result.random.mean < -1e9 and student < 6 * teacher
    assert result.floor == pytest.approx(11 * teacher)
    assert result.kept == pytest.approx(1 - (student - teacher) / (10 * teacher))
    assert result.kept_interval[1] < 0.6 and "over a floor of" in str(result)


def test_training_goes_on_while_the_student_trails_whatever_the_bounds():
    env = Plant(1e6)
    result = pdjax.distill(gain(1.2, env), env, **OPTIONS | {"updates_per_round": 2})
    assert result.student.mean < 2 * result.teacher.mean
    assert result.kept < 0.9 and result.stop_reason == "max_samples was reached"


def test_shrink_does_not_pass_a_student_that_lets_a_plant_drift():
    env = Plant(10)
    teacher = gain(1.2, env)
    options = {"first_stage_rounds": 8, "updates_per_round": 16, "observation_noise": 0.7}
    result = pdjax.shrink(teacher, env, hidden=(), progress=False, **options)
    assert result.random.mean < -1e9 and 10 * result.teacher.mean < result.student.mean
    assert not result.met and not any(trial.passed for trial in result.log)


def costs(obs, action):
    """An action above 0.9 breaks the simulator."""
    return jnp.where(action[0] > 0.9, jnp.nan, -1 - jnp.square(action[0]))


BREAKABLE = Noise(Box.between(-1, 1, (1,)), costs)


def constant(value):
    return pdjax.from_function(lambda obs: jnp.array([value]), BREAKABLE)


def test_breaking_the_simulator_is_no_better_than_random_actions():
    random = -5 * (1 + (1 + 0.9**3) / 3 / 1.9)  # Of its episodes that broke nothing.
    result = pdjax.compare(constant(1.0), constant(0.0), BREAKABLE)
    assert result.student.faulty_episodes == 100
    assert result.student.mean == pytest.approx(random, abs=0.3)
    assert result.kept == pytest.approx(0, abs=0.02)
    assert pdjax.evaluate(constant(1.0), BREAKABLE).mean == pytest.approx(random, abs=0.5)


def test_a_task_that_is_never_finite_has_no_return():
    with pytest.raises(pdjax.InputError, match="in its first step"):
        pdjax.evaluate(constant(0.0), Noise(BREAKABLE.action_space, lambda obs, x: jnp.inf * x[0]))


def test_costs_too_large_for_a_float_still_give_a_share():
    env = Noise(BREAKABLE.action_space, lambda obs, x: -1 - 3e38 * jnp.minimum(9 * x[0] ** 2, 1))
    assert pdjax.compare(constant(0.0), constant(0.0), env).kept == 1


COPYING = Noise(Box.between(-3, 3, (1,)), lambda obs, action: 4 - jnp.square(action[0] - obs[0]))


def recorded(sign, returns):
    """Copying its input earns 20, random actions about 0, and the opposite about 0."""
    policy = pdjax.from_function(lambda obs: sign * obs[:1], COPYING)
    return policy.replace(origin=Origin(tuple(returns), (5,) * len(returns), "statistics.pkl"))


RECORD = np.linspace(18, 22, 10)


@pytest.mark.parametrize("job", ["distill", "shrink", "sweep"])
def test_a_teacher_far_below_its_record_stops_the_job_before_training(job, chunks):
    with pytest.raises(pdjax.InputError, match=r"records 20.*statistics\.pkl.*check_teacher=False"):
        getattr(pdjax, job)(recorded(-1, RECORD), COPYING, hidden=(), progress=False)
    assert chunks.count == 0


def test_an_evaluation_says_if_it_is_far_below_the_record():
    assert "its file records 20" in str(pdjax.evaluate(recorded(-1, RECORD), COPYING))
    assert "its file records" not in str(pdjax.evaluate(recorded(1, RECORD), COPYING))


def test_a_teacher_far_below_its_record_gives_no_dataset_unless_asked():
    with pytest.raises(pdjax.InputError, match="its file records 20"):
        pdjax.collect(recorded(-1, RECORD), COPYING, samples=10)
    assert len(pdjax.collect(recorded(-1, RECORD), COPYING, samples=10, check_teacher=False)) == 10


def test_a_teacher_below_its_record_teaches_on_request_and_the_report_says_so():
    result = pdjax.distill(recorded(-1, RECORD), COPYING, check_teacher=False, **OPTIONS)
    assert "but its file records 20" in str(result) and "statistics.pkl" in str(result)
    assert "matched" not in result.stop_reason


def test_a_teacher_with_a_third_of_its_record_is_checked_at_no_cost():
    checked, plain = (
        pdjax.distill(recorded(1, 3 * RECORD), COPYING, check_teacher=flag, **OPTIONS)
        for flag in (True, False)
    )
    assert checked.plan == plain.plan and checked.kept == plain.kept > 0.99


def test_matched_is_said_only_if_the_reported_episodes_agree(monkeypatch):
    teacher = recorded(1, ())
    assert pdjax.distill(teacher, COPYING, **OPTIONS).stop_reason.endswith("matched the teacher")
    ruined = lambda job, state: jax.tree.map(jnp.zeros_like, best(job, state))  # noqa: E731
    best = pdjax.jobs.stages.StagedJob.final_policy
    monkeypatch.setattr(pdjax.jobs.stages.StagedJob, "final_policy", ruined)
    assert "but the reported episodes do" in pdjax.distill(teacher, COPYING, **OPTIONS).stop_reason
