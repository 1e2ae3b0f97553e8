"""Vector environments, against plain loops and a task whose every step is known beforehand."""

import sys
import types

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector

import pdjax
from support.host_tasks import BRIEF, TEACHER, Slide, assert_plays_as_a_plain_loop, slide_like

NEXT, SAME, DISABLED = AutoresetMode


def _step_until_near(self, action):
    obs, reward, _, truncated, info = Slide.step(self, action)
    return obs, reward, abs(obs[0]) < 0.2, truncated, info


Uneven = slide_like(step=_step_until_near)  # Its episodes have one to four steps.


class Countdown(VectorEnv):
    """Shows the steps that remain and pays 1 for each. It ignores a `reset_mask`, unless disabled.

    Episodes take 1 or 9 steps, with equal chances.
    """

    single_observation_space, single_action_space = Slide.observation_space, Slide.action_space
    max_episode_steps = 9

    def __init__(self, num_envs, mode, declared=True, gives_final=True):
        self.num_envs, self.mode, self.gives_final = num_envs, mode, gives_final
        self.metadata = {"autoreset_mode": mode} if declared else {}
        self.left = np.zeros((num_envs, 1), np.float32)

    def start(self, rows):
        self.left[rows, 0] = self.np_random.choice([1, 9], rows.sum())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        everyone = np.ones(self.num_envs, bool)
        self.start(options["reset_mask"] if options and self.mode is DISABLED else everyone)
        return self.left, {}

    def step(self, actions):
        assert actions.shape == (self.num_envs, 1)
        running = self.left[:, 0] > 0
        assert running.all() or self.mode is NEXT
        self.left -= 1
        self.start(~running)
        done, info = self.left[:, 0] == 0, {}
        if self.mode is SAME:
            info = {"final_obs": self.left.copy()} if self.gives_final and done.any() else {}
            self.start(done)
        return self.left, running * 1.0, done, np.zeros_like(done), info


def assert_counts_down(dataset, samples, last=0):
    left, after = dataset.observations[:, 0], dataset.next_observations[:, 0]
    assert len(left) == samples
    np.testing.assert_array_equal(dataset.rewards, 1)
    np.testing.assert_array_equal(dataset.terminations, left == 1)
    np.testing.assert_array_equal(after, np.where(left == 1, last, left - 1))
    np.testing.assert_array_equal(left[1:][left[:-1] > 1], after[:-1][left[:-1] > 1])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda env: env, gym.vector.VectorWrapper])
def test_returns_are_those_of_a_plain_loop(mode, wrap):
    env = wrap(SyncVectorEnv([Uneven] * 3, autoreset_mode=mode))
    episodes = int(np.random.default_rng(len(mode.value)).integers(1, 40))
    result = assert_plays_as_a_plain_loop(env, Uneven(), episodes)
    assert not result.faulty_episodes and not env.closed


@pytest.mark.parametrize("mode", AutoresetMode)
def test_datasets_have_true_final_observations_and_no_resets(mode):
    assert_counts_down(pdjax.collect(TEACHER, Countdown(3, mode), samples=1000), 1000)
    single = SyncVectorEnv([Uneven] * 3, autoreset_mode=mode)
    for env in (single, gym.vector.VectorWrapper(single)):
        steps = pdjax.collect(TEACHER, env, samples=500)
        assert len(steps) == 500
        np.testing.assert_allclose(steps.next_observations, steps.observations / 2, rtol=1e-5)
        np.testing.assert_allclose(steps.rewards, -abs(steps.next_observations[:, 0]), rtol=1e-5)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_are_not_favoured(mode):
    env = Countdown(3, mode)
    first, again, other = (pdjax.evaluate(TEACHER, env, episodes=300, seed=x) for x in (0, 0, 1))
    assert set(first.returns) == {1, 9} and abs(first.mean - 5) < 0.7
    np.testing.assert_array_equal(first.returns, first.lengths)
    np.testing.assert_array_equal(first.returns, again.returns)
    assert not np.array_equal(first.returns, other.returns)


