"""`MujocoTask`, against plain loops over MuJoCo."""

import math
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pdjax
from pdjax import InputError, MujocoTask
from pdjax.envs.mujoco import native
from pdjax.envs.mujoco_drawing import _installed_backend
from pdjax.policy.spaces import Box, Discrete
from pdjax.user_code import named_object
from support.common import ZOO

EXAMPLES = Path(__file__).parents[2] / "examples"
CRAWLER, HUMANOID = (f"{EXAMPLES / name}.py:make" for name in ("crawler", "humanoid"))
TROT = named_object(f"{EXAMPLES}/crawler.py:controller")
H1_TEACHER = ZOO.with_name("teachers") / "unitree_h1.pt"
# The actuators are not in the joints' order, and each limits its force in its own way.
ARM = """<mujoco model="arm"><default><joint axis="0 1 0" armature="0.1"/></default><worldbody>
  <body name="goal" mocap="true"/><camera name="side" pos="0 -3 0" xyaxes="1 0 0 0 0 1"/>
  <body name="upper"><joint name="shoulder"/><geom size="0.05" pos="0.3 0 0"/>
    <body name="lower" pos="0.3 0 0"><joint name="elbow"/><geom size="0.05" pos="0.3 0 0"/>
      <body name="hand" pos="0.3 0 0"><joint name="wrist" actuatorfrcrange="-1 1"/>
        <geom name="palm" size="0.04" pos="0.1 0 0"/><site name="tip" pos="0.1 0 0"/>
  </body></body></body></worldbody>
  <actuator><motor name="elbow" joint="elbow" gear="-2" ctrlrange="-2 3" forcerange="-4 2.5"/>
    <motor joint="shoulder" ctrlrange="-9 9"/><motor joint="wrist"/></actuator>
  <sensor><jointpos joint="wrist"/><framelinvel name="speed" objtype="site" objname="tip"/></sensor>
</mujoco>"""
SERVO_ARM = ARM.replace(
    '<motor joint="shoulder" ctrlrange="-9 9"/>',
    '<position joint="shoulder" kp="1" kv="1" gear="2" ctrlrange="-1 1" forcerange="-4.5 4.5"/>',
)
KP, KD = np.array([30.0, 40, 8]), np.array([1.0, 2, 0.3])


