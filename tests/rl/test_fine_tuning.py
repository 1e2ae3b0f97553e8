"""PPO on students that have memory, a history, noise or delay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.core.rollout import Actor, RolloutState, unroll
from pdjax.distillation.students import StudentSpec
from pdjax.policy.heads import Head
from pdjax.policy.normalizer import Moments
from pdjax.policy.spaces import Box
from pdjax.rl import replaying
from support.probes import Noise


class Recall(Noise):
    """Pays for repeating the first input of the step before, which is also the second input."""

    def __init__(self):
        def reward(obs, action):
            return -jnp.square(action[0] - obs[1])

        super().__init__(Box.between(-4, 4, (1,)), reward, steps=7, size=2)

    def _draw(self, keys):
        return super()._draw(keys).at[:, 1].set(0)

    def _advance(self, state, action, active):
        outcome = super()._advance(state, action, active)
        return outcome._replace(obs=outcome.obs.at[:, 1].set(state.obs[:, 0]))


ENV = Recall()
STUDENTS = {
    "gru": {"memory": "gru", "memory_size": 8},
    "lstm": {"memory": "lstm", "memory_size": 8, "history": 2, "observation_noise": 0.1},
    "history": {"history": 2, "observation_noise": 0.1},
    "delay": {"observation_delay": 1},
}


def blind(kind):
    """Untrained, and without the input that has the answer."""
    config = pdjax.SupervisedConfig(student_obs=(0,), hidden=(8,), **STUDENTS[kind])
    spec = StudentSpec([Head(ENV.action_space)], ENV, config)
    return spec.new_policy(jax.random.key(0), Moments.empty(1).normalizer())


@pytest.mark.parametrize("kind", ["lstm", "history"])
def test_the_same_weights_answer_recorded_steps_as_they_did(kind):
    @jax.jit
    def both(policy):
        def act(key, obs, memory):
            prediction, given, memory = replaying.answer(key, policy, obs, memory)
            return prediction.action, memory, (prediction.location, given)

        actor = Actor(act, replaying.initial_memory(policy, 3))
        keys, length = jax.random.split(jax.random.key(0), 3), replaying.sequence_length(policy, 24)
        state = RolloutState.before_start(ENV, keys, actor.initial_memory)
        _, played = unroll(keys[0], actor, ENV, state, 24)
        steps = *played.extras, jnp.roll(played.step.done, 1, axis=0)
        answers, given, after_end = replaying.in_sequences(steps, length)
        again = replaying.replayed(policy, given, after_end, length).location
        return replaying.as_rows(answers, length), again

    np.testing.assert_allclose(*both(blind(kind)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gru", "delay"])
def test_ppo_teaches_a_blind_student_to_recall(kind):
    student = blind(kind)
    options = {"max_samples": 100_000, "optimizer": "adam", "learning_rate": 0.01, "gamma": 0.0}
    result = pdjax.train("ppo", ENV, init=student, critic_hidden=(8,), progress=False, **options)
    assert result.mean > -2  # Without recall it is -6 at best; a delay's first step costs 1.
    assert (result.policy.view, result.policy.sensors) == (student.view, student.sensors)


def test_other_learners_refuse_such_a_student():
    with pytest.raises(pdjax.InputError, match="Use ppo"):
        pdjax.train("sac", ENV, init=blind("gru"))
