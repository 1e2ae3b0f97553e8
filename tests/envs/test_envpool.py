"""envpool's tasks, by name and as objects."""

import jax
import numpy as np
import pytest

import pdjax
from pdjax.envs.host import envpools

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
TEACHER = pdjax.demo_teacher()


def pendulum(**kwargs):
    return pdjax.make_env("envpool:Pendulum-v1", max_episode_steps=10, **kwargs)


def given(**kwargs):
    return envpool.make_gymnasium("Pendulum-v1", num_envs=4, max_episode_steps=10, **kwargs)


def plain_loop(pool, episodes_of_each_row):
    returns = np.zeros((episodes_of_each_row, len(pool)))
    for earned in returns:
        obs, _ = pool.reset()
        for _ in range(10):
            obs, reward, *_ = pool.step(np.asarray(TEACHER.act(obs)))
            earned += reward
    return returns.ravel()


def test_a_named_pool_gives_distinct_episodes_that_the_seed_decides():
    env = pendulum(num_envs=4)
    first, again, other = (pdjax.evaluate(TEACHER, env, episodes=50, seed=x) for x in (0, 0, 1))
    np.testing.assert_array_equal(first.returns, again.returns)
    assert len({*first.returns, *other.returns}) == 100
    assert first.engine == "envpool" and set(first.lengths) == {10}


def test_players_share_their_starts_however_the_pool_is_built(monkeypatch):
    whole = pdjax.evaluate(TEACHER, pendulum(num_envs=4), episodes=100)
    monkeypatch.setattr(envpools, "_LARGE_BYTES", -np.inf)  # One pool for each row.
    result = pdjax.compare(TEACHER, TEACHER, pendulum(num_envs=4))
    np.testing.assert_array_equal(result.student.returns, result.teacher.returns)
    np.testing.assert_array_equal(result.student.returns, whole.returns)


def test_an_object_earns_what_it_does_in_a_plain_loop():
    result = pdjax.evaluate(TEACHER, given(seed=3), episodes=12)
    expected = plain_loop(given(seed=3), 3)
    np.testing.assert_allclose(np.sort(result.returns), np.sort(expected), rtol=1e-4)
    assert "different starts" in result.notes[0]


def test_episodes_that_end_are_reset_without_a_step():
    env = pdjax.make_env("envpool:CartPole-v1")
    left = pdjax.from_function(lambda obs: np.int32(0), env)
    played = pdjax.rollout(jax.random.key(0), left, env, steps=40, num_envs=3)
    ended = np.asarray(played.step.terminated)
    assert ended.sum() >= 9 and np.all(played.step.reward == 1)
    assert np.all(np.abs(played.step.final_obs[ended][:, 2]) > 0.2)
    assert np.all(np.abs(played.obs[1:][ended[:-1]]) <= 0.05)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pdjax.make_env("envpool:Pendulm-v1"), "Did you mean Pendulum-v1"),
        (lambda: pendulum(gravity=1), "cannot build"),
        (lambda: pendulum(seed=1), "sets envpool's seed itself"),
        (lambda: pendulum(num_envs=0), "num_envs"),
        (lambda: pdjax.make_env(given(batch_size=2)), "without a batch_size"),
        (lambda: pdjax.make_env(envpool.make_dm("Pendulum-v1")), "env_type"),
    ],
)
def test_what_cannot_be_played_is_refused(build, message):
    with pytest.raises(pdjax.InputError, match=message):
        build()