def keys(count, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def run(task, actions):
    """One episode: its first state, then the state and the step after each action."""

    def step(state, action):
        state, outcome = task.advance(state, action[None], jnp.ones(1, bool))
        return state, (state, outcome)

    def episode(actions):
        first = task.reset(keys(1))
        return first, jax.lax.scan(step, first, actions)[1]

    first, (states, steps) = jax.jit(episode)(jnp.asarray(actions))
    return first, jax.tree.map(lambda x: x[:, 0], states), jax.tree.map(lambda x: x[:, 0], steps)


def mujoco_at_start(xml, task, first):
    model = mujoco.MjModel.from_xml_string(xml)
    data = mujoco.MjData(model)
    data.qpos, data.qvel = (task.fields(first)[name][0] for name in ("qpos", "qvel"))
    return model, data


@pytest.mark.parametrize(("xml", "shoulder_range"), [(ARM, 9), (SERVO_ARM, 0.5)], ids=["m", "p"])
def test_pd_control_is_a_python_loop_over_the_physics_steps(xml, shoulder_range):
    task = MujocoTask(xml, kp=KP, kd=KD, frame_skip=7, observe=lambda x: x.joint_pos)
    targets = np.random.default_rng(0).uniform(-1.5, 1.5, (12, 3)).astype("f4").repeat(5, axis=0)
    first, states, _ = run(task, targets)
    model, data = mujoco_at_start(ARM, task, first)
    order, expected, saturated = [1, 0, 2], [], []
    for target in targets.clip(*np.outer([-1, 1], [9, shoulder_range, 9])):
        for _ in range(7):
            torque = KP * (target - data.qpos[order]) - KD * data.qvel[order]
            data.ctrl = torque / [-2, 1, 1]
            mujoco.mj_step(model, data)
            saturated.append(~np.isclose(data.qfrc_actuator[order], torque))
        expected.append(data.qpos[order])
    np.testing.assert_allclose(states.obs, expected, atol=1e-6)
    assert (np.any(saturated, axis=0) & ~np.all(saturated, axis=0)).all()


def named(data):
    """It runs on MjData too."""
    tip, hand, elbow = data.site("tip"), data.body("hand"), data.joint("elbow")
    parts = [tip.xpos, tip.xmat, hand.xquat, elbow.qpos, elbow.qvel, data.sensor("speed").data]
    parts += [data.geom("palm").xpos, data.actuator("elbow").force, data.actuator(0).ctrl]
    parts += [data.body("goal").xpos, data.body("upper").subtree_linvel, hand.cfrc_ext]
    return jnp.hstack([*parts, data.xmat[2], data.time])


@pytest.mark.usefixtures("loose_broadcasting")
@pytest.mark.parametrize("engine", ["mujoco", pytest.param("mjx", marks=pytest.mark.slow)])
def test_functions_read_and_set_what_they_would_in_mjdata(engine):
    def control(data, action):
        push = jnp.zeros_like(data.xfrc_applied).at[data.body("hand").id, 2].set(action[3])
        return {"ctrl": action[:3], "xfrc_applied": push}

    task = MujocoTask(
        ARM,
        reset=lambda data, key: {"qpos": data.qpos + 0.2, "mocap_pos": [[1, 2, 3]]},
        observe=named,
        control=control,
        reward=lambda data: data.site("tip").xpos[2] - data.previous.site("tip").xpos[2],
        terminate=lambda data: data.step >= 9,
        action_space=gym.spaces.Box(-1, 1, (4,)),
        frame_skip=3,
    )
    task = pdjax.make_env(task, engine=engine)
    assert (task.engine, task.exact.engine, task.has_reward) == (engine, "mujoco", True)
    actions = np.random.default_rng(0).uniform(-1, 1, (10, 4)).astype("f4")
    first, states, steps = run(task, actions)
    model, data = mujoco_at_start(ARM, task, first)
    data.mocap_pos = 1, 2, 3
    mujoco.mj_forward(model, data)
    np.testing.assert_allclose(data.qpos, 0.2)
    np.testing.assert_allclose(first.obs[0], named(data), atol=1e-5)
    for action, obs, reward in zip(actions, states.obs, steps.reward, strict=True):
        data.ctrl, data.xfrc_applied[-1, 2], height = action[:3], action[3], data.site_xpos[0, 2]
        mujoco.mj_step(model, data, 3)
        mujoco.mj_subtreeVel(model, data)
        mujoco.mj_rnePostConstraint(model, data)
        np.testing.assert_allclose(obs, named(data), atol=1e-4)
        assert reward == pytest.approx(data.site_xpos[0, 2] - height, abs=1e-5)
    assert steps.terminated.tolist() == [False] * 8 + [True] * 2
    assert "xmat" in task.fields(first) and "cvel" not in task.fields(first)


def test_quantities_in_the_frame_of_the_base_are_mujocos():
    def observe(data):
        return jnp.stack([data.base_ang_vel, data.base_lin_vel, data.projected_gravity])

    def reset(data, key):
        noise = jax.random.normal(key, (2, 7))
        return {"qpos": data.qpos.at[:7].set(noise[0]), "qvel": data.qvel.at[:7].set(noise[1])}

    task = MujocoTask(EXAMPLES / "crawler.xml", reset=reset, observe=observe)
    state, data, velocity = jax.jit(task.reset)(keys(20)), mujoco.MjData(task.model), np.zeros(6)
    for obs, *fields in zip(state.obs, *task.fields(state).values(), strict=True):
        data.qpos, data.qvel = fields
        mujoco.mj_forward(task.model, data)
        mujoco.mj_objectVelocity(task.model, data, mujoco.mjtObj.mjOBJ_XBODY, 1, velocity, True)
        np.testing.assert_allclose(obs.ravel(), [*velocity, *-data.xmat[1, 6:]], atol=1e-5)


def test_commands_actions_and_noise_follow_each_episode():
    def observe(data):
        noise = jax.random.uniform(data.key)
        return {"goal": data.command["goal"], "last": data.last_action, "noise": noise}

    task = MujocoTask(
        ARM,
        command=lambda key: {"goal": jax.random.uniform(key)},
        command_steps=3,
        observe=observe,
        control=lambda data, action: jnp.zeros(3) + action,
        reward=lambda x: x.command["goal"] + 10 * (x.last_action - x.previous.last_action),
        action_space=gym.spaces.Discrete(9),
        max_episode_steps=7,
    )
    policy = pdjax.from_function(
        lambda obs: 1.0 * (jnp.arange(9) == obs["last"][0] + 2), task, offers="logits"
    )
    path = pdjax.rollout(jax.random.key(0), policy, task, steps=14, num_envs=4)
    goal, last, noise = (np.asarray(path.obs[x][..., 0]) for x in ("goal", "last", "noise"))
    assert task.action_space == Discrete(9)
    assert (np.flatnonzero(np.diff(goal[:, 0])) + 1).tolist() == [3, 6, 7, 10, 13]
    assert (len(np.unique(goal)), len(np.unique(noise))) == (6 * 4, 14 * 4)
    assert last[:, 0].tolist() == [0, 2, 4, 6, 8, 0, 2] * 2
    np.testing.assert_allclose(path.step.reward, goal + 10 * (path.action - last), atol=1e-5)


def test_defaults_come_from_the_model():
    keyframe = '<keyframe><key qpos="0.1 0.2 0.3" mpos="4 5 6"/></keyframe></mujoco>'
    task = MujocoTask(mujoco.MjSpec.from_string(ARM.replace("</mujoco>", keyframe)))
    first, _, steps = run(task, np.zeros((2, 3), "f4"))
    assert (task.name, task.has_reward, task.max_episode_steps) == ("arm", False, 1000)
    assert task.action_space == Box.between([-2, -9, -np.inf], [3, 9, np.inf])
    np.testing.assert_allclose(first.obs[0, :3], [0.1, 0.2, 0.3])
    assert np.all((np.abs(first.obs[0, 3:]) > 0) & (np.abs(first.obs[0, 3:]) <= 0.01))
    assert task.fields(first)["mocap_pos"].tolist() == [[[4, 5, 6]]]
    assert not steps.reward.any() and not steps.done.any()


def test_the_callers_model_keeps_its_motors():
    model = mujoco.MjModel.from_xml_string(ARM)
    task = MujocoTask(model, kp=[0, 5, 5], kd=[0, 1, 1])
    assert not model.actuator_biasprm.any()
    assert task.action_space == Box.between([-2, -np.inf, -np.inf], [3, np.inf, np.inf])


@pytest.mark.parametrize("observe", [None, lambda data: data.cacc], ids=["shared", "persistent"])
def test_a_simulation_that_diverges_is_faulty_and_spoils_no_other(observe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log.
    task = MujocoTask(ARM, observe=observe, control=lambda _, x: {"qfrc_applied": x}, frame_skip=2)
    step = jax.jit(task.step)
    state, blown = step(jax.jit(task.reset)(keys(2)), jnp.array([[1e30] * 3, [0] * 3]))
    _, later = step(state, jnp.zeros((2, 3)))
    assert (blown.faulty.tolist(), later.faulty.tolist()) == ([True, False], [False, False])


def test_batches_of_all_sizes_share_one_copy_of_the_model(monkeypatch):
    made, batch = [], native.Batch
    monkeypatch.setattr(native, "Batch", lambda *x, **y: made.append(x[1]) or batch(*x, **y))
    task = MujocoTask(ARM, observe=lambda data: data.site_xpos, frame_skip=20)
    step = jax.jit(lambda keys: task.step(task.reset(keys), jnp.ones((len(keys), 3))))

    few, many, again = (step(keys(5)[:count])[0].obs for count in (2, 5, 2))
    assert made == [2, 5]
    np.testing.assert_array_equal([few, again], [many[:2]] * 2)


def test_tasks_share_compiled_code_only_if_they_behave_alike():
    table = np.zeros((40, 40), "f4")

    def made(xml=ARM, **options):
        options = {"kp": 1, "kd": 1, "command": jax.random.uniform} | options
        return pdjax.make_env(MujocoTask(xml, **{"observe": lambda x: x.qpos} | options))

    others = [
        made(),
        made(ARM.replace("0.04", "0.041")),
        made(kd=2),
        made(frame_skip=2),
        made(command_steps=5),
        made(observe=lambda data: data.qvel),
        made(reward=lambda data: 0.0),
        tabled := made(reward=lambda data: (table * data.qpos[0]).sum()),
    ]
    table[20, 20] = 1
    others.append(pdjax.make_env(tabled))
    assert made() == others[0] and len(set(others)) == len(others)
    printing = {"reward": lambda data: jax.debug.callback(print, data.time) or 0.0}
    assert made(**printing) != made(**printing)


def test_a_change_to_a_tasks_model_counts_from_the_next_job():
    task = MujocoTask(ARM, reward=lambda data: data.qvel[0], max_episode_steps=20)
    limp = pdjax.from_function(lambda obs: jnp.zeros(3), task)
    falling = pdjax.evaluate(limp, task, episodes=2).mean
    task.model.opt.gravity = 0
    assert abs(pdjax.evaluate(limp, task, episodes=2).mean) < 0.2 < 1 < falling


TENDON = '<tendon><fixed name="t"><joint joint="wrist" coef="1"/></fixed></tendon></mujoco>'
TENDON_ARM = ARM.replace('<motor joint="wrist"', '<motor tendon="t"').replace("</mujoco>", TENDON)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "absent.xml"}, "no model file absent.xml"),
        ({"model": EXAMPLES / "crawler.py"}, "cannot load .*crawler.py"),
        ({"model": "<mujoco><wordlbody/></mujoco>"}, "cannot load the model.*wordlbody"),
        ({"model": 3}, "must be an MJCF file"),
        ({"model": "<mujoco/>"}, "no actuators"),
        ({"model": '<mujoco><option><flag sleep="enable"/></option></mujoco>'}, "sleep"),
        ({"model": TENDON_ARM, "kp": 1, "kd": 1}, "actuator 2 is not one"),
        ({"model": TENDON_ARM, "observe": lambda x: x.joint_pos}, "every actuator"),
        ({"kp": 1}, "both kp and kd"),
        ({"kp": [1, 2], "kd": 1}, "model's 3 actuators"),
        ({"kp": 1, "kd": -1}, "kd must be finite and not negative"),
        ({"frame_skip": 0}, "frame_skip must be"),
        ({"command_steps": 5}, "needs a command"),
        ({"action_space": 3}, "Gymnasium space"),
        ({"engine": "warp"}, "mjx, mujoco"),
        ({"camera": "top"}, "Choose from: side"),
        ({"reset": lambda key: {}}, r"reset must be a function that takes \(data, key\)"),
        ({"reset": lambda x, key: x.qpos}, "must return a dict"),
        ({"reset": lambda x, key: x.replace(qpos=x.qpos)}, "fields to set as a dict"),
        ({"observe": lambda x: {"muscles": x.act}}, "no numbers"),
        ({"reset": lambda x, key: {"xpos": 0}}, "cannot set xpos"),
        ({"reset": lambda x, key: {"qpos": x.xpos}}, "data has only qpos"),
        ({"reset": lambda x, key: {"qpos": np.random.default_rng().random(3)}}, "jax.random"),
        ({"command": lambda key: np.random.default_rng().random()}, "command gives other numbers"),
        ({"control": lambda x, action: action[:2]}, r"ctrl the shape \(2,\).*is \(3,\)"),
        ({"observe": lambda x: np.hstack([x.qpos])}, r"observe failed \(.*py, line \d+\).*jnp\."),
        ({"observe": lambda x: [x.qpos, x.qvel]}, "jnp.hstack"),
        ({"observe": lambda x: x.qpos + jnp.zeros(2)}, "observe failed.*shapes"),
        ({"observe": lambda x: x.qpso}, "no field qpso. Did you mean qpos"),
        ({"observe": lambda x: x.energy}, "no field energy"),
        ({"observe": lambda x: x.contact}, "<touch>"),
        ({"observe": lambda x: x.body("foot").xpos}, "no body 'foot'.*hand"),
        ({"observe": lambda x: x.site("tip").pos}, "Choose from: xmat, xpos"),
        ({"observe": lambda x: x.projected_gravity}, "no free joint"),
        ({"observe": lambda x: x.previous.qpos}, "Only reward and terminate"),
        ({"observe": lambda x: x.command}, "no command"),
        ({"reward": lambda x: x.qpos}, r"one value, not an array of shape \(3,\)"),
        ({"reward": lambda x: None}, "returns nothing"),
        ({"reward": lambda x: math.exp(x.time)}, "jax.numpy for math"),
        ({"terminate": lambda x: x.time > 1 or x.time < 0}, "terminate failed.*jnp.where"),
    ],
)
def test_a_mistake_is_explained(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        MujocoTask(**{"model": ARM} | options)


@pytest.mark.slow
@pytest.mark.skipif(not _installed_backend(), reason="needs OpenGL")
def test_a_video_follows_the_robot(tmp_path):
    task = pdjax.make_env(CRAWLER)
    earned = pdjax.play(pdjax.from_function(TROT, task), task, out=tmp_path / "a.mp4", steps=2)
    assert 0 < earned["policy"] < 2 and (tmp_path / "a.mp4").stat().st_size > 2000
    far = MujocoTask(task.model, reset=lambda data, key: {"qpos": data.qpos.at[0].set(50)})
    red, _, blue = far.draw(far.reset(keys(1)))[230:250, 230:250].mean((0, 1))
    far.close()
    assert red > 3 * blue  # Its orange back.


def test_the_crawlers_controller_follows_its_commands():
    task = pdjax.make_env(CRAWLER)
    path = pdjax.rollout(
        jax.random.key(0), pdjax.from_function(TROT, task), task, steps=100, num_envs=8
    )
    commands = path.obs["state"][0, :, :2]
    np.testing.assert_allclose(path.obs["privileged"][20:, :, 0].mean(0), commands[:, 0], atol=0.08)
    np.testing.assert_allclose(path.obs["state"][20:, :, 6].mean(0), commands[:, 1], atol=0.25)
    assert not path.step.done.any()


def test_the_humanoid_says_where_to_get_its_model(tmp_path):
    with pytest.raises(InputError, match=r"unitree_rl_gym.*--env-kwargs"):
        pdjax.make_env(HUMANOID, model=str(tmp_path / "scene.xml"))


@pytest.mark.slow
@pytest.mark.skipif(not H1_TEACHER.is_file(), reason="the teachers are not beside the checkout")
def test_the_humanoids_teacher_earns_what_it_does_in_a_plain_loop():
    result = pdjax.evaluate(H1_TEACHER, HUMANOID, episodes=8)
    assert result.mean == pytest.approx(909, abs=15)
