import gc
import sys
import weakref

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import pdjax
from pdjax.cli import main
from pdjax.policy.spaces import Box, Discrete, Group
from support.common import QUICK, compilations
from support.probes import Corridor, Noise

GAIN = np.float32([[1, 0], [0, -2], [1, 1]])
ENV = Noise(reward=lambda obs, action: -jnp.abs(action - obs @ GAIN).sum())
SHORT = QUICK | {"progress": False, "diagnose": False, "disturb": False}
OBS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Spaces:
    task = None

    def __init__(self, observation_space, action_space=ENV.action_space):
        self.observation_space, self.action_space = observation_space, action_space


class Counter:
    """A linear controller, which does what `broken` says once it is set."""

    calls, broken = 0, None

    def __call__(self, obs):
        self.calls += 1
        return obs @ GAIN if self.broken is None else self.broken(obs)


class Integrator:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = np.zeros(2)

    def act(self, obs):
        self.total += obs[:2]
        return self.total


def returns(policy):
    return pdjax.evaluate(policy, ENV, episodes=70).returns


def test_a_numpy_function_teaches_and_is_asked_only_what_is_needed():
    teacher = Counter()
    result = pdjax.distill(teacher, ENV, **SHORT)
    assert result.kept > 0.97 and result.teacher.mean == pytest.approx(0, abs=1e-5)
    stage, first_round = result.log[-1], QUICK["num_envs"] * QUICK["steps_per_round"]
    played = 5 * (100 + max(x.validation_episodes for x in result.log))
    labels = first_round + (stage.samples - first_round) / 8
    assert teacher.calls - played == pytest.approx(labels, rel=0.1)
    assert not any("NaN" in note for note in result.notes)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda obs: 1 / 0, r"raised ZeroDivisionError: division by zero \(.*policies.py, line"),
        (lambda obs: obs, r"returned the shape \(3,\) for one observation.*need the shape \(2,\)"),
        (lambda obs: obs[:2] * np.nan, r"gave NaN for the observation \["),
        (lambda obs: None, "returned None"),
        (lambda obs: sys.exit(0), "raised SystemExit"),
    ],
)
def test_a_teacher_that_fails_is_blamed_and_the_best_student_is_kept(broken, message):
    teacher, students = Counter(), []

    def break_it(stage, student):
        teacher.broken = broken
        students.append(student)

    with pytest.raises(pdjax.TeacherError, match=f"The teacher Counter {message}") as caught:
        pdjax.distill(teacher, ENV, callback=break_it, **SHORT)
    np.testing.assert_array_equal(caught.value.policy.act(OBS), students[0].act(OBS))


def test_a_student_is_compared_with_a_python_teacher():
    result = pdjax.compare(Counter(), Counter(), ENV)
    assert result.kept == 1 and result.teacher.mean == pytest.approx(0, abs=1e-5)


def test_a_teacher_that_fails_in_the_first_validation_leaves_what_was_trained():
    class Tiring(Counter):
        def __call__(self, obs):
            return super().__call__(obs) if self.calls < 850 else None

    with pytest.raises(pdjax.TeacherError) as caught:
        pdjax.distill(Tiring(), ENV, callback=pytest.fail, **SHORT)
    np.testing.assert_allclose(caught.value.policy.act(OBS), OBS @ GAIN, atol=0.3)


def test_other_python_teachers_share_the_program_and_none_is_kept_alive():
    returns(Counter())
    teacher = Counter()
    with compilations() as names:
        assert returns(teacher) == pytest.approx(0, abs=1e-5)
    # Twice in each of two checks for state, and not for the rest of the second batch.
    assert not names and teacher.calls == 70 * 5 + 4
    alive = weakref.ref(teacher)
    del teacher
    gc.collect()
    assert alive() is None


def test_each_way_of_keeping_state_earns_what_the_same_function_does_in_jax():
    def summed(obs, total):
        return total + obs[..., :2], total + obs[..., :2]

    expected = returns(pdjax.from_function(summed, ENV, memory=np.zeros(2, np.float32)))
    given = Integrator()
    for policy in (
        pdjax.from_python(summed, ENV, memory=np.zeros(2)),
        pdjax.from_python(summed, ENV, memory=np.zeros(2), batched=True),
        given.act,
    ):
        np.testing.assert_allclose(returns(policy), expected, rtol=1e-5)
    assert not given.total.any()


