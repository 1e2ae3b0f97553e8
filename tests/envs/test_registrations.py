"""A name is played as what it is registered as now, and an object as what it is now."""

import os
import subprocess
import sys

import gymnasium as gym
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.classic_control import acrobot, pendulum
from gymnasium.envs.registration import WrapperSpec
from gymnax.wrappers.purerl import GymnaxWrapper

import pdjax
from pdjax.envs.mujoco_drawing import _installed_backend
from pdjax.jobs.pairing import env_for
from support.host_tasks import assert_plays_as_a_plain_loop, register
from support.probes import Noise

pytestmark = pytest.mark.usefixtures("loose_broadcasting")
PENDULUM = gym.spec("Pendulum-v1").entry_point
KEYS = jax.random.split(jax.random.key(0), 2)


def still(env):
    return pdjax.from_function(lambda obs: jnp.zeros(env.action_space.shape), env)


def mean_return(env, policy=None):
    return pdjax.evaluate(policy or still(pdjax.make_env(env)), env, episodes=2).mean


def test_a_subclass_under_a_stock_name_is_played_itself(monkeypatch):
    from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

    class Unpaid(HopperEnv):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 0.0, *rest

    env = pdjax.make_env(register(monkeypatch, "Hopper-v5", Unpaid, max_episode_steps=5))
    assert (env.engine, env.task, mean_return(env)) == ("gymnasium", None, 0)
    with pytest.raises(pdjax.InputError, match="not a task that the mujoco engine was checked"):
        pdjax.make_env("Hopper-v5", engine="mujoco")


def test_registered_arguments_reach_the_fast_engine_and_the_recorded_task(monkeypatch):
    usual = pdjax.make_env("Pendulum-v1")
    with monkeypatch.context() as patch:
        register(patch, "Pendulum-v1", PENDULUM, kwargs={"g": 0.0}, max_episode_steps=7)
        env = pdjax.make_env("Pendulum-v1")
    assert (env.engine, env.max_episode_steps, env == usual) == ("gymnax", 7, False)
    for each in (env, env_for([still(env)])):
        played = pdjax.rollout(KEYS[0], still(each), each, steps=7, num_envs=2)
        np.testing.assert_array_equal(played.step.final_obs[-1, :, 2], played.obs[0, :, 2])
        assert played.step.truncated[-1].all()


def test_the_engine_goes_by_the_class_and_not_the_name(monkeypatch):
    def made(**kwargs):
        register(monkeypatch, "Mine-v0", hopper, kwargs=kwargs, max_episode_steps=5)
        return pdjax.make_env("Mine-v0")

    hopper = gym.spec("Hopper-v5").entry_point
    assert made().engine == "mujoco"
    assert made() == made() != made(healthy_reward=2.0)
    assert made()._rules.v5


