import copy
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.policy.origin import Origin
from pdjax.policy.spaces import Box
from support.probes import Noise, Poisoned

# Each of five steps pays the action less 3, and noise that all policies share.
PAYS_THE_ACTION = Noise(Box.between(-1, 1, (1,)), lambda obs, action: action[0] - 3 + obs[0])


def constant(value, env=PAYS_THE_ACTION):
    return pdjax.from_function(lambda obs: jnp.array([value]), env)


def test_share_kept_is_right_for_negative_returns_and_uses_the_same_starts():
    result = pdjax.compare(constant(0.6), constant(0.8), PAYS_THE_ACTION, episodes=2010)
    np.testing.assert_allclose(result.teacher.returns - result.student.returns, 1, atol=1e-5)
    assert len(np.unique(result.teacher.returns)) > 2000
    assert result.teacher.interval[0] < -11 < result.teacher.interval[1]
    assert result.kept_interval[0] < 0.75 < result.kept_interval[1]
    assert np.ptp(result.kept_interval) < 0.01
    assert result.student.lengths.tolist() == [5] * 2010


def test_kept_is_nan_and_explained_when_the_teacher_is_no_better_than_random():
    result = pdjax.compare(constant(0.5), constant(-0.1), PAYS_THE_ACTION)
    assert np.isnan([result.kept, *result.kept_interval]).all()
    assert "not clearly better than random" in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["kept"] is None


def test_several_teachers_count_by_their_mean():
    result = pdjax.compare(constant(0.7), [constant(0.5), constant(0.9)], PAYS_THE_ACTION)
    assert result.kept == pytest.approx(1, abs=1e-5)


def test_an_episode_is_decided_by_seed_and_number_alone():
    policy = constant(0.0)
    few, many, other = (
        pdjax.evaluate(policy, PAYS_THE_ACTION, episodes=episodes, seed=seed).returns
        for episodes, seed in [(7, 1), (120, 1), (120, 2)]
    )
    np.testing.assert_array_equal(few, many[:7])
    assert not np.isin(other, many).any()


def test_sampling_is_evaluated_on_request():
    env = Noise(Box.between(-9, 9, (1,)), lambda obs, action: action[0] ** 2)
    policy = pdjax.from_function(lambda obs: (0.0, 0.0), env, offers="gaussian")
    assert pdjax.evaluate(policy, env).mean == 0
    sampled = pdjax.evaluate(policy, env, episodes=1000, deterministic=False)
    assert sampled.mean == pytest.approx(5, rel=0.06)


def test_the_report_counts_the_actions_that_pdjax_clipped():
    policy = pdjax.from_function(lambda obs: jnp.where(obs[:1] > 0, 5, -1), PAYS_THE_ACTION)
    result = pdjax.evaluate(policy, PAYS_THE_ACTION)
    (note,) = result.notes
    assert int(re.search(r"clipped .* in (\d+) of 500 steps", note)[1]) in range(215, 285)
    assert not pdjax.evaluate(constant(1.0), PAYS_THE_ACTION).notes


def test_a_nan_ends_its_episode_and_is_reported():
    env = Poisoned(Box.between(-1, 1, (1,)), lambda obs, action: 1 + 0 * obs[0])
    result = pdjax.evaluate(constant(0.0, env), env)
    assert result.faulty_episodes == np.sum(result.returns < 5) > 10
    assert f"cut short {result.faulty_episodes}" in str(result)


def test_a_policy_is_not_normalised_twice():
    env = copy.copy(pdjax.make_env("Pendulum-v1"))
    env.wrappers = ("VecNormalize", "DummyVecEnv")
    policy = pdjax.demo_teacher().replace(origin=Origin(normalizer_file="vecnormalize.pkl"))
    with pytest.raises(pdjax.InputError, match=r"vecnormalize\.pkl.*inside that wrapper"):
        pdjax.evaluate(policy, env)