def test_an_objects_state_is_per_episode_while_episodes_restart_and_others_are_played():
    policy = pdjax.from_python(Integrator().act, ENV)
    rng, memory, totals = np.random.default_rng(0), policy.initial_memory((6,)), np.zeros((6, 2))
    for _ in range(40):
        obs, ends = rng.normal(0, 0.1, (6, 3)).astype(np.float32), rng.random(6) < 0.3
        policy.step(OBS, policy.initial_memory((6,)))
        action, memory = policy.step(obs, memory)
        totals += obs[:, :2]
        np.testing.assert_allclose(action, totals, atol=1e-5)
        memory, totals[ends] = np.where(ends, 0, memory), 0


def filtered():
    last = np.zeros(2)

    def controller(obs):
        last[:] = 0.5 * last + obs[:2]
        return last

    return controller


class Latch:
    """Only a rare observation changes it."""

    sign = 1

    def __call__(self, obs):
        self.sign = -1 if obs[0] > 2 else self.sign
        return self.sign * obs[:2]


@pytest.mark.parametrize("make", [filtered, Latch])
def test_state_that_episodes_would_share_is_refused(make):
    with pytest.raises(pdjax.TeacherError, match=r"keeps state.*reset\(\).*memory="):
        returns(make())


def test_a_random_controller_is_not_taken_for_one_with_state():
    rng = np.random.default_rng(0)
    earned = returns(lambda obs: obs @ GAIN + rng.uniform(-1, 1, 2))
    assert earned.mean() == pytest.approx(-5, abs=0.4)


def test_a_policy_follows_a_change_between_jobs():
    teacher = Counter()
    policy = pdjax.from_python(teacher, ENV)
    assert returns(policy).mean() == pytest.approx(0, abs=1e-5)
    teacher.broken = lambda obs: obs @ GAIN + 1
    assert pdjax.evaluate(policy, ENV, episodes=1000).mean == pytest.approx(-10, abs=1e-3)


def test_observations_arrive_as_the_task_gave_them():
    seen = []
    space = Group.of({0: Box((2, 2)), 1: Group.of({"door": Discrete(3)})})
    policy = pdjax.from_python(lambda obs: seen.append(obs) or [0, 1], Spaces(space))
    jax.jit(policy.act)({0: np.ones((1, 2, 2), np.uint8), 1: {"door": np.int32([2])}})
    ((image, rest),) = seen
    assert (image.dtype, image.shape, {2: "open"}[rest["door"]]) == (np.uint8, (2, 2), "open")


def test_a_controller_plays_a_gymnasium_object_and_may_read_it():
    class Peeking:
        def __init__(self, env):
            self.held = {"env": env}

        def reset(self):
            pass

        def __call__(self, obs):
            return [0, self.held["env"].door - 1]

    env = Corridor()
    assert pdjax.evaluate(Peeking(env), env, episodes=10).returns.tolist() == [3] * 10


def test_a_batched_function_is_called_once_even_under_vmap():
    shapes = []
    policy = pdjax.from_python(lambda x: shapes.append(x.shape) or x @ GAIN, ENV, batched=True)
    actions = jax.jit(jax.vmap(policy.act))(OBS.reshape(2, 3, 3))
    np.testing.assert_allclose(actions.reshape(6, 2), OBS @ GAIN, rtol=1e-6)
    assert shapes == [(6, 3)]


@pytest.mark.parametrize("batched", [False, True])
def test_what_it_offers_is_read_as_from_function_reads_it(batched):
    choices, log_std = Spaces(Box((3,)), Discrete(3, start=1)), np.float32([-1, -np.inf])
    for env, offers, function in [
        (choices, "deterministic", lambda x: x.argmax(-1) + 1),
        (choices, "logits", lambda x: x + np.float32([0, -np.inf, 0])),
        (ENV, "squashed_gaussian", lambda x: (x @ GAIN, log_std)),
    ]:
        ours = pdjax.from_python(function, env, batched=batched, offers=offers).forward(OBS)
        theirs = pdjax.from_function(function, env, offers=offers).forward(OBS)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x, {}, 'offers="logits"'),
        (lambda x: 3, {}, "gave 3 for the observation"),
        (lambda x: 0.5, {}, "gave 0.5 for the observation"),
        (lambda x: {"action": 0}, {}, "returned a dict"),
        (lambda x: x.T, {"batched": True, "offers": "logits"}, r"\(3, 6\) for a batch of 6"),
        (lambda x, m: 0, {"memory": 0.0}, r"must return \(answer, memory\)"),
        (lambda x, m: (0, x), {"memory": 0.0}, r"memory of the shape \(3,\), not \(\)"),
        (lambda x, m: (0, m + 0.5), {"memory": 0}, "Start it as floats"),
        (lambda x, m: (0, {"b": 1}), {"memory": {"a": 0}}, "other parts"),
    ],
)
def test_a_wrong_answer_is_explained(function, options, message):
    policy = pdjax.from_python(function, Spaces(Box((3,)), Discrete(3)), **options)
    with pytest.raises(pdjax.TeacherError, match=message):
        policy.step(OBS, policy.initial_memory((6,)))


