"""The MuJoCo tasks on both engines, step by step against Gymnasium."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdjax
from pdjax.envs.adapters import gymnasium_tasks
from pdjax.envs.mujoco.gymnasium_rules import RULES

NEVER_END = ("HalfCheetah", "Swimmer")
SLOW_TO_COMPILE = ("Hopper-v5", "Swimmer-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v4")
SLOW_TO_COMPILE += ("InvertedPendulum-v5", "InvertedDoublePendulum-v4")
WITH_OPTIONS = [
    ("Ant-v4", {"use_contact_forces": True, "healthy_z_range": (0.3, 0.8)}),
    ("Ant-v4", {"use_contact_forces": True, "contact_force_range": (0, 0)}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "main_body": 2, "frame_skip": 3}),
    ("HalfCheetah-v4", {"exclude_current_positions_from_observation": False}),
    ("HalfCheetah-v5", {"forward_reward_weight": 2.0, "ctrl_cost_weight": 0.3}),
    ("Hopper-v4", {"terminate_when_unhealthy": False, "healthy_reward": 3.0}),
    ("Hopper-v5", {"healthy_state_range": (-2.0, 2.0), "reset_noise_scale": 0.05}),
    ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": (0.01, 0.1)}),
    ("InvertedDoublePendulum-v5", {"healthy_reward": 2.0}),
    ("Swimmer-v5", {"exclude_current_positions_from_observation": False}),
    ("Walker2d-v5", {"xml_file": "walker2d.xml", "healthy_angle_range": (-0.3, 0.3)}),
]


def gymnasium_env(task, kwargs):
    reference = gymnasium_tasks.build(gymnasium_tasks.find_spec(task), kwargs)
    reference.reset(seed=0)
    reference.action_space.seed(0)
    return reference


@pytest.mark.parametrize(
    ("task", "kwargs"), [(f"{name}-v{v}", {}) for name in RULES for v in (4, 5)] + WITH_OPTIONS
)
def test_native_episodes_match_gymnasium(task, kwargs):
    """Only starts are shared, so any difference in the carried state would grow and show."""
    kwargs = kwargs | {"max_episode_steps": 120}
    reference, env = gymnasium_env(task, kwargs), pdjax.make_env(task, engine="mujoco", **kwargs)
    step_once = jax.jit(env.step)
    state, done, ends = jax.jit(env.reset)(jax.random.split(jax.random.key(0), 1)), True, []
    for _ in range(400):
        if done:
            start = env.fields(state)
            reference.reset()
            reference.unwrapped.set_state(*(np.float64(start[k][0]) for k in ("qpos", "qvel")))
            np.testing.assert_allclose(state.obs[0], reference.unwrapped._get_obs(), 1e-5, 1e-5)
        action = reference.action_space.sample()
        obs, reward, terminated, truncated, _ = reference.step(action)
        state, step = step_once(state, action[None])
        step = jax.tree.map(lambda x: np.asarray(x)[0], step)
        np.testing.assert_allclose(step.final_obs, obs, 1e-5, 1e-5)
        assert step.reward == pytest.approx(reward, abs=1e-4)
        assert (step.terminated, step.truncated) == (terminated, truncated)
        done = terminated or truncated
        ends += [terminated] * done
    can_end = not task.startswith(NEVER_END) and kwargs.get("terminate_when_unhealthy", True)
    assert ends and any(ends) == can_end


@pytest.mark.parametrize("name", RULES)
def test_starts_are_drawn_like_gymnasiums(name):
    reference, env = gymnasium_env(f"{name}-v4", {}), pdjax.make_env(f"{name}-v4")
    starts = jax.jit(jax.vmap(env._functions.reset))(jax.random.split(jax.random.key(0), 2000))
    ours = np.hstack([starts["qpos"], starts["qvel"]])
    theirs = np.array([reference.reset() and reference.unwrapped.state_vector() for _ in ours])
    assert np.all(np.abs(ours.mean(0) - theirs.mean(0)) < 0.15 * theirs.std(0))
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.1)


@pytest.mark.usefixtures("loose_broadcasting")
@pytest.mark.parametrize(
    "task",
    [
        "HalfCheetah-v4",
        *(pytest.param(task, marks=pytest.mark.slow) for task in SLOW_TO_COMPILE),
    ],
)
def test_mjx_steps_match_gymnasium(task):
    reference, env, rows = gymnasium_env(task, {}), pdjax.make_env(task, engine="mjx"), []
    names = ("act", "qacc_warmstart", *env._rules.fields)
    for _ in range(120):
        before = {name: np.float32(getattr(reference.unwrapped.data, name)) for name in names}
        action = reference.action_space.sample()
        obs, reward, terminated, _, _ = reference.step(action)
        rows.append((before, action, obs, reward, terminated))
        if terminated:
            reference.reset()
    before, action, obs, reward, terminated = jax.tree.map(lambda *x: np.stack(x), *rows)
    keys, time = jax.random.split(jax.random.key(0), len(rows)), np.zeros(len(rows), "i4")
    state = pdjax.envs.base.EnvState(np.float32(obs), before, keys, time)
    _, step = jax.jit(env.advance)(state, action, time == 0)

    error = (np.abs(step.final_obs - obs) / (1 + np.abs(obs))).max(1)
    if task.startswith(
        ("Ant", "Humanoid")
    ):  # Close to the task, which is not good enough to report.
        assert np.quantile(error, 0.2) < 2e-3
        assert env.exact.engine == "mujoco"
        return
    assert env.exact is env
    assert error.max() < 2e-3
    np.testing.assert_allclose(step.reward, reward, atol=2e-3)
    np.testing.assert_array_equal(step.terminated, terminated)
    assert terminated.any() != task.startswith(NEVER_END)


def test_native_physics_is_pure_and_can_be_vmapped():
    env = pdjax.make_env("Ant-v5", engine="mujoco")
    keys, action = jax.random.split(jax.random.key(0), (2, 3)), jnp.full((3, 8), 0.5)

    def run(keys):
        state = jax.lax.fori_loop(0, 20, lambda _, s: env.step(s, action)[0], env.reset(keys))
        return state.obs

    apart = [jax.jit(run)(row) for row in keys]
    np.testing.assert_array_equal(jax.jit(jax.vmap(run))(keys), apart)
    np.testing.assert_array_equal(jax.jit(run)(keys[0]), apart[0])


def test_returns_come_from_mjx_only_where_it_is_exact():
    assert pdjax.make_env("Swimmer-v4", engine="mjx").exact.engine == "mjx"
    custom = pdjax.make_env("Swimmer-v5", engine="mjx", xml_file="swimmer.xml")
    assert custom.exact.engine == "mujoco"
