"""Tasks that pay nothing are judged by action error and episode length."""

import json

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from support.host_tasks import BRIEF, STEPS, TEACHER, Slide, slide_like


def paying(reward):
    def step(self, action):
        obs, _, terminated, truncated, info = Slide.step(self, action)
        return obs, reward(self), terminated, truncated, info

    return slide_like(step=step)


Unpaid = paying(lambda env: None)


def test_the_error_is_measured_on_the_students_own_states():
    # It stays at its start, which is uniform in [-2, 2], where the teacher would go half way back.
    still = pdjax.from_function(lambda obs: 0 * obs, pdjax.make_env(Slide))
    result = pdjax.compare(still, TEACHER, Unpaid)
    assert result.action_error == pytest.approx(3**-0.5, rel=0.25) and np.isnan(result.kept)
    assert result.student.mean_length == result.teacher.mean_length == STEPS
    assert "length   mean" in str(result) and "kept  " not in str(result)
    assert json.loads(json.dumps(result.to_dict()))["action_error"] == result.action_error
    assert "none of which earned any reward" in str(pdjax.evaluate(TEACHER, Unpaid))


def test_distilling_stops_once_the_actions_match(tmp_path):
    result = pdjax.distill(TEACHER, Unpaid, **BRIEF | {"max_samples": 100_000})
    assert result.stop_reason == "the student's actions matched the teacher's"
    assert result.action_error < 0.02 and result.log[-1].samples < 5000
    assert "RMS on the student's own states" in str(result)
    assert result.plot().axes[0].get_ylabel() == "action error"


def test_a_rare_reward_is_still_a_reward():
    rare = paying(lambda env: float(env.state[1] == STEPS and env.np_random.random() < 0.05))
    result = pdjax.distill(TEACHER, rare, **BRIEF)
    assert result.teacher.mean > 0 and np.isnan(result.action_error)
    assert all(stage.validation_episodes for stage in result.log)


def test_shrink_and_train_refuse():
    with pytest.raises(pdjax.InputError, match="no share of the return to keep"):
        pdjax.shrink(TEACHER, Unpaid, progress=False)
    env = pdjax.make_env(Unpaid)
    env.has_reward = False
    with pytest.raises(pdjax.InputError, match="no reward to learn from"):
        pdjax.train("ppo", env)


@pytest.mark.slow
def test_a_student_that_cannot_match_stalls_and_its_falls_are_reported():
    def make():
        return gym.wrappers.TransformReward(
            gym.make("CartPole-v1", max_episode_steps=60), lambda _: 0
        )

    teacher = pdjax.from_function(lambda obs: jnp.int32(obs[2] + obs[3] > 0), pdjax.make_env(make))
    result = pdjax.distill(teacher, make, **BRIEF | {"max_samples": 100_000}, student_obs=[0])
    assert result.stop_reason == "validation error stopped improving"
    assert result.student.mean_length < 45 and result.teacher.mean_length == 60
    assert result.action_error > 0.2 and "of choices" in str(result)