CHANGES = {
    "method": lambda patch: patch.setattr(pendulum.PendulumEnv, "_get_obs", lambda _: np.ones(3)),
    "function": lambda patch: patch.setattr(pendulum, "angle_normalize", lambda x: 0 * x),
    "constant": lambda patch: patch.setattr(pendulum, "DEFAULT_X", 0.1),
    "default": lambda patch: patch.setattr(
        pendulum.PendulumEnv.__init__, "__defaults__", (None, 2.0)
    ),
    "wrapper": lambda patch: patch.setattr(
        gym.spec("Pendulum-v1"),
        "additional_wrappers",
        (WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": -1}),),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_patched_task_leaves_the_fast_engine(change, monkeypatch):
    CHANGES[change](monkeypatch)
    env = pdjax.make_env("Pendulum-v1", max_episode_steps=10)
    assert (env.engine, env.task) == ("gymnasium", None)
    reference, teacher = gym.make("Pendulum-v1", max_episode_steps=10), pdjax.demo_teacher()
    assert_plays_as_a_plain_loop(env, reference, 2, teacher, teacher.act)


def test_a_patched_class_attribute_or_a_missing_limit_leaves_the_fast_engine(monkeypatch):
    monkeypatch.setattr(acrobot.AcrobotEnv, "LINK_MASS_1", 2.0)
    register(monkeypatch, "Pendulum-v1", PENDULUM)
    for env in map(pdjax.make_env, ("Acrobot-v1", "Pendulum-v1")):
        assert (env.engine, env.task) == ("gymnasium", None)


def paying(amount):
    from brax.envs.fast import Fast

    class Paying(Fast):
        pay = amount

        def step(self, state, action):
            return super().step(state, action).replace(reward=jnp.float32(self.pay))

    return Paying


@pytest.mark.parametrize("name", ["fast", "mine"])
def test_a_brax_task_registered_again_is_compiled_again(name, monkeypatch):
    from brax import envs

    policy = still(pdjax.make_env("brax:fast"))
    assert str(policy.task) == "brax:fast"
    for amount in (1, 5):
        monkeypatch.setitem(envs._envs, name, paying(amount))
        env = pdjax.make_env(f"brax:{name}", max_episode_steps=10)
        assert mean_return(env, policy) == 10 * amount
    assert (env.task is None) == (name == "fast")


def test_a_changed_object_is_compiled_again():
    task, own = paying(1)(), Noise(reward=lambda obs, action: jnp.ones(()))
    made = pdjax.make_env(task)
    policy, own_policy = still(made), still(own)
    assert (mean_return(task, policy), mean_return(own, own_policy)) == (1000, 5)
    task.pay, own._reward = 5, lambda obs, action: 3 * jnp.ones(())
    assert (mean_return(task, policy), mean_return(made, policy)) == (5000, 5000)
    assert mean_return(own, own_policy) == 15
    assert "cut at 1,000 steps" in made.notes[0]


def test_a_gymnax_task_registered_again_is_another_task(monkeypatch):
    class Doubled(gymnax.environments.Pendulum):
        def step_env(self, *args):
            obs, state, reward, *rest = super().step_env(*args)
            return obs, state, 2 * reward, *rest

    policy = still(pdjax.make_env("gymnax:Pendulum-v1"))
    usual = mean_return("gymnax:Pendulum-v1", policy)
    monkeypatch.setitem(gymnax.registration._registry, "Pendulum-v1", Doubled)
    assert mean_return("gymnax:Pendulum-v1", policy) == pytest.approx(2 * usual)
    assert pdjax.make_env("gymnax:Pendulum-v1").task is None
    assert type(pdjax.make_env("Pendulum-v1")._env) is gymnax.environments.Pendulum


@pytest.mark.slow
def test_a_playground_task_registered_again_is_another_task(monkeypatch):
    suite = pytest.importorskip("mujoco_playground").dm_control_suite
    usual = pdjax.make_env("playground:CartpoleBalance")
    assert usual.task and usual == pdjax.make_env("playground:CartpoleBalance")
    monkeypatch.setitem(suite._envs, "CartpoleBalance", suite._envs["CartpoleSwingup"])
    replaced = pdjax.make_env("playground:CartpoleBalance")
    assert replaced.task is None and replaced != usual


@pytest.mark.parametrize(("length", "batch_size"), [(2000, None), (30, 4)])
def test_a_wrapper_around_braxs_own_keeps_their_time_limit(length, batch_size):
    from brax import envs

    class Paid(envs.Wrapper):
        def step(self, state, action):
            return self.env.step(state, action).replace(reward=jnp.float32(2))

    env = pdjax.make_env(Paid(envs.create("fast", episode_length=length, batch_size=batch_size)))
    policy = pdjax.from_function(lambda obs: jnp.ones(1), env)
    step = pdjax.rollout(KEYS[0], policy, env, steps=length, num_envs=2).step
    assert (env.max_episode_steps, step.reward.sum()) == (length, 2 * 2 * length)
    assert (step.truncated.sum(), step.truncated[-1].sum(), step.terminated.sum()) == (2, 2, 0)
    assert step.final_obs[-1, 0, 0] > step.final_obs[-2, 0, 0]  # And not a fresh start.


def test_a_gymnax_wrapper_is_stepped_as_its_user_would_step_it():
    class Shifted(GymnaxWrapper):
        def step(self, *args):
            obs, *rest = self._env.step(*args)
            return obs + 10, *rest

    def observations(env):
        env = pdjax.make_env((env, params))
        return pdjax.rollout(KEYS[0], still(env), env, steps=3, num_envs=2).obs[1:]

    core, params = gymnax.make("Pendulum-v1")
    plain = observations(core)
    np.testing.assert_array_equal(observations(GymnaxWrapper(core)), plain)
    np.testing.assert_allclose(observations(Shifted(core)), plain + 10, rtol=1e-6)


ROBOT = """
import gymnasium as gym, mujoco, numpy as np
from support.host_tasks import Slide

class Arm(Slide):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode
        model = "<mujoco><worldbody><geom size='1' rgba='1 0 0 1'/></worldbody></mujoco>"
        self.data = mujoco.MjData(mujoco.MjModel.from_xml_string(model))
        mujoco.mj_forward(self.data.model, self.data)
        self.renderer = render_mode and mujoco.Renderer(self.data.model, 32, 32)

    def render(self):
        self.renderer.update_scene(self.data)
        assert self.renderer.render()[16, 16, 0] > 50
        return self.renderer.render()

gym.register("Arm-v0", "myrobot:Arm")
"""


def test_a_module_in_the_current_folder_is_imported_only_if_the_user_names_it(
    tmp_path, monkeypatch
):
    (tmp_path / "myrobot.py").write_text(ROBOT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [x for x in sys.path if x])
    env = pdjax.make_env("gymnasium:myrobot:Arm-v0")
    del sys.modules["myrobot"], gym.registry["Arm-v0"]
    with pytest.raises(pdjax.InputError, match="would import code"):
        pdjax.evaluate(still(env))
    assert "myrobot" not in sys.modules
    assert env_for([still(env)], "gymnasium:myrobot:Arm-v0").task == env.task
    del sys.modules["myrobot"], gym.registry["Arm-v0"]
    with pytest.raises(pdjax.InputError, match="no module yourrobot"):
        pdjax.make_env("gymnasium:yourrobot:Arm-v0")


FILM = """
import pdjax
from support.host_tasks import TEACHER
{first}
pdjax.play(TEACHER, "gymnasium:myrobot:Arm-v0", out="arm.gif")
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import mujoco"])
def test_a_users_mujoco_renderer_draws_without_a_screen(first, tmp_path):
    (tmp_path / "myrobot.py").write_text(ROBOT)
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM")
    environment = {k: x for k, x in os.environ.items() if k not in hidden}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-c", FILM.format(first=first)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    if _installed_backend() is None:
        assert "apt install libosmesa6" in done.stderr
    else:
        assert (done.returncode, done.stderr, (tmp_path / "arm.gif").exists()) == (0, "", True)
