"""The classic-control tasks, step by step against Gymnasium."""

import gymnasium as gym
import jax
import numpy as np
import pytest

import pdjax

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
FIELDS = {
    "Acrobot": ("joint_angle1", "joint_angle2", "velocity_1", "velocity_2"),
    "CartPole": ("x", "x_dot", "theta", "theta_dot"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
    "Pendulum": ("theta", "theta_dot"),
}


def swing(name, obs, space):
    """Push along the motion, which reaches the walls and the goals."""
    if name in ("CartPole", "Pendulum") or space.np_random.random() < 0.1:
        return space.sample()
    forward = obs[-1] > 0
    return np.float32([2 * forward - 1]) if name == "MountainCarContinuous" else 2 * int(forward)


@pytest.mark.parametrize(
    ("task", "kwargs"),
    [
        ("Acrobot-v1", {}),
        ("CartPole-v0", {"sutton_barto_reward": True}),
        ("CartPole-v1", {}),
        ("MountainCar-v0", {}),
        ("MountainCarContinuous-v0", {}),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.05, "max_episode_steps": 300}),
        ("Pendulum-v1", {"g": 7.0}),
    ],
)
def test_every_step_matches_gymnasium(task, kwargs):
    reference, env = gym.make(task, **kwargs), pdjax.make_env(task, **kwargs)
    name, rows, time = reference.spec.name, [], 0
    reference.action_space.seed(0)
    anywhere = {"low": -0.6, "high": 0.4} if name.startswith("MountainCar") else None
    obs, _ = reference.reset(seed=0)
    for _ in range(1500):
        before, action = (
            np.float32(reference.unwrapped.state),
            swing(name, obs, reference.action_space),
        )
        obs, reward, terminated, truncated, _ = reference.step(action)
        rows.append((before, time, action, obs, reward, terminated, truncated))
        time += 1
        if terminated or truncated:
            (obs, _), time = reference.reset(options=anywhere), 0
    before, time, action, obs, reward, terminated, truncated = map(
        np.array, zip(*rows, strict=True)
    )

    state = env.reset(jax.random.split(jax.random.key(0), len(rows)))
    inner = state.inner.replace(time=time, **dict(zip(FIELDS[name], before.T, strict=True)))
    after, step = jax.jit(env.step)(state._replace(inner=inner, time=time), action)
    assert env.engine == "gymnax"
    np.testing.assert_allclose(step.final_obs, obs, atol=1e-4)
    np.testing.assert_allclose(step.reward, reward, atol=1e-4)
    np.testing.assert_array_equal(step.terminated, terminated)
    np.testing.assert_array_equal(step.truncated, truncated)
    np.testing.assert_array_equal(after.time == 0, terminated | truncated)
    assert truncated.any() if name == "Pendulum" else terminated.any()
    if name.startswith("MountainCar"):
        assert (obs[:, 0] == np.float32(-1.2)).any()

    starts = np.array([reference.reset()[0] for _ in rows])
    for quantile in (0.05, 0.5, 0.95):
        ours, theirs = (np.quantile(x, quantile, axis=0) for x in (state.obs, starts))
        assert np.all(np.abs(ours - theirs) <= 0.1 * np.ptp(starts, axis=0))


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1"])
def test_a_state_is_drawn_as_gymnasium_draws_it(task, loose_broadcasting):
    env, theirs = pdjax.make_env(task), gym.make(task, render_mode="rgb_array").unwrapped
    state = jax.jit(env.reset)(jax.random.key(0)[None])
    obs = np.asarray(state.obs[0])
    angles = np.arctan2(obs[1::2], obs[:-1:2])  # Where it shows a cosine and a sine.
    shown = {"Pendulum-v1": [angles[0], obs[-1]], "Acrobot-v1": [*angles[:2], *obs[4:]]}
    theirs.reset(seed=1)
    theirs.state = np.array(shown.get(task, obs))
    assert np.mean(env.draw(state) != theirs.render()) < 1e-4
    env.close()