def test_rows_that_differ_play_equally_often():
    def paying(amount):
        return lambda: gym.wrappers.TransformReward(Slide(), lambda _: amount)

    env = SyncVectorEnv([paying(0), paying(1), paying(2)])
    returns = pdjax.evaluate(TEACHER, env, episodes=30).returns
    np.testing.assert_array_equal(np.sort(returns), np.repeat([0, 8, 16], 10))


def test_a_mode_that_is_not_declared_is_checked():
    for mode in (NEXT, SAME):
        env = Countdown(3, mode, declared=False)
        assert_counts_down(pdjax.collect(TEACHER, env, samples=100), 100)
    env = Countdown(3, SAME, declared=False, gives_final=False)
    with pytest.raises(pdjax.InputError, match="autoreset_mode"):
        pdjax.collect(TEACHER, env, samples=100)


def test_isaac_labs_style_with_tensors(monkeypatch):
    class Tensor:
        device = "cuda:0"

        def __init__(self, array, device="cuda:0"):
            assert device == self.device
            self.array = array

        def detach(self):
            return self

        def cpu(self):
            return self.array

    class Isaac(gym.Env):
        num_envs, max_episode_length = 3, 9
        single_observation_space, single_action_space = Slide.observation_space, Slide.action_space
        inner = Countdown(3, SAME, gives_final=False)

        def reset(self, *, seed=None, options=None):
            return Tensor(self.inner.reset(seed=seed)[0]), {}

        def step(self, actions):
            return *map(Tensor, self.inner.step(actions.array)[:4]), {"log": {}}

    monkeypatch.setitem(
        sys.modules, "torch", types.SimpleNamespace(Tensor=Tensor, as_tensor=Tensor)
    )
    env = pdjax.make_env(gym.wrappers.OrderEnforcing(Isaac()))
    assert_counts_down(pdjax.collect(TEACHER, env, samples=100), 100, last=1)
    assert env.max_episode_steps == 9 and "final_obs" in env.notes[0]


def test_fitted_normalisers_are_frozen():
    env = vector.NormalizeObservation(SyncVectorEnv([Slide] * 3))
    env.obs_rms.update(np.float32([[-1], [1]] * 5000))
    count = env.obs_rms.count
    assert_plays_as_a_plain_loop(env, Slide())
    assert env.obs_rms.count == count and env.update_running_mean


def test_a_rollout_may_be_wider_or_narrower_than_the_environment():
    env = pdjax.make_env(Countdown(3, DISABLED))
    played = pdjax.rollout(jax.random.key(0), TEACHER, env, steps=30, num_envs=4)
    np.testing.assert_array_equal(played.step.final_obs, played.obs - 1)
    assert played.obs.shape == (30, 4, 1)
    state = env.reset(jax.random.split(jax.random.key(0), 1))
    for _ in range(12):
        state, step = env.step(state, jnp.zeros((1, 1)))
        assert step.reward == 1
    with pytest.raises(pdjax.InputError, match="at most 3"):
        env.reset(jax.random.split(jax.random.key(0), 4))


def test_distilling_counts_no_reset_as_a_fault():
    env = gym.vector.VectorWrapper(SyncVectorEnv([Uneven] * 3))
    result = pdjax.distill(TEACHER, env, **BRIEF)
    assert result.kept > 0.95 and result.plan.num_envs == 3
    assert not any("NaN" in note for note in result.notes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_gymnasiums_own_kinds():
    teacher = pdjax.demo_teacher()
    env = gym.make_vec("Pendulum-v1", 3, "async", vector_kwargs={"context": "spawn"})
    assert pdjax.make_env(env).max_episode_steps == 200
    expected = pdjax.evaluate(teacher, gym.make("Pendulum-v1"), episodes=5).returns
    np.testing.assert_allclose(pdjax.evaluate(teacher, env, episodes=5).returns, expected, 1e-3)
    env.close()
    with pytest.raises(pdjax.InputError, match="closed"):
        pdjax.make_env(env)
    env = gym.make_vec("CartPole-v1", 300)  # Its own class, and wide.
    balance = pdjax.from_function(lambda obs: jnp.int32(obs[2] + obs[3] > 0), pdjax.make_env(env))
    result = pdjax.distill(balance, env, hidden=(16,), max_samples=160_000, progress=False)
    assert result.kept > 0.9 and result.plan[:2] == ("wide", 300)
