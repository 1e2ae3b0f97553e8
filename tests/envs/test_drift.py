"""Statistics that change as an environment is played favour no player and no moment."""

import collections

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import pdjax
from support.host_tasks import BRIEF, TEACHER, Slide, plain_loop, slide_like


def test_a_teacher_keeps_all_of_its_own_normalised_reward():
    teacher = pdjax.demo_teacher()
    result = pdjax.compare(
        teacher,
        teacher,
        lambda: wrappers.NormalizeReward(gym.make("Pendulum-v1", max_episode_steps=20)),
    )
    assert result.kept == 1


class Centred(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.recent = collections.deque(maxlen=300)

    def reward(self, reward):
        self.recent.append(reward)
        return reward - np.mean(self.recent)


class Curriculum(gym.Wrapper):
    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        self.unwrapped.g = 0.002 * self.episodes
        return super().reset(**options)


def in_a_closure(env):
    total = 0.0

    def scaled(reward):
        nonlocal total
        total += abs(reward)
        return 100 * reward / (100 + total)

    return wrappers.TransformReward(env, scaled)


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeReward,
        Curriculum,
        *(
            pytest.param(wrap, marks=pytest.mark.slow)
            for wrap in (wrappers.NormalizeObservation, Centred, in_a_closure)
        ),
    ],
)
def test_every_player_meets_the_statistics_of_the_teachers_own_loop(wrap):
    env, reference = wrap(Slide()), wrap(Slide())
    expected = plain_loop(reference, 100)
    for given in (env, lambda: wrap(Slide())):
        result = pdjax.compare(TEACHER, TEACHER, given)
        np.testing.assert_allclose(result.teacher.returns, expected, rtol=1e-4, atol=1e-4)
        np.testing.assert_array_equal(result.student.returns, result.teacher.returns)
        assert "statistics that changed" in str(result)
    np.testing.assert_allclose(plain_loop(env, 3), plain_loop(reference, 3), rtol=1e-4, atol=1e-4)


def test_a_later_stage_is_validated_on_the_same_statistics():
    result = pdjax.distill(TEACHER, Curriculum(Slide()), **BRIEF | {"patience": None})
    assert result.log[-1].validation_kept == pytest.approx(1, abs=0.05)


def test_trained_normalisers_are_left_as_they_are():
    env = wrappers.NormalizeReward(inner := wrappers.NormalizeObservation(Slide()))
    plain_loop(env, 20)
    before = inner.obs_rms.mean.item(), inner.obs_rms.count, env.return_rms.var.item()
    pdjax.distill(TEACHER, env, diagnose=False, **BRIEF)
    assert (inner.obs_rms.mean.item(), inner.obs_rms.count, env.return_rms.var.item()) == before
    assert env.update_running_mean and inner.update_running_mean


def test_players_take_turns_at_a_task_that_changes_in_itself():
    def start(self):
        self.g += 0.001
        return self.np_random.uniform(-2, 2)

    result = pdjax.compare(TEACHER, TEACHER, slide_like(start=start)())
    assert result.student.mean == pytest.approx(result.teacher.mean, rel=0.005)
    assert result.teacher.returns[-20:].mean() < 1.5 * result.teacher.returns[:20].mean()