def session(nodes, inputs, outputs):
    ports = [
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, x) for k, x in each.items()]
        for each in (inputs, outputs)
    ]
    graph = helper.make_graph(nodes, "policy", *ports, [numpy_helper.from_array(GAIN, "gain")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("batch", [1, "batch"])
def test_a_session_reads_the_part_of_a_dict_that_fits(batch):
    nodes = [helper.make_node("MatMul", ["obs", "gain"], ["out"])]
    env = Spaces(Group.of({"state": Box((3,)), "privileged": Box((5,))}))
    policy = pdjax.from_python(session(nodes, {"obs": [batch, 3]}, {"out": [batch, 2]}), env)
    np.testing.assert_allclose(policy.act({"state": OBS}), OBS @ GAIN, rtol=1e-5)
    twins = Spaces(Group.of({"a": Box((3,)), "b": Box((3,))}))
    with pytest.raises(pdjax.InputError, match="could read 'a' or 'b'"):
        pdjax.from_python(session(nodes, {"obs": [batch, 3]}, {"out": [batch, 2]}), twins)


def test_a_sessions_state_is_fed_back():
    nodes = [
        helper.make_node("Add", ["h_in", "obs"], ["h_out"]),
        helper.make_node("MatMul", ["h_out", "gain"], ["wide"]),
        helper.make_node("ReduceMean", ["wide"], ["actions"], axes=[0], keepdims=0),
    ]
    inputs, outputs = {"obs": [1, 3], "h_in": [1, 1, 3]}, {"h_out": [1, 1, 3], "actions": [1, 2]}
    policy = pdjax.from_python(session(nodes, inputs, outputs), ENV)
    _, memory = policy.step(OBS, policy.initial_memory((6,)))
    np.testing.assert_allclose(policy.step(OBS, memory)[0], 2 * OBS @ GAIN, rtol=1e-5)


def test_a_student_reads_only_the_parts_of_a_dict_that_its_teacher_does():
    class Model:
        """With Stable-Baselines3's interface."""

        observation_space = gym.spaces.Dict({"door": Corridor.observation_space["door"]})

        def predict(self, obs, state, deterministic):
            (door,) = obs.values()
            return np.stack([0 * door, door - 1], 1), None

    result = pdjax.distill(Model(), Corridor, **SHORT | {"max_samples": 3200})
    assert result.policy.view.selection == ("door",) and result.kept == 1


def test_a_checkpoint_knows_its_python_teacher_by_its_answers(tmp_path, chunks):
    options = SHORT | {"checkpoint": tmp_path, "max_samples": 3200}
    first, trained = pdjax.distill(Counter(), ENV, **options), chunks.count
    assert (pdjax.distill(Counter(), ENV, **options).kept, chunks.count) == (first.kept, trained)
    with pytest.raises(pdjax.InputError, match="teacher was another function"):
        pdjax.distill(lambda obs: -obs @ GAIN, ENV, **options)


@pytest.mark.parametrize("name", ["lean", "Lean", "make"])
def test_a_command_takes_a_function_a_class_or_a_factory(name, tmp_path, capsys):
    (tmp_path / "robot.py").write_text(
        "def lean(obs): return int(obs[2] + 0.5 * obs[3] > 0)\n"
        "class Lean:\n    def __call__(self, obs): return lean(obs)\n"
        "def make(): return lean\n"
    )
    policy, limit = f"{tmp_path}/robot.py:{name}", '{"max_episode_steps": 80}'
    flags = ["--env", "CartPole-v1", "--env-kwargs", limit, "--episodes", "5"]
    assert main(["evaluate", policy, *flags]) == 0
    assert "policy   80.0" in capsys.readouterr().out


def test_python_code_cannot_be_saved_or_exported_or_loaded(tmp_path):
    policy = pdjax.from_python(Counter(), ENV)
    for write, name in ((pdjax.save, "a.safetensors"), (pdjax.export, "a.onnx")):
        with pytest.raises(pdjax.InputError, match="Distil it"):
            write(policy, tmp_path / name)
    (tmp_path / "robot.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(pdjax.InputError):
        pdjax.load(f"{tmp_path}/robot.py:x")
    assert [x.name for x in tmp_path.iterdir()] == ["robot.py"]
