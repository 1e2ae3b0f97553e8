"""Each disturbance against what it must do, worked out by hand."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pdjax
from pdjax.envs.disturbances.kinds import (
    ACTION,
    FRICTION,
    KINDS,
    LATENCY,
    MASS,
    MOTOR,
    NOISE,
    PLAIN,
    PUSH,
    alone,
)
from pdjax.envs.disturbed import DisturbedEnv, kinds_for
from pdjax.evaluation.conditions import Conditions
from pdjax.policy.spaces import Box, Discrete
from support.probes import Corridor, Echo, Noise

# A 2 kg sled on a floor, and a light marker that no push may move.
SLED = """
<mujoco><option timestep="0.01" cone="elliptic"/><worldbody>
  <geom type="plane" size="99 99 1" friction="0.1"/>
  <body><joint name="marker" type="slide" axis="1 0 0"/><geom size=".01" contype="0" conaffinity="0"/></body>
  <body pos="0 0 .1">
    <joint name="x" type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
    <geom type="sphere" size=".1" mass="2" friction="0.1"/>
  </body>
</worldbody><actuator><motor joint="x"/></actuator></mujoco>
"""  # noqa: E501


class Sled(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(SLED)
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        mujoco.mj_resetData(self.model, self.data)
        return np.float32(self.data.qvel), {}

    def step(self, action):
        self.data.ctrl = action
        mujoco.mj_step(self.model, self.data)
        return np.float32(self.data.qvel), 0.0, False, False, {}


def sled(engine):
    if engine == "gymnasium":
        return pdjax.make_env(lambda: gym.wrappers.TimeLimit(Sled(), 150))
    functions = {"reset": lambda data, key: {"qpos": data.qpos}, "observe": lambda x: x.qvel}
    return pdjax.MujocoTask(SLED, max_episode_steps=150, engine=engine, **functions)


@jax.jit
def steps(env, actions):
    """The noisy and the true observation after each of the time-major actions."""

    def step(state, action):
        state, _ = env.advance(state, action, jnp.ones(len(action), bool))
        return state, (state.obs, env.true_obs(state))

    keys = jax.random.split(jax.random.key(0), actions.shape[1])
    return jax.lax.scan(step, env.reset(keys), actions)[1]


def under(env, conditions, spread=1.0):
    disturbed = DisturbedEnv(env)
    disturbed.spread = disturbed.spread + np.float32(spread)
    return disturbed.under(Conditions(tuple(conditions)).given(np.arange(len(conditions))))


@pytest.mark.usefixtures("loose_broadcasting")
@pytest.mark.parametrize(
    "engine", ["mujoco", "gymnasium", pytest.param("mjx", marks=pytest.mark.slow)]
)
def test_a_sled_obeys_newton_under_each_change(engine):
    env, rows = sled(engine), [(MASS, 0.25), (FRICTION, 0.5), (MOTOR, -0.25), (PUSH, 1.0)]
    assert env.physical_kinds == (PUSH, MASS, FRICTION, MOTOR)
    forces = jnp.full((60, 5, 1), 10.0)
    speeds = np.asarray(steps(under(env, [PLAIN, *(alone(*x) for x in rows)]), forces)[0])
    _, forward, upward = (speeds[48, :4] - speeds[18, :4]).T  # A sliding body hops a little.
    pull, friction = np.array([10 / 2, 10 / 2.5, 10 / 2, 7.5 / 2]), np.array([1, 1, 1.5, 1]) / 10
    np.testing.assert_allclose(forward, 0.3 * pull - friction * (0.3 * 9.81 + upward), atol=1e-3)
    pushed = speeds[:, 4, 1] - speeds[:, 0, 1]
    assert not pushed[:49].any() and 0.05 < abs(pushed[49]) <= 1.001
    assert not speeds[..., 0].any()
    if engine != "mjx":  # The simulations that were changed now serve the plain task.
        np.testing.assert_array_equal(steps(env, forces)[0][:, 1], speeds[:, 0])


def test_a_users_model_is_restored_even_if_its_step_raises():
    class Breaks(Sled):
        def step(self, action):
            seen.append(self.model.body_mass[2])
            raise KeyError("broken")

    seen, own = [], Breaks()
    env = under(pdjax.make_env(own), [alone(MASS, 0.5)])
    with pytest.raises(KeyError, match="broken"):
        env.advance(env.reset(jax.random.key(0)[None]), jnp.ones((1, 1)), jnp.ones(1, bool))
    assert (seen, own.model.body_mass[2]) == ([3], 2)


def test_latency_noise_and_offsets_on_a_task_that_shows_its_action():
    ramp = jnp.broadcast_to(jnp.arange(1.0, 401)[:, None, None] / 100, (400, 6, 2))
    rows = [(LATENCY, 2), (LATENCY, 0.25), (NOISE, 0.2), (ACTION, 0.2), (ACTION, 10)]
    env = under(Echo(steps=400), [PLAIN, *(alone(*x) for x in rows)], spread=2.0)
    noisy, true = map(np.asarray, steps(env, ramp))
    sent, taken = np.asarray(ramp[:, 0, 0]), true[..., 1]
    np.testing.assert_array_equal(noisy[:, 0], steps(Echo(steps=400), ramp)[0][:, 0])
    np.testing.assert_array_equal(taken[:, 1], np.r_[sent[0], sent[0], sent[:-2]])
    np.testing.assert_allclose(taken[1:, 2], sent[1:] - 0.0025, atol=1e-6)
    np.testing.assert_array_equal(taken[:, 3], sent)
    np.testing.assert_allclose((noisy - true).std((0, 2)), [0, 0, 0, 0.4, 0, 0], atol=0.03)
    offsets = (taken[:, 4] - sent).reshape(-1, 4)
    assert offsets.std(1).max() < 1e-6 and offsets.std() == pytest.approx(0.4, rel=0.2)
    assert np.abs(taken[:, 5]).max() == 10


def test_choices_are_replaced_or_late_by_chance():
    sent = np.arange(2000) % 5 + 1
    choices = jnp.broadcast_to(jnp.int32(sent)[:, None, None], (2000, 2, 2))
    env = under(Echo(Discrete((5, 5), 1), steps=2000), [alone(ACTION, 0.5), alone(LATENCY, 0.3)])
    replaced, late = np.asarray(steps(env, choices)[1])[..., 1].T
    assert set(replaced) == {1, 2, 3, 4, 5}
    assert np.mean(replaced != sent) == pytest.approx(0.5 * 0.8, abs=0.05)
    assert ((late == sent) | (late == np.roll(sent, 1))).all()
    assert np.mean(late != sent) == pytest.approx(0.3, abs=0.04)


def test_training_mixes_plain_episodes_with_conditions_within_the_limits():
    limits = np.array([[0, 0, 0, 0, -0.2, 0, 0], [0.5, 0, 1, 0, 0.1, 0, 0]], np.float32)
    env = DisturbedEnv(Noise(), limits)
    state = env.reset(jax.random.split(jax.random.key(0), 2000))
    drawn = np.asarray(jax.jit(env.step)(state, jnp.zeros((2000, 2)))[0].inner.condition)
    np.testing.assert_allclose([drawn.min(0), drawn.max(0)], limits, atol=0.01)
    assert 0.25 < np.mean(~drawn.any(1)) < 0.5


@pytest.mark.parametrize(
    ("task", "lacking"),
    [
        ("Hopper-v5", ""),
        ("Reacher-v5", "push friction"),  # Its target slides, and nothing collides.
        (Corridor, "push mass friction motor"),
    ],
)
def test_a_task_takes_the_kinds_that_mean_something_in_it(task, lacking):
    assert {x.name for x in set(KINDS) - set(kinds_for(pdjax.make_env(task)))} == {*lacking.split()}


def test_observations_without_real_vectors_take_no_noise():
    env = Noise()
    env.observation_space = Box((4, 4, 2))
    assert kinds_for(env) == (ACTION, LATENCY)


def test_a_change_and_a_pair_of_factors_mean_the_same():
    assert pdjax.Disturbances(mass=0.2) == pdjax.Disturbances(mass=[0.8, 1.2], push=0)
    assert repr(pdjax.Disturbances(push=1, noise=True)) == "Disturbances(noise=True, push=1.0)"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mass": 1.2}, r"such as \(0.8, 1.2\)"),
        ({"mass": (1.2, 0.8)}, "the least factor and the greatest"),
        ({"friction": (0, 1)}, "A factor of friction"),
        ({"push": -1}, "push must be a finite number from 0"),
        ({"noise": float("nan")}, "noise must be"),
        ({"latency": 9}, "from 0 to 8"),
        ({"push": "hard"}, "not 'hard'"),
    ],
)
def test_bad_strengths_are_refused(fields, message):
    with pytest.raises(pdjax.InputError, match=message):
        pdjax.Disturbances(**fields)
